"""Variants that are equally good at their best learning rates, which the study has to find."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from segexp.statistics.doubt import Tuning, doubt_that_qualifies, doubt_that_withholds
from segexp.statistics.estimates import ALPHA, estimate, stack
from segexp.statistics.judgement import judge
from segexp.statistics.tuning import RUNG, TUNING_SEEDS, best_factor, factors_to_try
from simulation.scores import draw_logits

RUNGS = np.arange(-3, 4)  # the rate is the shared one times RUNG to this power
TUNING_NOISE = 1.5  # short runs vary more
RATE_BY_PATIENT = 0.05  # of the logit: a rate suits some patients, in tuning and afterwards

_COLLAPSED = 0.01


@dataclass(frozen=True)
class Curve:
    fall: float  # of the logit, one rung from the best; 0.1 is about 0.01 Dice
    best: tuple[float, float]  # in rungs, for the baseline and for the variant

    def penalty(self, side):
        return self.fall * (RUNGS - self.best[side]) ** 2

    def diverges(self, side):
        return RUNGS - self.best[side] >= 2


ALIKE = {
    "shared rate right": Curve(0.1, (0, 0)),
    "flat": Curve(0.02, (0, 0)),
    "a rung off": Curve(0.1, (1, 1)),
    "between rungs": Curve(0.2, (0.7, 0.7)),
}
APART = {
    "a rung apart": Curve(0.1, (0, 1)),
    "a rung apart, sharp": Curve(0.4, (0, 1)),
    "one diverges at the shared rate": Curve(0.2, (0, -2)),
}


def tuning(noise, shifts, curve, patients, folds, studies, seed=0):
    """Tuning takes a fifth of one fold's training patients; with five folds they validate too."""
    rng, seeds = np.random.default_rng(seed), 10
    everyone = patients if folds > 1 else 5 * patients
    logits = draw_logits(rng, noise, studies, 2, seeds + len(RUNGS) * 2, everyone, folds)
    logits[1] += shifts[0]
    suits = RATE_BY_PATIENT * rng.standard_normal((2, studies, len(RUNGS), everyone))
    scored = np.arange(everyone)[:: everyone // patients]
    tuned_on = np.flatnonzero(np.arange(everyone) % 5)[::5]

    chosen, tunings = np.zeros((2, studies), int), [[], []]
    for side in (0, 1):
        short = logits[side, :, seeds:][..., tuned_on].reshape(studies, len(RUNGS), 2, -1)
        extra = noise.run * np.sqrt(TUNING_NOISE**2 - 1) * rng.standard_normal(short.shape[:3])
        short = short + extra[..., None] + suits[side][:, :, None, tuned_on]
        dice = special.expit(short - curve.penalty(side)[:, None, None]).mean(axis=-1)
        for study in range(studies):
            ladder = _climb(dice[study], curve.diverges(side))
            tunings[side].append(Tuning(ladder, best_factor(ladder)))
            chosen[side, study] = _rung(tunings[side][-1].rate)

    def compared(rungs, count, gap=0.0):
        sides = []
        for side in (1, 0):
            at_rate = suits[side, np.arange(studies), rungs[side]][:, None, scored]
            at_rate = at_rate - curve.penalty(side)[rungs[side], None, None]
            dice = special.expit(logits[side, :, :count][..., scored] + at_rate) - gap * side
            sides.append(dice * ~curve.diverges(side)[rungs[side], None, None])
        return stack([estimate(*sides, np.arange(patients))])

    def winners(found, doubt=lambda loser, winner: 0):
        return np.mean(judge(found, 0, doubt=_doubts(doubt, tunings, found)).p < ALPHA)

    few, many = compared(chosen, 3), compared(chosen, 10)
    return {
        "winner, 3 seeds": winners(few, doubt_that_withholds),
        "winner, 10 seeds": winners(many, doubt_that_withholds),
        "unqualified winner": max(winners(one, doubt_that_qualifies) for one in (few, many)),
        "naive, trusting the tuning": winners(many),
        "naive, at the shared rate": winners(compared(np.full_like(chosen, _rung(1)), 10)),
        "power at 0.02": winners(compared(chosen, 10, 0.02), doubt_that_withholds),
    }


def best_against_best(noise, shifts, curve, patients, folds, studies, seed=0):
    """Five rates a factor of two apart, with three seeds each. The best is chosen afterwards."""
    rng, rungs = np.random.default_rng(seed), np.arange(-2, 3) / 2
    logits = draw_logits(rng, noise, studies, 2, 3 * len(rungs), patients, folds)
    logits[1] += shifts[0]
    best, tunings = [], []
    for side in (0, 1):
        penalty = curve.fall * (rungs - curve.best[side]) ** 2
        by_rate = logits[side].reshape(studies, len(rungs), 3, patients)
        dice = special.expit(by_rate - penalty[:, None, None])
        chosen = dice.mean(axis=(2, 3)).argmax(axis=1)
        best.append(dice[np.arange(studies), chosen])
        finished = np.ma.masked_less(dice, _COLLAPSED).mean(axis=(2, 3))[..., None].tolist()
        ladders = (dict(enumerate(means)) for means in finished)
        tunings.append(list(map(Tuning, ladders, chosen, [True] * studies, strict=True)))
    found = stack([estimate(best[1], best[0], np.arange(patients))])
    doubts = _doubts(doubt_that_withholds, tunings, found)
    return {
        "false winner": np.mean(judge(found, 0, tries=len(rungs), doubt=doubts).p < ALPHA),
        "naive": np.mean(judge(found, 0).p < ALPHA),
    }


def _doubts(doubt, tunings, found):
    pairs = zip(*tunings, found.difference[:, 0] > 0, strict=True)
    return np.array([[doubt(a, b) if b_wins else doubt(b, a)] for a, b, b_wins in pairs])


def _rung(factor):
    return round(math.log(factor, RUNG)) - RUNGS[0]


def _climb(dice, diverges):
    """`dice` is (rungs, tuning seeds)."""
    ladder = {}
    while factors := factors_to_try(ladder):
        for factor in factors:
            rung = _rung(factor)
            runs = dice[rung, : len(TUNING_SEEDS)].tolist()
            ladder[factor] = [None if diverges[rung] or one < _COLLAPSED else one for one in runs]
    return ladder
