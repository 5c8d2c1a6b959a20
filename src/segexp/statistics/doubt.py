"""How much of a gap between two variants the luck in choosing their rates could explain.

Tuning is short and noisy, so it often gives two equally good variants different rates, or leaves
one beside its best. The gap that follows survives any number of seeds, and is about the rates.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from segexp.statistics.tuning import Ladder

_LEAST_ERROR = 0.004  # of Dice: seeds can agree by chance, and a rate may suit the few patients


@dataclass(frozen=True)
class Tuning:
    ladder: Ladder  # by rate
    rate: float
    is_swept: bool = False  # the ladder is of the study's own runs, whose noise p allows for


def doubt_that_withholds(loser: Tuning, winner: Tuning) -> float:
    """The most Dice that the loser might gain at the winner's rate, or if swept at any."""
    if loser.is_swept:
        return _most_gain(loser, winner, loser.ladder, errors=0)
    # A ladder ends where its rates get worse, so its last rung stands for those beyond.
    nearest = min(loser.ladder, key=lambda rate: abs(math.log(rate / winner.rate)))
    # Three errors, because a rate that was chosen by luck was also measured too high.
    return _most_gain(loser, winner, [nearest], errors=3)


def doubt_that_qualifies(loser: Tuning, winner: Tuning) -> float:
    """The most Dice that the loser might gain at any rate of its ladder."""
    anywhere = _most_gain(loser, winner, loser.ladder, errors=0 if loser.is_swept else 2)
    return max(anywhere, doubt_that_withholds(loser, winner))


def _most_gain(loser: Tuning, winner: Tuning, rates: Iterable[float], errors: float) -> float:
    """A rate counts at its surviving runs' mean, since a run may fail by chance."""
    dice = _survivors(loser)
    pooled = _variance([*dice.values(), *_survivors(winner).values()])
    own, gains = dice[loser.rate], [0.0]
    for other in (dice[rate] for rate in rates if rate != loser.rate):
        # Two rungs are too few to trust, unless they are noisier than the rest.
        error = max(math.sqrt(2 * max(_variance([own, other]), pooled)), _LEAST_ERROR)
        gains.append(fmean(other or [0]) - fmean(own or [0]) + errors * error)
    return max(gains)


def _variance(rungs: Iterable[list[float]]) -> float:
    """Of a rung's mean, averaged over those with several runs."""
    variances = [
        sum((one - fmean(dice)) ** 2 for one in dice) / (len(dice) - 1) / len(dice)
        for dice in rungs
        if len(dice) > 1
    ]
    return fmean(variances or [0])


def _survivors(tuning: Tuning) -> dict[float, list[float]]:
    return {rate: [d for d in runs if d is not None] for rate, runs in tuning.ladder.items()}
