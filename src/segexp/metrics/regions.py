"""A label map's classes as surface voxels and bounding boxes, found in one pass for all classes."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from segexp.volumes.boxes import flat_steps, foreground_box

_CACHED_VOXELS = 1 << 18


@dataclass(frozen=True)
class Region:
    """The voxels of one label."""

    labels: np.ndarray
    label: int
    surface: np.ndarray  # (axes, voxels) indices; a surface voxel has a face on another label

    @cached_property
    def low(self) -> np.ndarray:
        return self.surface.min(axis=1)

    @cached_property
    def high(self) -> np.ndarray:
        return self.surface.max(axis=1) + 1

    @cached_property
    def size(self) -> int:
        return int(np.count_nonzero(self._mask(self.low, self.high))) if self.surface.size else 0

    def overlap(self, other: Region) -> int:
        if not (self.size and other.size):
            return 0
        box = np.maximum(self.low, other.low), np.minimum(self.high, other.high)
        return int(np.count_nonzero(self._mask(*box) & other._mask(*box)))

    def _mask(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return self.labels[tuple(map(slice, low, high, strict=True))] == self.label


class Regions:
    """`Regions(labels)[label]` for any label but 0, or for a tuple of them.

    Beyond the image's edge lies background.
    """

    def __init__(self, labels: np.ndarray) -> None:
        self._labels = labels
        box = foreground_box(labels)
        self._origin = [side.start - 1 for side in box]
        self._padded = np.zeros([side.stop - side.start + 2 for side in box], labels.dtype)
        self._padded[(slice(1, -1),) * labels.ndim] = labels[box]
        self._surface = _surface_indices(self._padded)
        self._surface_labels = self._padded.ravel()[self._surface]

    def __getitem__(self, label: int | tuple[int, ...]) -> Region:
        if isinstance(label, tuple):
            if len(label) > 1:  # a union has a surface of its own
                united = reduce(np.logical_or, (self._labels == one for one in label))
                return Regions(united.view(np.uint8))[1]
            label = label[0]
        flat = self._surface[self._surface_labels == label]
        surface = np.empty((self._padded.ndim, len(flat)), np.int32)
        for axis, step in enumerate(flat_steps(self._padded)):  # np.unravel_index is 5x slower
            index = flat // step
            flat -= index * step
            surface[axis] = index + self._origin[axis]
        return Region(self._labels, label, surface)


def _surface_indices(padded: np.ndarray) -> np.ndarray:
    flat, steps = padded.ravel(), flat_steps(padded)
    end = flat.size - steps[0]
    index_type = np.min_scalar_type(-2 * flat.size)  # noise makes most voxels surface
    found = [np.empty(0, index_type)]
    for start in range(steps[0], end, _CACHED_VOXELS):
        stop = min(start + _CACHED_VOXELS, end)
        here = flat[start:stop]
        exposed = np.zeros(len(here), bool)
        for step in steps:
            exposed |= here != flat[start - step : stop - step]
            exposed |= here != flat[start + step : stop + step]
        exposed &= here != 0
        found.append((np.flatnonzero(exposed) + start).astype(index_type))
    return np.concatenate(found)
