"""How much of a gap between two tuned variants the luck of their tuning could explain.

Tuning is short and noisy, so it often gives two equally good variants different rates, or leaves
one beside its best. The gap that follows survives any number of seeds, and is about the rates.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from segexp.statistics.tuning import Ladder, mean_dice

_STANDARD_ERRORS = 2
_LEAST_ERROR = 0.004  # of Dice: seeds can agree by chance, and a rate may suit the few patients


@dataclass(frozen=True)
class Tuning:
    ladder: Ladder  # by rate
    rate: float


def doubt_at_the_winners_rate(loser: Tuning, winner: Tuning) -> float:
    """The most Dice that the loser might gain there."""
    # A ladder ends where its rates get worse, so its last rung stands for those beyond.
    nearest = min(loser.ladder, key=lambda rate: abs(math.log(rate / winner.rate)))
    return _most_gain(loser, winner, [nearest])


def doubt_at_any_rate(loser: Tuning, winner: Tuning) -> float:
    """The most Dice that the loser might gain at any rate of its ladder."""
    return _most_gain(loser, winner, loser.ladder)


def _most_gain(loser: Tuning, winner: Tuning, rates: Iterable[float]) -> float:
    error = max(math.sqrt(2 * _variance_of_a_mean(loser.ladder, winner.ladder)), _LEAST_ERROR)
    others = [mean_dice(loser.ladder[rate]) for rate in rates if rate != loser.rate]
    best = max(others, default=-math.inf) + _STANDARD_ERRORS * error
    return max(best - mean_dice(loser.ladder[loser.rate]), 0.0)


def _variance_of_a_mean(*ladders: Ladder) -> float:
    """Pooled over the rungs at which no run failed."""
    variances = []
    for runs in (runs for ladder in ladders for runs in ladder.values()):
        dice = [one for one in runs if one is not None]
        if len(dice) == len(runs) > 1:
            squares = sum((one - fmean(dice)) ** 2 for one in dice)
            variances.append(squares / (len(dice) - 1) / len(dice))
    return fmean(variances) if variances else 0.0
