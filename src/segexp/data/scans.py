"""Listing image files, and reading them as clean images and label maps."""

import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from segexp.data.conventions.masks import united, whole_ids
from segexp.data.labels import LabelScheme
from segexp.errors import UserError
from segexp.files import file_error
from segexp.specs.data import Plan
from segexp.volumes import itk
from segexp.volumes.dicom import labels as dicom_labels
from segexp.volumes.dicom.headers import is_dicom
from segexp.volumes.dicom.images import read_series
from segexp.volumes.dicom.series import only_scan_in
from segexp.volumes.formats import is_picture, read_volume, volume_name
from segexp.volumes.pictures import with_channels
from segexp.volumes.volume import Volume, aligned_to

MAX_GRID_SIDE = 4096
_MAX_INTENSITY = 1e15  # beyond this lie "no data" markers, whose squares overflow
_MAX_THREADS = 4  # each holds a whole scan in memory


def in_threads[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Decompression, numpy and torch release the GIL, so threads use the cores."""
    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
        yield from pool.map(work, items)


def one_ahead[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    """Work on the next item in a thread while the caller uses this one, so that two are held."""
    with ThreadPoolExecutor(1) as pool:
        started = (pool.submit(work, item) for item in items)
        yield from (current for current, _ in pairwise(chain(started, [None])) if current)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def list_volumes(folder: Path, problems: list[str]) -> dict[str, Path]:
    """Name to file. `x.nii` beside `x.nii.gz` counts once, and is a problem if they differ.

    Pictures beside volumes are previews, and are left out.
    """
    files = [path for path in sorted(folder.iterdir()) if volume_name(path) and not path.is_dir()]
    found: dict[str, Path] = {}
    for path in [path for path in files if not is_picture(path)] or files:
        name = volume_name(path) or ""
        # macOS stores an accent apart from its letter, where keyboards type the two as one.
        first = found.setdefault(unicodedata.normalize("NFC", name), path)
        try:
            if first != path and not _same_volume(read_volume(first), read_volume(path)):
                problems.append(f"{first} and {path} differ. Remove the wrong one.")
        except UserError as error:
            problems.append(str(error))
    return found


def read_image(
    paths: Sequence[Path], headerless_axes: str | None = None, picture_channels: int | None = None
) -> Volume:
    """One file, a file per channel, or a DICOM scan's files or folder.

    NaN and infinite voxels take the lowest finite value.
    """
    if paths[0].is_dir():
        paths = only_scan_in(paths[0])
    if _is_dicom(paths[0]):
        channels = [read_series(paths)]
    else:
        channels = [read_volume(path, "image", headerless_axes) for path in paths]
    if wanted := 1 if len(channels) > 1 else picture_channels:
        channels = [with_channels(channel, wanted) for channel in channels]
    first, *others = map(_finite, channels)
    if not others:
        return first
    arrays = [first.array, *(aligned_to(channel, first).array for channel in others)]
    return replace(first, array=np.concatenate(arrays))


def read_labels(
    path: Path,
    headerless_axes: str | None = None,
    like: Volume | None = None,
    more: Sequence[Path] = (),
    segments: Collection[str] | None = None,
) -> Volume:
    """Whole ids, on the grid of `like` if given, and united with `more` files.

    Of named segments, only `segments` are read, or all by default.
    """
    if _is_dicom(path):
        labels = dicom_labels.read_labels(path, like, segments)
    else:
        labels = whole_ids(read_volume(path, "label", headerless_axes, segments))
    labels = aligned_to(labels, like) if like else labels
    others = [read_labels(other, headerless_axes, labels, (), segments) for other in more]
    return united([labels, *others]) if others else labels


def file_stamps(paths: Iterable[Path]) -> list[tuple[Path, int, int, int]]:
    """What changes whenever one of these files does."""
    files = [file.absolute() for path in paths for file in (path, *itk.data_files(path))]
    try:
        stats = [(file, file.stat()) for file in files]
    except OSError as error:
        raise file_error("read", error.filename, error) from error
    # The change time gives away a file swapped for another of the same size and date.
    return [(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]


def class_indices(labels: np.ndarray, ids: Collection[int]) -> np.ndarray:
    """A dataset's ids as a network's indices 1, 2, ...; any other id becomes background."""
    return LabelScheme(dict.fromkeys(ids, "")).indices(labels)


def resampled_size(
    path: Path, size: Sequence[int], spacing_mm: Sequence[float] | None, plan: Plan
) -> tuple[int, int]:
    """The rows and columns that a slice of this size and in-plane spacing has under the plan."""
    rows, columns = plan.resize or size
    if plan.spacing_mm and spacing_mm:
        scales = [pixel_mm / plan.spacing_mm for pixel_mm in spacing_mm]
        rows, columns = max(round(size[0] * scales[0]), 1), max(round(size[1] * scales[1]), 1)
    if not 2 <= max(rows, columns) <= MAX_GRID_SIDE:
        pixels = " x ".join(f"{pixel_mm:g}" for pixel_mm in spacing_mm or ())
        hint = f"Are its pixels of {pixels} mm right?" if plan.spacing_mm else "Set data.resize."
        raise UserError(
            f"{path} would have slices of {rows} x {columns} pixels; the limits are 2 and "
            f"{MAX_GRID_SIDE}. {hint}"
        )
    return rows, columns


def resampled_slices(path: Path, count: int, gap_mm: float | None, plan: Plan) -> int:
    """How many slices a scan with this gap between them has under the plan."""
    if not (plan.slice_spacing_mm and gap_mm):
        return count
    resampled = max(round(count * gap_mm / plan.slice_spacing_mm), 1)
    if resampled > max(count, MAX_GRID_SIDE):
        raise UserError(
            f"{path} would have {resampled} slices, {plan.slice_spacing_mm:g} mm apart; the limit "
            f"is {MAX_GRID_SIDE}. Is its own gap of {gap_mm:g} mm right?"
        )
    return resampled


def _is_dicom(path: Path) -> bool:
    return volume_name(path) is None and is_dicom(path)


def _finite(volume: Volume) -> Volume:
    array = volume.array
    if array.dtype.kind != "f" or float(np.abs([array.min(), array.max()]).max()) < _MAX_INTENSITY:
        return volume
    finite = np.abs(array) < np.float64(_MAX_INTENSITY)
    if not finite.any():
        raise UserError(f"{volume.source.path} holds only NaN or infinite values.")
    return replace(volume, array=np.where(finite, array, array[finite].min()))


def _same_volume(first: Volume, second: Volume) -> bool:
    return np.array_equal(first.array, aligned_to(second, first).array, equal_nan=True)
