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
        return _most_gain(loser, loser.ladder, allowance=0)
    # A ladder ends where its rates get worse, so its last rung stands for those beyond.
    nearest = min(loser.ladder, key=lambda rate: abs(math.log(rate / winner.rate)))
    # Three errors, because a rate that was chosen by luck was also measured too high.
    return _most_gain(loser, [nearest], allowance=3 * _error(loser, winner))


def doubt_that_qualifies(loser: Tuning, winner: Tuning) -> float:
    """The most Dice that the loser might gain at any rate of its ladder."""
    allowance = 0 if loser.is_swept else 2 * _error(loser, winner)
    return max(_most_gain(loser, loser.ladder, allowance), doubt_that_withholds(loser, winner))


def _most_gain(tuning: Tuning, rates: Iterable[float], allowance: float) -> float:
    """A rate counts at its surviving runs' mean, since a run may fail by chance."""
    means = {rate: fmean(dice or [0]) for rate, dice in _survivors(tuning).items()}
    best = max((means[rate] for rate in rates if rate != tuning.rate), default=-math.inf)
    return max(best + allowance - means[tuning.rate], 0.0)


def _error(loser: Tuning, winner: Tuning) -> float:
    """Of the difference between two of the loser's rungs, whose runs may be the noisier."""
    own, other = (
        [
            sum((one - fmean(dice)) ** 2 for one in dice) / (len(dice) - 1) / len(dice)
            for dice in _survivors(tuning).values()
            if len(dice) > 1
        ]
        for tuning in (loser, winner)
    )
    variance = max(fmean(own or [0]), fmean(own + other or [0]))
    return max(math.sqrt(2 * variance), _LEAST_ERROR)


def _survivors(tuning: Tuning) -> dict[float, list[float]]:
    return {rate: [d for d in runs if d is not None] for rate, runs in tuning.ladder.items()}
