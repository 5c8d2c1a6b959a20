"""How the variants came by their learning rates, and best against best where the rate is swept."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from segexp.reporting.scores import DICE, EXTERNAL, Scores
from segexp.specs.naming import variant_name
from segexp.statistics.contrasts import Contrast, judge_contrasts
from segexp.statistics.designs import Pairs
from segexp.statistics.doubt import Tuning, doubt_that_withholds
from segexp.statistics.estimates import ALPHA

RATE_AXES = ("optim.lr", "optim.lr_factor")

Doubt = Callable[[Tuning, Tuning], float]  # of the loser and the winner


@dataclass(frozen=True)
class Ladder:
    """The variants that differ only in their rate."""

    rates: dict[str, float]  # by variant: the value of the axis
    best: str

    @property
    def best_is_at_an_edge(self) -> bool:
        return self.rates[self.best] in (min(self.rates.values()), max(self.rates.values()))


def ladders(scores: Scores) -> dict[str, Ladder]:
    """By the name of the other choices. Empty unless the rate is crossed with another axis."""
    axis = next((name for name in scores.axes if name in RATE_AXES), None)
    if axis is None or len(scores.axes) < 2:
        return {}
    rates: dict[str, dict[str, float]] = defaultdict(dict)
    external = scores.having(EXTERNAL)
    for variant, axes in scores.variants.items():
        if variant in external:
            continue
        others = {name: value for name, value in axes.items() if name != axis}
        if not isinstance(rate := axes.get(axis), int | float):
            return {}
        rates[variant_name(others)][variant] = rate
    if all(len(ladder) == 1 for ladder in rates.values()):
        return {}
    return {name: Ladder(ladder, _best(scores, list(ladder))) for name, ladder in rates.items()}


def at_best_rates(scores: Scores, found: dict[str, Ladder]) -> Scores:
    external = {name: name for name in scores.variants if name in scores.having(EXTERNAL)}
    best = scores.renamed({ladder.best: name for name, ladder in found.items()} | external)
    variants = {
        name: {axis: value for axis, value in axes.items() if axis not in RATE_AXES}
        for name, axes in best.variants.items()
    }
    return replace(best, variants=variants)


def swept_tunings(scores: Scores, found: dict[str, Ladder]) -> dict[str, Tuning]:
    """`scores` have every rate. Each rung holds the mean of its finished runs."""
    finished = scores.run_means(DICE).where(scores.runs["status"] == "finished")
    dice = scores.over_seeds(finished)["mean"].dropna()
    return {
        name: Tuning(
            {rate: [dice.get(variant)] for variant, rate in ladder.rates.items()},
            ladder.rates[ladder.best],
            is_swept=True,
        )
        for name, ladder in found.items()
    }


def recorded_tunings(scores: Scores) -> dict[str, Tuning]:
    """By variant. Empty unless the study tuned the rates."""
    tuned = scores.study.record.tuning if scores.study.record else {}
    runs = dict(zip(scores.trained["variant"], scores.trained["run"], strict=True))
    rates = {name: tuned.get(run.summary.variant) for name, run in runs.items()}
    return {name: Tuning(one.runs, one.lr) for name, one in rates.items() if one and one.runs}


def with_doubt(
    contrast: Contrast,
    tuned: Mapping[Any, Tuning],
    pairs: Pairs,
    minus_pairs: Pairs | None = None,
    doubt: Doubt = doubt_that_withholds,
) -> Contrast:
    """For a contrast in Dice: the mean difference within `pairs`, less that in `minus_pairs`."""
    total = 0.0
    for group, sign in ((pairs, 1), (minus_pairs or [], -1)):
        for pair in group:
            winner, loser = pair if sign * contrast.estimate.difference > 0 else pair[::-1]
            if winner in tuned and loser in tuned:
                total += doubt(tuned[loser], tuned[winner]) / len(group)
    return replace(contrast, doubt=total)


def within_doubt(contrasts: Mapping[Any, Contrast]) -> pd.Series:
    """For each, whether it has a doubt that it does not clearly exceed.

    Tuning is scored in Dice, so whatever a verdict's metric, it is the gap in Dice that counts.
    """
    has_doubt = pd.Series([contrast.doubt > 0 for contrast in contrasts.values()], dtype=bool)
    return has_doubt & ~(judge_contrasts(contrasts, margin=0)["p"] < ALPHA)


def is_untuned(scores: Scores) -> bool:
    """Whether several variants are compared at rates that nothing chose for each."""
    record = scores.study.record
    is_tuned = bool(record and record.tuning) or bool(set(RATE_AXES) & set(scores.study.axes))
    return not is_tuned and scores.trained["variant"].nunique() > 1


def tuning_command(scores: Scores) -> str:
    """The study's commands with `tune=lr`, one a line. Empty if there is nothing to tune."""
    record = scores.study.record
    commands = map(shlex.split, record.commands if record and is_untuned(scores) else [])
    untuned = ([word for word in words if not word.startswith("tune=")] for words in commands)
    return "\n".join(dict.fromkeys(shlex.join([*words, "tune=lr"]) for words in untuned))


def _best(scores: Scores, variants: list[str]) -> str:
    """By Dice on the folds that all with runs have reached, as folds differ in difficulty."""
    runs = scores.runs.assign(dice=scores.run_means(DICE))
    dice = runs[runs["variant"].isin(variants)].groupby(["variant", "fold"])["dice"].mean()
    means = dice.unstack("fold").dropna(axis=1).mean(axis=1).dropna()
    return variants[0] if means.empty else str(means.idxmax())
