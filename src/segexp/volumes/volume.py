"""An array with its geometry. Axes are reordered here and nowhere else."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel import orientations

from segexp.errors import UserError
from segexp.specs.data import SliceAxis

# The directions in which (slice, row, column) increase, as a radiologist views each plane.
PLANES: dict[SliceAxis, str] = {"axial": "SPL", "coronal": "PIL", "sagittal": "LIP"}
# ITK and DICOM count towards left, back and head; affines here are NIfTI's.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])

_THICK_SLICE_RATIO = 1.25

# The named segments that cover a voxel: one, or several where they overlap.
Segments = frozenset[str]


@dataclass(frozen=True)
class Source:
    """How a volume was stored, so that results can be stored alike."""

    path: Path
    axes: str
    shape: tuple[int, ...]  # of one channel or of all, which then come last
    format: str  # the adapter that writes its results
    slices_first: bool = False
    header: Any = None  # whatever that adapter needs
    cropped: bool = False  # labels that may cover only a part of their image
    lossy: bool = False  # compression has changed its values


@dataclass(frozen=True)
class Volume:
    array: np.ndarray  # (channels or frames, slices, rows, columns)
    axes: str  # the anatomical direction of each spatial axis, such as "SPL"
    spacing_mm: tuple[float, ...] | None
    affine: np.ndarray | None  # None where the file does not place itself in space
    source: Source
    # For labels whose file names them or gives them colours: what each value stands for.
    segments: Mapping[int, Segments] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()  # how the file was interpreted, where that may surprise

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    @property
    def has_geometry(self) -> bool:
        """Pictures and bare arrays have none: neither millimetres nor anatomical directions."""
        return self.spacing_mm is not None

    @property
    def is_picture(self) -> bool:
        return not self.has_geometry and 1 in self.shape

    def reoriented(self, axes: str) -> Volume:
        if axes == self.axes:
            return self
        turn = orientations.ornt_transform(*map(orientations.axcodes2ornt, (self.axes, axes)))
        array = orientations.apply_orientation(np.moveaxis(self.array, 0, -1), turn)
        spacing = self.spacing_mm and tuple(self.spacing_mm[i] for i in np.argsort(turn[:, 0]))
        affine = self.affine
        if affine is not None:
            affine = affine @ orientations.inv_ornt_aff(turn, self.shape)
        array = np.moveaxis(array, -1, 0)
        return replace(self, array=array, axes=axes, spacing_mm=spacing, affine=affine)

    def sliced(self, slice_axis: SliceAxis) -> Volume:
        """The volume with slices first, whichever way the file stored them."""
        axial = self.reoriented(PLANES["axial"])
        return axial.reoriented(PLANES[plane_of(axial.shape, axial.spacing_mm, slice_axis)])


def plane_of(
    shape: Sequence[int], spacing_mm: Sequence[float] | None, wanted: SliceAxis = "coarsest"
) -> SliceAxis:
    """A 2D image has only its own plane; isotropic voxels go axial. Sizes are in axial order."""
    planes = list(PLANES)
    if 1 in shape:
        return planes[shape.index(1)]
    if wanted != "coarsest":
        return wanted
    if spacing_mm and max(spacing_mm) > _THICK_SLICE_RATIO * sorted(spacing_mm)[1]:
        return planes[int(np.argmax(spacing_mm))]
    return "axial"


def axes_of(path: Path, affine: np.ndarray) -> str:
    """The anatomical direction nearest to each of an affine's axes."""
    steps = affine[:3, :3].T.tolist()
    nearest = [max(range(3), key=lambda axis: abs(step[axis])) for step in steps]
    pairs = list(zip(steps, nearest, strict=True))
    # nibabel's decomposition takes as long as reading a small scan, and only a steep tilt needs it.
    if len(set(nearest)) == 3 and all(abs(s[axis]) > 0.95 * math.hypot(*s) for s, axis in pairs):
        return "".join(("LR", "PA", "IS")[axis][step[axis] > 0] for step, axis in pairs)
    codes = orientations.aff2axcodes(affine)
    if None in codes:
        raise UserError(f"{path} has a degenerate affine, so its orientation is unknown.")
    return "".join(codes)


def aligned_to(volume: Volume, reference: Volume) -> Volume:
    """`volume` with the reference's axes. Refuses one that lies on another grid."""
    if (volume.affine is None) != (reference.affine is None):
        # Without a header on one side, all there is to go by is the order of storage.
        same_order = volume.source.slices_first == reference.source.slices_first
        stored = volume.reoriented(volume.source.axes)
        axes = reference.source.axes if same_order else reference.source.axes[::-1]
        volume = replace(stored, axes=axes, affine=None, spacing_mm=None)
    volume = volume.reoriented(reference.axes)
    if volume.source.cropped:
        volume = _uncropped(volume, reference)
    if difference := _grid_difference(volume, reference):
        raise UserError(f"{volume.source.path} and {reference.source.path} differ in {difference}.")
    return replace(volume, spacing_mm=reference.spacing_mm, affine=reference.affine)


def as_stored(array: np.ndarray, like: Volume) -> np.ndarray:
    """(channels or frames, slices, rows, columns) in the axis order of `like`'s file."""
    source = like.source
    stored = np.moveaxis(replace(like, array=array).reoriented(source.axes).array, 0, -1)
    if stored.size == math.prod(source.shape):
        return stored.reshape(source.shape)
    return stored.reshape(source.shape[:3]) if len(array) == 1 else stored


def _uncropped(labels: Volume, reference: Volume) -> Volume:
    """Labels on the reference's lattice, over its whole extent. Others stay as they are."""
    if labels.affine is None or reference.affine is None:
        return labels
    to_reference = np.linalg.solve(reference.affine, labels.affine)
    start = np.rint(to_reference[:3, 3]).astype(int)
    if not np.allclose(to_reference[:3], np.column_stack([np.eye(3), start]), atol=0.01):
        return labels
    first = np.clip(start, 0, reference.shape)
    last = np.clip(start + labels.shape, 0, reference.shape)
    inside = labels.array[:, *map(slice, first - start, last - start, strict=True)]
    if np.count_nonzero(inside) < np.count_nonzero(labels.array):
        raise UserError(f"{labels.source.path} has labels outside {reference.source.path}.")
    array = np.zeros((len(inside), *reference.shape), inside.dtype)
    array[:, *map(slice, first, last, strict=True)] = inside
    return replace(labels, array=array, affine=reference.affine, spacing_mm=reference.spacing_mm)


def _grid_difference(volume: Volume, reference: Volume) -> str | None:
    if volume.shape != reference.shape:
        return f"shape: {volume.source.shape} against {reference.source.shape}"
    ours, theirs = volume.spacing_mm, reference.spacing_mm
    if ours and theirs and not np.allclose(ours, theirs, rtol=1e-2):
        return f"spacing: {np.round(ours, 3).tolist()} against {np.round(theirs, 3).tolist()} mm"
    if volume.affine is None or reference.affine is None:
        return None
    if np.array_equal(volume.affine, reference.affine):
        return None
    affines = (volume.affine, reference.affine)
    first, second = (affine[:3, :3] / nib.affines.voxel_sizes(affine) for affine in affines)
    if not np.allclose(first, second, atol=1e-2):
        return "the direction of their axes"
    shift_voxels = np.linalg.solve(reference.affine, volume.affine[:, 3])[:3]
    if np.abs(shift_voxels).max() > 0.5:
        return f"position, by {np.abs(shift_voxels).max():.1f} voxels according to their headers"
    return None
