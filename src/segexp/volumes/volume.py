"""An array with its geometry. Axes are reordered here and nowhere else."""

import logging
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel import orientations
from nibabel.openers import ImageOpener

from segexp.errors import UserError
from segexp.files import replacing
from segexp.specs.data import SliceAxis

MAX_VOXELS = 2**30
NIFTI_SUFFIXES = (".nii.gz", ".nii")
ARRAY_SUFFIXES = (".npy.h5", ".h5", ".npz")

# The directions in which (slice, row, column) increase, as a radiologist views each plane.
PLANES: dict[SliceAxis, str] = {"axial": "SPL", "coronal": "PIL", "sagittal": "LIP"}

_THICK_SLICE_RATIO = 1.25
_MOST_COMPRESSION = 1032  # of the deflate format
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns

logging.getLogger("nibabel.global").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Source:
    """How a volume was stored, so that results can be stored alike."""

    path: Path
    axes: str
    shape: tuple[int, ...]
    nifti: Any = None  # the nibabel image, for its header


@dataclass(frozen=True)
class Volume:
    array: np.ndarray  # (channels or frames, slices, rows, columns)
    axes: str  # the anatomical direction of each spatial axis, such as "SPL"
    spacing_mm: tuple[float, ...] | None
    affine: np.ndarray | None  # None where the file does not place itself in space
    source: Source

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[1:]

    def reoriented(self, axes: str) -> "Volume":
        if axes == self.axes:
            return self
        turn = orientations.ornt_transform(*map(orientations.axcodes2ornt, (self.axes, axes)))
        array = orientations.apply_orientation(np.moveaxis(self.array, 0, -1), turn)
        spacing = self.spacing_mm and tuple(self.spacing_mm[i] for i in np.argsort(turn[:, 0]))
        affine = self.affine
        if affine is not None:
            affine = affine @ orientations.inv_ornt_aff(turn, self.shape)
        return Volume(np.moveaxis(array, -1, 0), axes, spacing, affine, self.source)

    def sliced(self, slice_axis: SliceAxis) -> "Volume":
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


def volume_name(path: Path) -> str | None:
    """The file's name without its suffix; None for hidden files and other formats."""
    for suffix in NIFTI_SUFFIXES + ARRAY_SUFFIXES:
        if path.name.lower().endswith(suffix) and not path.name.startswith("."):
            return path.name[: -len(suffix)]
    return None


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(NIFTI_SUFFIXES)


def read_volume(path: Path, key: str = "image", headerless_axes: str | None = None) -> Volume:
    """Read NIfTI, or the array named `key` in an HDF5 or npz file, which has its slices first."""
    if volume_name(path) is None:
        raise UserError(f"{path} is not a NIfTI (.nii, .nii.gz), HDF5 (.h5) or .npz file.")
    with _naming_failures(path):
        if is_nifti(path):
            return _read_nifti(path)
        array = _read_array(path, key)
    axes = headerless_axes or PLANES["axial"]
    stack = array.reshape(1, -1, *array.shape[-2:])
    return Volume(stack, axes, None, None, Source(path, axes, array.shape))


def aligned_to(volume: Volume, reference: Volume) -> Volume:
    """`volume` with the reference's axes. Refuses one that lies on another grid."""
    if (volume.affine is None) != (reference.affine is None):
        # Without a header on one side, all there is to go by is the order of storage.
        same_format = bool(volume.source.nifti) == bool(reference.source.nifti)
        stored = volume.reoriented(volume.source.axes)
        axes = reference.source.axes if same_format else reference.source.axes[::-1]
        volume = replace(stored, axes=axes, affine=None, spacing_mm=None)
    volume = volume.reoriented(reference.axes)
    if difference := _grid_difference(volume, reference):
        raise UserError(f"{volume.source.path} and {reference.source.path} differ in {difference}.")
    return replace(volume, spacing_mm=reference.spacing_mm, affine=reference.affine)


def as_stored(array: np.ndarray, like: Volume) -> np.ndarray:
    """(channels or frames, slices, rows, columns) in the axis order of `like`'s file."""
    source = like.source
    stored = replace(like, array=array).reoriented(source.axes).array
    if source.nifti is not None:
        stored = np.moveaxis(stored, 0, -1)
    if stored.size == math.prod(source.shape):
        return stored.reshape(source.shape)
    return stored.reshape(source.shape[:3]) if len(array) == 1 else stored


def write_volume(path: Path, array: np.ndarray, like: Volume, note: str = "") -> None:
    """Store (channels or frames, slices, rows, columns) in the geometry that `like` came in.

    `note`, of up to 80 ASCII characters, says what the file is.
    """
    source, stored = like.source, as_stored(array, like)
    if source.nifti is None:
        _write_array(path, stored, note)
        return
    header = source.nifti.header.copy()
    header.extensions.clear()
    header.set_data_dtype(array.dtype)
    header["cal_min"] = header["cal_max"] = 0
    header["descrip"] = note
    # With no affine given, nibabel keeps the header's sform, qform and pixdim as they are.
    image = type(source.nifti)(stored, None, header)
    with replacing(path) as scratch, ImageOpener(str(scratch), "wb") as stream:
        image.to_stream(stream.fobj)


def read_note(path: Path) -> str:
    """The note that `write_volume` left; empty if there is none or the file is unreadable."""
    with suppress(UserError), _naming_failures(path):
        if is_nifti(path):
            return nib.load(path).header["descrip"].item().decode(errors="replace")  # type: ignore[index]
        return _read_array(path, "note").astype(np.uint8).tobytes().decode(errors="replace")
    return ""


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (UserError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror or 'no such file'}.") from error
    except Exception as error:  # on damaged bytes, these parsers raise a dozen unrelated kinds
        cause = " ".join(str(error).split())
        raise UserError(f"{path} is truncated, damaged or of another format: {cause}") from error


def _check_size(path: Path, shape: Sequence[int], dtype: np.dtype, most_axes: int) -> None:
    size = " x ".join(map(str, shape))
    if math.prod(shape) > MAX_VOXELS:
        raise UserError(f"{path} claims {size} voxels; the limit is {MAX_VOXELS:,}.")
    if len(shape) < 2 or min(shape) < 1 or sum(n > 1 for n in shape[3:]) > most_axes - 3:
        raise UserError(f"{path} has shape {size}; expected 2 to {most_axes} axes.")
    if dtype.kind not in "buif":
        raise UserError(f"{path} holds {dtype} values; expected real numbers.")


def _check_stored(path: Path, shape: Sequence[int], dtype: np.dtype, most_bytes: int) -> None:
    """Before any memory is set aside for what a header claims."""
    if math.prod(shape) * dtype.itemsize > most_bytes:
        raise UserError(
            f"{path} is truncated: it is too small for its {math.prod(shape):,} voxels."
        )


def _read_nifti(path: Path) -> Volume:
    compressed = path.suffix.lower() == ".gz"
    with igzip.open(path) if compressed else path.open("rb") as stream:  # twice zlib's speed
        kind = nib.Nifti2Image if nib.Nifti2Header.may_contain_header(stream.read(540)) else None
        stream.seek(0)
        image: Any = (kind or nib.Nifti1Image).from_stream(stream)
        _check_size(path, image.shape, image.get_data_dtype(), most_axes=4)
        most_bytes = path.stat().st_size * (_MOST_COMPRESSION if compressed else 1)
        _check_stored(path, image.shape, image.get_data_dtype(), most_bytes)
        array = np.asanyarray(image.dataobj)
        stream.read(1)  # gzip verifies its checksum only at the end
    array = np.asarray(array, dtype=array.dtype.newbyteorder("="))
    # Channels are on the fourth axis or, as ITK writes them, on the fifth.
    array = np.moveaxis(array.reshape((*(*array.shape, 1)[:3], -1), order="F"), -1, 0)

    header = image.header
    placed = header["sform_code"] or header["qform_code"]
    codes = orientations.aff2axcodes(image.affine) if placed else "LPS"
    if None in codes:
        raise UserError(f"{path} has a degenerate affine, so its orientation is unknown.")
    # ACDC's affine carries no spacing; other tools fill the affine and leave pixdim at 1.
    spacing = np.abs(header["pixdim"][1:4]).astype(float)
    if np.allclose(spacing, 1):
        spacing = nib.affines.voxel_sizes(image.affine)
    spacing = spacing * _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    if not np.all(np.isfinite(spacing) & (spacing > 0)):
        raise UserError(f"{path} has an impossible voxel spacing: {spacing.tolist()}.")
    axes = "".join(codes)
    source = Source(path, axes, image.shape, image)
    return Volume(array, axes, tuple(spacing.tolist()), image.affine if placed else None, source)


def _read_array(path: Path, key: str) -> np.ndarray:
    lacking = UserError(f"{path} has no array named '{key}'.")
    if path.suffix.lower() == ".h5":
        import h5py

        with h5py.File(path, "r", locking=False) as file:
            if key not in file:
                raise lacking
            _check_size(path, file[key].shape, file[key].dtype, most_axes=3)
            return file[key][()]
    with zipfile.ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():
            raise lacking
        with archive.open(f"{key}.npy") as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            _check_size(path, shape, dtype, most_axes=3)
            _check_stored(path, shape, dtype, archive.getinfo(member.name).file_size)
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)


def _write_array(path: Path, array: np.ndarray, note: str) -> None:
    arrays: dict[str, Any] = {"image" if array.dtype.kind == "f" else "label": array}
    if note:
        arrays["note"] = np.frombuffer(note.encode(), np.uint8)[None]
    with replacing(path) as scratch, scratch.open("wb+") as stream:
        if path.suffix.lower() == ".npz":
            np.savez_compressed(stream, **arrays)
        else:
            import h5py

            with h5py.File(stream, "w") as file:
                for key, values in arrays.items():
                    file.create_dataset(key, data=values, compression="gzip")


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
