"""Which patches each step trains on, and cutting the windows that they are sampled from."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from segexp.data.cache import ANCHORS_PER_SLICE, CachedCase
from segexp.data.grid import neighbours
from segexp.data.labels import IGNORED
from segexp.seeds import random_stream
from segexp.specs.data import Plan

_JITTER = 0.25  # how far from its anchor a patch may be centred, as a share of its size
_TRIAL_PATCHES = 4096


class Slices:
    """All training slices, numbered through the cases."""

    def __init__(self, cases: Sequence[CachedCase]) -> None:
        self.cases = cases
        self.counts = np.array([case.shape[0] for case in cases])
        self.starts = np.cumsum(self.counts) - self.counts
        self.case_of = np.repeat(np.arange(len(cases)), self.counts)
        self.sizes = np.array([case.shape[2:] for case in cases])[self.case_of]
        marks = np.concatenate([case.marks for case in cases])
        self.anchors, self.anchor_classes = marks[..., :2], marks[..., 2]
        self.annotated = np.flatnonzero(self.anchor_classes[:, 0] != IGNORED)

    def __len__(self) -> int:
        return len(self.case_of)


class PatchSampler:
    """An epoch visits every annotated slice once, but for the patches that go to rare classes.

    A step's patches depend on the seed and the step alone.
    """

    def __init__(
        self, slices: Slices, plan: Plan, batch_size: int, foreground_share: float, seed: int
    ) -> None:
        self.slices, self.plan, self.seed = slices, plan, seed
        self.batch_size, self.foreground_share = batch_size, foreground_share
        self.rare_classes = self._rare_classes()

    def places(self, step: int) -> np.ndarray:
        """Per patch: its centre's row and column, then its slice among its neighbours."""
        slices = self.slices
        members = batch_members(self.seed, len(slices.annotated), self.batch_size, step)
        chosen = slices.annotated[members]
        centres = self._usual_centres(chosen, random_stream(self.seed, "patches", step))
        if self.rare_classes:
            self._turn_to_rare_classes(chosen, centres, random_stream(self.seed, "rare", step))
        cases = slices.case_of[chosen]
        first = slices.starts[cases]
        stacks = first[:, None] + neighbours(
            chosen - first, slices.counts[cases], self.plan.context
        )
        return np.column_stack([centres, stacks])

    def _rare_classes(self) -> list[tuple[float, np.ndarray]]:
        """For each class that too few patches would show: the share that it lacks, and its anchors
        as numbered through all slices."""
        slices, classes = self.slices, self.slices.anchor_classes
        tried = slices.annotated[
            np.arange(_TRIAL_PATCHES) * len(slices.annotated) // _TRIAL_PATCHES
        ]
        centres = self._usual_centres(tried, random_stream(0, "trial patches"))
        offsets = np.abs(slices.anchors[tried] - centres[:, None])
        shown = classes[tried] * (offsets <= np.array(self.plan.patch_size) / 2).all(axis=2)
        rare = []
        for index in range(1, len(self.plan.classes) + 1):
            due = self.plan.rare_share / len(self.plan.classes)
            lacking = due - float((shown == index).any(axis=1).mean())
            if lacking > 0 and len(anchors := np.flatnonzero(classes == index)):
                rare.append((lacking, anchors))
        return rare

    def _turn_to_rare_classes(
        self, chosen: np.ndarray, centres: np.ndarray, rng: np.random.Generator
    ) -> None:
        shares = np.cumsum([lacking for lacking, _ in self.rare_classes])
        turns = np.searchsorted(shares, rng.random(len(chosen)))
        turned = np.flatnonzero(turns < len(shares))
        picks = np.array([rng.choice(self.rare_classes[turn][1]) for turn in turns[turned]], int)
        chosen[turned], anchors = np.divmod(picks, ANCHORS_PER_SLICE)
        centres[turned] = self._near(chosen[turned], anchors, rng)

    def _usual_centres(self, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        anywhere = rng.uniform(*self._bounds(chosen)).round().astype(int)
        nearby = self._near(chosen, rng.integers(ANCHORS_PER_SLICE, size=len(chosen)), rng)
        return np.where(rng.random((len(chosen), 1)) < self.foreground_share, nearby, anywhere)

    def _near(
        self, chosen: np.ndarray, anchors: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        jitter = rng.uniform(-_JITTER, _JITTER, (len(chosen), 2)) * self.plan.patch_size
        centres = self.slices.anchors[chosen, anchors] + jitter
        return centres.clip(*self._bounds(chosen)).round().astype(int)

    def _bounds(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest centre of a patch in each of these slices."""
        sizes, half = self.slices.sizes[chosen], np.array(self.plan.patch_size) / 2
        if self.plan.whole_slices:
            return sizes // 2, sizes // 2
        return np.minimum(half, sizes - half), np.maximum(half, sizes - half)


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
