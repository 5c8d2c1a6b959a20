"""Listing image files, and reading them as clean images and label maps."""

import os
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np

from segexp.errors import UserError
from segexp.specs.data import Plan
from segexp.volumes.volume import Volume, aligned_to, read_volume, volume_name

MAX_LABEL_ID = 65535
MAX_GRID_SIDE = 4096
_MAX_INTENSITY = 1e15  # beyond this lie "no data" markers, whose squares overflow
_MAX_THREADS = 4  # each holds a whole scan in memory

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Decompression, numpy and torch release the GIL, so threads use the cores."""
    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
        yield from pool.map(work, items)


def one_ahead(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Future[Result]]:
    """Work on the next item in a thread while the caller uses this one, so that two are held."""
    with ThreadPoolExecutor(1) as pool:
        started = (pool.submit(work, item) for item in items)
        yield from (current for current, _ in pairwise(chain(started, [None])) if current)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def list_volumes(folder: Path, problems: list[str]) -> dict[str, Path]:
    """Name to file. `x.nii` beside `x.nii.gz` counts once, and is a problem if they differ."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if (name := volume_name(path)) is None or path.is_dir():
            continue
        # macOS stores an accent apart from its letter, where keyboards type the two as one.
        first = found.setdefault(unicodedata.normalize("NFC", name), path)
        try:
            if first != path and not _same_volume(read_volume(first), read_volume(path)):
                problems.append(f"{first} and {path} differ. Remove the wrong one.")
        except UserError as error:
            problems.append(str(error))
    return found


def read_image(paths: Sequence[Path], headerless_axes: str | None = None) -> Volume:
    """One file, or a file per channel. NaN and infinite voxels take the lowest finite value."""
    channels = [_finite(read_volume(path, "image", headerless_axes)) for path in paths]
    if len(channels) == 1:
        return channels[0]
    arrays = [aligned_to(channel, channels[0]).array for channel in channels]
    return replace(channels[0], array=np.concatenate(arrays))


def read_labels(path: Path, headerless_axes: str | None = None) -> Volume:
    volume = read_volume(path, "label", headerless_axes)
    array = volume.array
    if len(array) > 1:
        raise UserError(f"{path} has {len(array)} frames or channels; a label map has one.")
    if array.dtype == np.uint8:
        return volume
    with np.errstate(invalid="ignore"):
        whole = np.rint(array, out=np.empty_like(array, np.uint16), casting="unsafe")
        # Scaled integers come back from NIfTI a rounding error away from whole numbers.
        inexact = whole.T != array.T
        wrong = array.T[inexact][~(np.abs(array.T[inexact] - whole.T[inexact]) <= 1e-3)]
    if len(wrong):
        raise UserError(
            f"{path} holds the label value {wrong[0]:g}. Labels are whole numbers from 0 to "
            f"{MAX_LABEL_ID}; was this map resampled with interpolation?"
        )
    return replace(volume, array=whole.astype(np.min_scalar_type(whole.max()), copy=False))


def class_indices(labels: np.ndarray, ids: Collection[int]) -> np.ndarray:
    """A dataset's ids as a network's indices 1, 2, ...; any other id becomes background."""
    table = np.zeros(max(int(labels.max()), *ids) + 1, np.uint8)
    table[list(ids)] = range(1, len(ids) + 1)
    return np.stack([table.take(one_slice) for one_slice in labels])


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
