"""A scan's files as one volume: ordered by position and time, in real units."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from segexp.errors import UserError
from segexp.volumes import limits
from segexp.volumes.dicom.headers import (
    Plane,
    are_alike,
    decoded,
    frame_group,
    kind_of,
    opened,
    planes_of,
    stored_type,
)
from segexp.volumes.nifti import placed_volume
from segexp.volumes.pictures import picture_volume
from segexp.volumes.volume import LPS_TO_RAS, Volume

_SAME_POSITION_MM = 0.01
_GAP_TOLERANCE = 0.1  # of a gap; scanners round positions


def read_series(paths: Sequence[Path]) -> Volume:
    """`paths` are the files of one scan, in any order. Frames of a cine come first in the array."""
    datasets, stored_types = {}, set()
    planes: list[Plane] = []
    for path in paths:
        with opened(path) as dataset:
            kind = kind_of(dataset)
            if kind == "picture":
                return _picture(path, dataset)
            if kind != "slices":
                raise UserError(f"{path} is a DICOM file, but no slice of a scan.")
            own = planes_of(dataset)
            planes += own
            datasets[path] = dataset, len(own)
            size = dataset.Rows, dataset.Columns
            stored_types.add(stored_type(dataset))
        limits.check_size(path, (len(planes), *size))

    first, (dataset, _) = next(iter(datasets.items()))
    grid = _slices_by_frames(first, planes)
    with limits.naming_failures(first, quote_cause=False):
        affine = _affine(first, [planes[index] for index in grid[:, 0]], _thickness_mm(dataset))
    places = iter(zip(planes, *np.unravel_index(grid.argsort(axis=None), grid.shape), strict=True))
    is_rescaled = any((plane.slope, plane.intercept) != (1, 0) for plane in planes)
    dtype = np.float32 if is_rescaled else np.result_type(*stored_types)
    array = np.empty((*grid.T.shape, *size), dtype)
    for path in list(datasets):
        dataset, count = datasets.pop(path)  # so that its bytes are freed as the array fills
        images = decoded(path, dataset)
        if images.shape != (count, *size):
            raise UserError(f"{path} differs in size from the rest of its series.")
        for image, (plane, slice_index, frame) in zip(images, places, strict=False):
            target = array[frame, slice_index]
            target[:] = image
            if plane.slope != 1:
                target *= plane.slope
            if plane.intercept != 0:
                target += plane.intercept
    return placed_volume(first, array.transpose(0, 3, 2, 1), LPS_TO_RAS @ affine)


def by_position(planes: Sequence[Plane]) -> list[np.ndarray]:
    """For each slice along the normal, the indices of the planes that lie in it."""
    heights = np.array([plane.position for plane in planes]) @ planes[0].normal
    order = np.argsort(heights, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(heights[order]) > _SAME_POSITION_MM) + 1)


def _slices_by_frames(path: Path, planes: Sequence[Plane]) -> np.ndarray:
    """Indices into `planes`, (slices, frames)."""
    if not are_alike(np.array([plane.steps for plane in planes]), planes[0].steps):
        raise UserError(f"The series of {path} has slices that are not parallel.")
    slices = [sorted(indices, key=lambda i: planes[i].time) for indices in by_position(planes)]
    counts = sorted(set(map(len, slices)))
    if len(counts) > 1:
        raise UserError(
            f"The series of {path} has {counts[0]} images of one slice and {counts[-1]} of "
            "another. Are files missing, or two acquisitions mixed?"
        )
    return np.array(slices)


def _affine(path: Path, slices: Sequence[Plane], thickness_mm: float) -> np.ndarray:
    """From (column, row, slice). Refuses slices that no rectangular grid holds."""
    first, normal = slices[0], slices[0].normal
    offsets = np.array([plane.position for plane in slices]) - first.position
    heights = offsets @ normal
    gap_mm = heights[-1] / (len(slices) - 1) if len(slices) > 1 else thickness_mm
    faults = []
    drift_mm = np.linalg.norm(offsets - np.outer(heights, normal), axis=1)
    if drift_mm.max() > 0.5 * np.linalg.norm(first.steps, axis=1).min():
        degrees = math.degrees(math.atan2(drift_mm.max(), heights[drift_mm.argmax()]))
        faults.append(f"a gantry tilt, or shifted slices, of {degrees:.1f} degrees")
    if np.abs(heights - gap_mm * np.arange(len(slices))).max() > _GAP_TOLERANCE * gap_mm:
        gaps = np.diff(heights)
        faults.append(f"uneven gaps or missing slices ({gaps.min():.3g} to {gaps.max():.3g} mm)")
    if faults:
        raise UserError(
            f"The series of {path} has {', and '.join(faults)}. Volumes and distances would be "
            "wrong, so resample it to an even grid first, as dcm2niix does."
        )
    affine = np.eye(4)
    affine[:3] = np.column_stack([*first.steps, normal * gap_mm, first.position])
    return affine


def _thickness_mm(dataset: Any) -> float:
    is_enhanced = "PerFrameFunctionalGroupsSequence" in dataset
    measures = frame_group(dataset, 0, "PixelMeasures") if is_enhanced else dataset
    return float(measures.get("SliceThickness") or 1)


def _picture(path: Path, dataset: Any) -> Volume:
    """A radiograph or an ultrasound frame, with bone bright however it was stored."""
    from pydicom.pixels import apply_color_lut

    pixels = decoded(path, dataset)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)
    elif dataset.PhotometricInterpretation == "MONOCHROME1":
        pixels = 2**dataset.BitsStored - 1 - pixels.astype(np.int32)
    return picture_volume(path, pixels)
