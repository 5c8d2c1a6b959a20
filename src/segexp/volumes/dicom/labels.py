"""RTSTRUCT contours and DICOM SEG as named segments, on the grid of their scan."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from segexp.errors import UserError
from segexp.volumes import limits
from segexp.volumes.dicom.headers import decoded, frame_group, kind_of, opened, planes_of
from segexp.volumes.nifti import placed_volume
from segexp.volumes.segments import Mask, flatten, is_wanted
from segexp.volumes.volume import LPS_TO_RAS, Volume

_OFF_SLICE = 0.25  # of a gap


def read_labels(path: Path, like: Volume | None, wanted: Collection[str] | None = None) -> Volume:
    with opened(path) as dataset:
        if kind_of(dataset) != "labels":
            raise UserError(f"{path} is a DICOM file, but neither an RTSTRUCT nor a SEG.")
        if like is None or like.affine is None:
            raise UserError(
                f"{path} holds no whole grid, so it needs a scan or label map beside it that is "
                "placed in space."
            )
        to_patient = LPS_TO_RAS @ like.affine
        if dataset.Modality == "SEG":
            return _segmentation(path, dataset, like, to_patient, wanted)
        masks = _structures(path, dataset, like, np.linalg.inv(to_patient), wanted)
        labels, segments = flatten(path, np.zeros(like.shape[::-1], np.uint16), masks)
    source = replace(like.source, path=path, cropped=False)
    return replace(like, array=labels.T[None], source=source, segments=segments, remarks=())


def fill_contours(contours: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres lie in an odd number of polygons, so that an inner one is a hole.

    Points are (row, column). Pillow and matplotlib fill the outline too, or take seconds a slice.
    """
    starts = np.concatenate(contours)
    ends = np.concatenate([np.roll(contour, -1, axis=0) for contour in contours])
    first, last = np.ceil(np.sort([starts[:, 0], ends[:, 0]], axis=0)).clip(0, shape[0]).astype(int)
    counts = last - first
    edges = np.repeat(np.arange(len(starts)), counts)  # each, once for each row that it crosses
    rows = np.arange(len(edges)) + (first - np.cumsum(counts) + counts)[edges]
    (top, left), (down, across) = starts[edges].T, (ends - starts)[edges].T
    columns = np.ceil(left + (rows - top) * across / down).clip(0, shape[1]).astype(int)
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (rows, columns), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1]


def _structures(
    path: Path, dataset: Any, like: Volume, to_voxels: np.ndarray, wanted: Collection[str] | None
) -> Iterator[Mask]:
    """Masks with the axes of `like` reversed. A planning system's ROI numbers mean nothing."""
    names = {roi.ROINumber: roi.get("ROIName") for roi in dataset.StructureSetROISequence}
    for roi in dataset.get("ROIContourSequence", []):
        name = (names[roi.ReferencedROINumber] or f"roi_{roi.ReferencedROINumber}").strip()
        if not is_wanted(name, wanted):
            continue
        contours = [
            nib.affines.apply_affine(to_voxels, np.reshape(one.ContourData, (-1, 3)))[:, ::-1]
            for one in roi.get("ContourSequence", [])
            if one.ContourGeometricType.startswith("CLOSED")
        ]
        if contours:
            yield name, None, _filled(path, name, contours, like)


def _filled(path: Path, name: str, contours: Sequence[np.ndarray], like: Volume) -> np.ndarray:
    mask = np.zeros(like.shape[::-1], bool)
    axis = int(np.argmin(np.max([np.ptp(contour, axis=0) for contour in contours], axis=0)))
    slices = defaultdict(list)
    for contour in contours:
        index = round(contour[0, axis])
        if np.abs(contour[:, axis] - index).max() > _OFF_SLICE:
            raise UserError(f"{path}: '{name}' was not drawn on the slices of {like.source.path}.")
        if 0 <= index < mask.shape[axis]:
            slices[index].append(np.delete(contour, axis, axis=1))
    if not slices:
        raise UserError(f"{path}: '{name}' lies outside {like.source.path}.")
    stack = np.moveaxis(mask, axis, 0)
    for index, outlines in slices.items():
        stack[index] = fill_contours(outlines, stack.shape[1:])
    return mask


def _segmentation(
    path: Path, dataset: Any, like: Volume, to_patient: np.ndarray, wanted: Collection[str] | None
) -> Volume:
    """A SEG stores only the slices that it marks, so the gap between slices is the scan's."""
    planes = planes_of(dataset)
    normal = planes[0].normal
    gap_mm = np.abs(normal @ to_patient[:3, :3]).max()
    heights = np.array([plane.position for plane in planes]) @ normal / gap_mm
    slices = np.rint(heights - heights.min()).astype(int)
    if np.abs(heights - heights.min() - slices).max() > _OFF_SLICE:
        raise UserError(f"{path} was not drawn on the slices of {like.source.path}.")
    shape = (int(slices.max()) + 1, dataset.Rows, dataset.Columns)
    limits.check_size(path, shape)
    masks = _segments(dataset, decoded(path, dataset), slices, shape, wanted)
    labels, segments = flatten(path, np.zeros(shape, np.uint16), masks)
    affine = np.eye(4)
    origin = planes[heights.argmin()].position
    affine[:3] = np.column_stack([*planes[0].steps, normal * gap_mm, origin])
    volume = placed_volume(path, labels.T[None], LPS_TO_RAS @ affine)
    return replace(volume, segments=segments, source=replace(volume.source, cropped=True))


def _segments(
    dataset: Any,
    frames: np.ndarray,
    slices: np.ndarray,
    shape: tuple[int, ...],
    wanted: Collection[str] | None,
) -> Iterator[Mask]:
    identities = (frame_group(dataset, i, "SegmentIdentification") for i in range(len(frames)))
    owners = np.array([identity.get("ReferencedSegmentNumber", 0) for identity in identities])
    threshold = dataset.get("MaximumFractionalValue", 1) / 2
    for segment in dataset.SegmentSequence:
        number = segment.SegmentNumber
        name = (segment.get("SegmentLabel") or f"segment_{number}").strip()
        if number == 0 or not is_wanted(name, wanted):
            continue
        mask = np.zeros(shape, bool)
        if dataset.SegmentationType == "LABELMAP":
            mask[slices] = frames == number
        else:
            mask[slices[owners == number]] = frames[owners == number] >= threshold
        yield name, number, mask
