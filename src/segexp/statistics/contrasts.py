"""Differences between variants, from a frame of scores in which some runs may be missing."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from segexp.statistics.designs import Pairs, diagonals
from segexp.statistics.estimates import Estimate, Floats, estimate_between, stack
from segexp.statistics.judgement import NO_VERDICT, judge


@dataclass(frozen=True)
class Contrast:
    """An estimate, and what was compared. Its difference is NaN if the sides share no patient."""

    estimate: Estimate
    mean: float = np.nan
    baseline_mean: float = np.nan
    seeds: int = 0
    baseline_seeds: int = 0
    folds: int = 0
    patients: int = 0
    doubt: float = 0.0  # as much of the difference may have another cause


class ScoreArray:
    """Scores shaped (variants, seeds, columns), where a column is one patient in one fold."""

    def __init__(self, frame: pd.DataFrame) -> None:
        """`frame` has one row for each `variant`, `seed`, `fold` and `patient`, with its `value`.

        An optional column, `scored`, is false for patients in whom a run had nothing to score.
        """
        variants, names = pd.factorize(frame["variant"])
        seeds, seed_names = pd.factorize(frame["seed"])
        folds, fold_names = pd.factorize(frame["fold"], sort=True)
        patients, _ = pd.factorize(frame["patient"], sort=True)
        pairs, columns = np.unique(patients * len(fold_names) + folds, return_inverse=True)
        self._patients, self._folds = np.divmod(pairs, max(len(fold_names), 1))

        values = np.full((len(names), len(seed_names), len(pairs)), np.nan)
        values[variants, seeds, columns] = frame["value"].to_numpy(float)
        scored = np.zeros(values.shape, bool)
        scored[variants, seeds, columns] = frame.get("scored", True)
        self._values = dict(zip(names, values, strict=True))
        self._scored: dict[Hashable, Any] = {
            name: runs.any(axis=0) for name, runs in zip(names, scored, strict=True)
        }

    def mean(self, variant: Hashable) -> float:
        """Over patients, with seeds averaged. NaN if none of its runs had anything to score."""
        if variant not in self._values or not self._scored[variant].any():
            return np.nan
        present = ~np.isnan(self._values[variant]).all(axis=0)
        return _mean([self._values[variant][:, present]], self._patients[present])

    def contrast(
        self, plus: Sequence[Hashable], minus: Sequence[Hashable], *, lone_runs: bool = False
    ) -> Contrast:
        """The mean of `plus` minus the mean of `minus`, which are equally many.

        It uses the folds where all have two seeds. If there are none, it has no variance; but with
        `lone_runs` one seed is enough, and that side's noise between runs is left out.
        """
        names = [*plus, *minus]
        if not set(names) <= self._values.keys():
            return Contrast(Estimate.without_variance(np.nan))
        least_seeds = np.min([(~np.isnan(self._values[n])).sum(axis=0) for n in names], axis=0)
        repeated = least_seeds >= (1 if lone_runs else 2)
        columns = repeated if repeated.any() else least_seeds > 0
        if not columns.any():
            return Contrast(Estimate.without_variance(np.nan))

        _, patients = np.unique(self._patients[columns], return_inverse=True)
        scored = np.sum([self._scored[name][columns] for name in names], axis=0) > 0
        scored_patients = len(np.unique(patients[scored]))
        ours, theirs = ([self._values[name][:, columns] for name in side] for side in (plus, minus))
        mean, baseline_mean = _mean(ours, patients), _mean(theirs, patients)
        found = Estimate.without_variance(mean - baseline_mean)
        if repeated.any() and scored_patients > 1:
            found = estimate_between(ours, theirs, patients)
            found = replace(found, patient_df=np.array(scored_patients - 1.0))
        folds = len(np.unique(self._folds[columns]))
        return Contrast(
            found, mean, baseline_mean, _seeds(ours), _seeds(theirs), folds, scored_patients
        )

    def interaction(self, first: Pairs, second: Pairs) -> Contrast:
        """The mean difference within the `first` pairs of variants, minus that in the `second`."""
        halved = self.contrast(*diagonals(first, second))
        return replace(halved, estimate=halved.estimate.doubled())


def judge_contrasts(
    contrasts: Mapping[Any, Contrast],
    margin: float,
    *,
    higher_is_better: bool = True,
    tries: int = 1,
) -> pd.DataFrame:
    """A row for each contrast, whose key is in `variant`. Those with a difference are a family."""
    family = {k: one for k, one in contrasts.items() if not np.isnan(one.estimate.difference)}
    found = Estimate(*np.empty((6, 0)))
    if family:
        found = stack([one.estimate for one in family.values()])
    doubt = np.array([one.doubt for one in family.values()])
    judgement = judge(found, margin, higher_is_better=higher_is_better, tries=tries, doubt=doubt)
    tests = max(len(family), 1) * tries
    columns = {
        "difference": found.difference,
        "low": found.difference - found.half_width,
        "high": found.difference + found.half_width,
        "p": judgement.p,
        "verdict": judgement.verdict,
        "p_equivalent": judgement.p_equivalent,
        "detectable": found.detectable(tests),
        "detectable_with_twice_the_seeds": found.with_twice_the_seeds().detectable(tests),
        "more_seeds_help": found.more_seeds_help(tests),
        "standard_error": found.standard_error,
        "df": found.df,
    }
    places = [place for place, key in enumerate(contrasts) if key in family]
    frame = pd.DataFrame(columns, index=places).reindex(range(len(contrasts)))
    frame.insert(0, "variant", list(contrasts))
    frame["verdict"] = frame["verdict"].fillna(NO_VERDICT)
    for name in ("mean", "baseline_mean", "seeds", "baseline_seeds", "folds", "patients"):
        frame[name] = [getattr(one, name) for one in contrasts.values()]
    return frame


def _mean(sides: Sequence[Floats], patients: np.ndarray) -> float:
    columns = np.mean([np.nanmean(side, axis=0) for side in sides], axis=0)
    _, index, counts = np.unique(patients, return_inverse=True, return_counts=True)
    return float(np.mean(np.bincount(index, columns) / counts))


def _seeds(sides: Sequence[Floats]) -> int:
    return min(int((~np.isnan(side)).any(axis=1).sum()) for side in sides)
