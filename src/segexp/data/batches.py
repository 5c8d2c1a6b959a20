"""Which patches each step trains on, and cutting the windows that they are sampled from."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from segexp.data.cache import ANCHORS_PER_SLICE, CachedCase
from segexp.data.grid import neighbours
from segexp.seeds import random_stream
from segexp.specs.data import Plan

_JITTER = 0.25  # how far from its anchor a patch may be centred, as a share of its size


class Slices:
    """All training slices, numbered through the cases."""

    def __init__(self, cases: Sequence[CachedCase]) -> None:
        self.cases = cases
        self.counts = np.array([case.shape[0] for case in cases])
        self.starts = np.cumsum(self.counts) - self.counts
        self.case_of = np.repeat(np.arange(len(cases)), self.counts)
        self.sizes = np.array([case.shape[2:] for case in cases])[self.case_of]
        self.anchors = np.concatenate([case.anchors for case in cases])

    def __len__(self) -> int:
        return len(self.case_of)


class PatchSampler:
    """An epoch visits every slice once. A step's patches depend on the seed and the step alone."""

    def __init__(
        self, slices: Slices, plan: Plan, batch_size: int, foreground_share: float, seed: int
    ) -> None:
        self.slices, self.plan, self.seed = slices, plan, seed
        self.batch_size, self.foreground_share = batch_size, foreground_share

    def places(self, step: int) -> np.ndarray:
        """Per patch: its centre's row and column, then its slice among its neighbours."""
        slices = self.slices
        chosen = batch_members(self.seed, len(slices), self.batch_size, step)
        cases = slices.case_of[chosen]
        first = slices.starts[cases]
        stacks = first[:, None] + neighbours(
            chosen - first, slices.counts[cases], self.plan.context
        )
        return np.column_stack([self._centres(chosen, step), stacks])

    def _centres(self, chosen: np.ndarray, step: int) -> np.ndarray:
        sizes, patch = self.slices.sizes[chosen], np.array(self.plan.patch_size)
        if self.plan.whole_slices:
            return sizes // 2
        rng = random_stream(self.seed, "patches", step)
        lowest, highest = np.sort([np.broadcast_to(patch / 2, sizes.shape), sizes - patch / 2], 0)
        anywhere = rng.uniform(lowest, highest)
        anchors = self.slices.anchors[chosen, rng.integers(ANCHORS_PER_SLICE, size=len(chosen))]
        nearby = (anchors + rng.uniform(-_JITTER, _JITTER, sizes.shape) * patch).clip(
            lowest, highest
        )
        near = rng.random((len(chosen), 1)) < self.foreground_share
        return np.where(near, nearby, anywhere).round().astype(int)


def batch_members(seed: int, count: int, batch_size: int, step: int) -> np.ndarray:
    """Which of `count` samples a step takes. Each epoch has an order of its own."""
    turns = (divmod(at, count) for at in range(step * batch_size, (step + 1) * batch_size))
    return np.array([_epoch_order(seed, count, epoch)[turn] for epoch, turn in turns])


@lru_cache(maxsize=4)
def _epoch_order(seed: int, count: int, epoch: int) -> np.ndarray:
    return random_stream(seed, "order", epoch).permutation(count)


class StreamedWindows:
    """Reads each window from the cache, on the host.

    Windows are (batch, neighbours, image channels and labels, rows, columns), zero off the slice.
    """

    def __init__(self, slices: Slices, size: tuple[int, int]) -> None:
        self.slices, self.size = slices, np.array(size)

    def on_host(self, places: np.ndarray) -> Tensor:
        slices = self.slices
        planes = slices.cases[0].shape[1]
        windows = np.zeros((len(places), places.shape[1] - 2, planes, *self.size), np.float16)
        for window, centre, stack in zip(windows, places[:, :2], places[:, 2:], strict=True):
            case = slices.case_of[stack[0]]
            corner = centre - self.size // 2
            start, stop = corner.clip(min=0), np.minimum(corner + self.size, slices.sizes[stack[0]])
            depths = stack - slices.starts[case]
            block = slices.cases[case].read(
                slice(depths[0], depths[-1] + 1), slice(None), *map(slice, start, stop)
            )
            window[(..., *map(slice, start - corner, stop - corner))] = block[depths - depths[0]]
        return torch.from_numpy(windows)

    def on_device(self, windows: Tensor) -> Tensor:
        return windows


class ResidentWindows:
    """Keeps every slice on the device, so that a step sends only a few indices."""

    def __init__(self, slices: Slices, size: tuple[int, int], device: torch.device) -> None:
        self.canvas = torch.zeros(self.canvas_shape(slices), dtype=torch.float16, device=device)
        for start, case in zip(slices.starts, slices.cases, strict=True):
            count, _, rows, columns = case.shape
            self.canvas[start : start + count, :, :rows, :columns] = torch.from_numpy(case.read())
        self.offsets = [torch.arange(side, device=device) - side // 2 for side in size]
        self.planes = torch.arange(self.canvas.shape[1], device=device)

    @staticmethod
    def canvas_shape(slices: Slices) -> tuple[int, ...]:
        # A last row and column of zeros stand for everything off the slice.
        return (len(slices), slices.cases[0].shape[1], *(slices.sizes.max(axis=0) + 1).tolist())

    def on_host(self, places: np.ndarray) -> Tensor:
        return torch.from_numpy(places)

    def on_device(self, places: Tensor) -> Tensor:
        rows, columns = (
            (places[:, axis, None] + offsets).clamp(-1, self.canvas.shape[2 + axis] - 1)
            for axis, offsets in enumerate(self.offsets)
        )
        return self.canvas[
            places[:, 2:, None, None, None],
            self.planes[:, None, None],
            rows[:, None, None, :, None],
            columns[:, None, None, None, :],
        ]
