"""Choosing a learning rate from a ladder of short runs."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

# Each multiple of the shared rate, and each tuning seed's Dice. None has diverged or collapsed.
Ladder = Mapping[float, Sequence[float | None]]

TUNING_SEEDS = (1_000_000, 1_000_001)  # far from any study's own
TUNING_SHARE = 0.4  # of a run's steps: the longest ladder costs as much as four runs
RUNG = 4
WIDEST = 64

_LEAST_GAIN = 0.005  # of Dice


def factors_to_try(ladder: Ladder) -> list[float]:
    """Three rungs at first, then one more while the best is at an end. Empty once it is settled."""
    if missing := [factor for factor in (1 / RUNG, 1.0, float(RUNG)) if factor not in ladder]:
        return missing
    best = _top(ladder)
    if best == min(ladder) and best > 1 / WIDEST:
        return [best / RUNG]
    if best == max(ladder) and best < WIDEST:
        return [best * RUNG]
    return []


def best_factor(ladder: Ladder) -> float:
    """The shared rate, unless another is clearly better, or it is too near to failing."""
    if not any(map(_is_sound, ladder.values())):
        return _best_of(ladder, list(ladder))
    chosen = _top(ladder)
    if _is_sound(ladder[1]) and not _is_clearly_better(ladder, chosen, 1):
        chosen = 1
    # Beside a rate that fails, longer runs and other seeds may fail too.
    above, below = ladder.get(chosen * RUNG), ladder.get(chosen / RUNG)
    is_risky = above and not _is_sound(above) and below and _is_sound(below)
    if is_risky and not _is_clearly_better(ladder, chosen, chosen / RUNG):
        return chosen / RUNG
    return chosen


def is_at_limit(ladder: Ladder) -> bool:
    return best_factor(ladder) in (1 / WIDEST, WIDEST)


def mean_dice(runs: Sequence[float | None]) -> float:
    return fmean(dice or 0 for dice in runs)


def _is_sound(runs: Sequence[float | None]) -> bool:
    return None not in runs


def _top(ladder: Ladder) -> float:
    """The best rate at which no run failed. Failing at all of them points to lower rates."""
    sound = [factor for factor, runs in ladder.items() if _is_sound(runs)]
    return _best_of(ladder, sound) if sound else min(ladder)


def _best_of(ladder: Ladder, factors: Sequence[float]) -> float:
    return max(factors, key=lambda factor: (mean_dice(ladder[factor]), -abs(math.log(factor))))


def _is_clearly_better(ladder: Ladder, factor: float, other: float) -> bool:
    """With each seed, since a seed gives the same first weights and batches at every rate."""
    pairs = zip(ladder[factor], ladder[other], strict=True)
    return all((ours or 0) - (theirs or 0) > _LEAST_GAIN for ours, theirs in pairs)
