"""Which patches each step trains on."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from segexp.data.cache import ANCHORS_PER_SLICE, CachedCase
from segexp.data.grid import stacks_around
from segexp.data.labels import IGNORED
from segexp.seeds import random_stream
from segexp.specs.data import Plan

_JITTER = 0.25  # how far from its anchor a patch may be centred, as a share of its size
_TRIAL_PATCHES = 4096


class Slices:
    """All training slices, numbered through the cases."""

    def __init__(self, cases: Sequence[CachedCase], context_steps: Sequence[int] = ()) -> None:
        self.cases, self.context_steps = cases, np.array(context_steps or [1] * len(cases))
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
    """An epoch visits every annotated slice once, but for the patches that are placed by class.

    A step's patches depend on the seed and the step alone.
    """

    def __init__(
        self, slices: Slices, plan: Plan, batch_size: int, foreground_share: float, seed: int
    ) -> None:
        self.slices, self.plan, self.seed = slices, plan, seed
        self.batch_size, self.foreground_share = batch_size, foreground_share
        self.quotas = self._quotas()

    def places(self, step: int, depth: int | None = None) -> np.ndarray:
        """Per patch: its centre's row and column, then `depth` slices about its centre.

        By default they are those of the network's input.
        """
        slices, plan = self.slices, self.plan
        members = batch_members(self.seed, len(slices.annotated), self.batch_size, step)
        chosen = slices.annotated[members]
        rng = random_stream(self.seed, "patches", step)
        centres = self._usual_centres(chosen, rng)
        if self.quotas:
            self._fill_quotas(chosen, centres, random_stream(self.seed, "rare", step))
        cases = slices.case_of[chosen]
        first, counts = slices.starts[cases], slices.counts[cases]
        middles = self._middle_slices(chosen - first, counts, rng)
        depth = depth or plan.patch[0] + 2 * plan.context
        stacks = stacks_around(middles, counts, depth, slices.context_steps[cases])
        return np.column_stack([centres, first[:, None] + stacks])

    def _quotas(self) -> list[tuple[float, np.ndarray]]:
        """For each class that is due patches of its own: their share, and its anchors as numbered
        through all slices."""
        slices, plan, classes = self.slices, self.plan, self.slices.anchor_classes
        tried = slices.annotated[
            np.arange(_TRIAL_PATCHES) * len(slices.annotated) // _TRIAL_PATCHES
        ]
        centres = self._usual_centres(tried, random_stream(0, "trial patches"))
        offsets = np.abs(slices.anchors[tried] - centres[:, None])
        shown = classes[tried] * (offsets <= np.array(plan.patch[1:]) / 2).all(axis=2)
        shares = {}
        for index in range(1, len(plan.classes) + 1):
            lacking = plan.rare_share / len(plan.classes) - (shown == index).any(axis=1).mean()
            shares[index] = max(lacking, plan.class_share / len(plan.classes))
        quotas = ((share, np.flatnonzero(classes == i)) for i, share in shares.items() if share)
        return [(share, anchors) for share, anchors in quotas if len(anchors)]

    def _fill_quotas(
        self, chosen: np.ndarray, centres: np.ndarray, rng: np.random.Generator
    ) -> None:
        shares, anchors = zip(*self.quotas, strict=True)
        turns = np.searchsorted(np.cumsum(shares), rng.random(len(chosen)))
        turned = np.flatnonzero(turns < len(shares))
        counts = np.array([len(some) for some in anchors])
        picks = (counts.cumsum() - counts)[turns[turned]] + rng.integers(counts[turns[turned]])
        chosen[turned], in_slice = np.divmod(np.concatenate(anchors)[picks], ANCHORS_PER_SLICE)
        centres[turned] = self._near(chosen[turned], in_slice, rng)

    def _middle_slices(
        self, chosen: np.ndarray, counts: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Near the chosen ones, so that the patch lies in the scan, or the scan in the patch."""
        depth = self.plan.patch[0]
        middles = chosen + rng.uniform(-_JITTER, _JITTER, len(chosen)) * depth
        ends = depth // 2, counts - depth + depth // 2
        return middles.clip(np.minimum(*ends), np.maximum(*ends)).round().astype(int)

    def _usual_centres(self, chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        anywhere = rng.uniform(*self._bounds(chosen)).round().astype(int)
        nearby = self._near(chosen, rng.integers(ANCHORS_PER_SLICE, size=len(chosen)), rng)
        return np.where(rng.random((len(chosen), 1)) < self.foreground_share, nearby, anywhere)

    def _near(
        self, chosen: np.ndarray, anchors: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        jitter = rng.uniform(-_JITTER, _JITTER, (len(chosen), 2)) * self.plan.patch[1:]
        centres = self.slices.anchors[chosen, anchors] + jitter
        return centres.clip(*self._bounds(chosen)).round().astype(int)

    def _bounds(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest centre of a patch in each of these slices."""
        sizes, half = self.slices.sizes[chosen], np.array(self.plan.patch[1:]) / 2
        if self.plan.whole_slices:
            return sizes // 2, sizes // 2
        return np.minimum(half, sizes - half), np.maximum(half, sizes - half)


def batch_members(seed: int, count: int, batch_size: int, step: int) -> np.ndarray:
    """Which of `count` samples a step takes. Each epoch has an order of its own."""
    epochs, turns = np.divmod(np.arange(step * batch_size, (step + 1) * batch_size), count)
    orders = ((e, _epoch_order(seed, count, e)) for e in range(epochs[0], epochs[-1] + 1))
    return np.concatenate([order[turns[epochs == epoch]] for epoch, order in orders])


@lru_cache(maxsize=4)
def _epoch_order(seed: int, count: int, epoch: int) -> np.ndarray:
    return random_stream(seed, "order", epoch).permutation(count)
