"""Verdicts whose intervals cover both the choice of patients and the noise between runs.

Seeds and patients are crossed random effects. docs/statistics.md gives the method, and
benchmarks/statistics_simulation.py measures its error rates through `estimate` and `judge`.
Their leading axes are free, so that thousands of studies are one call.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from segexp.errors import UserError, unknown_name

Floats = NDArray[np.float64]

ALPHA = 0.05
POWER = 0.8
NO_VERDICT = "no verdict"

_WORTHWHILE_GAIN = 0.8  # more seeds help if twice as many shrink the detectable difference to this
_TINY = 1e-20  # the least variance, so that rounding errors never count as differences


@dataclass(frozen=True)
class Estimate:
    """A mean difference, with its variance over seeds and over patients.

    Both variances hold the seed-by-patient residual. Subtracting it once would be unbiased, but
    skewed scores then bring coverage below 90% with few patients, so it counts twice.
    """

    difference: Floats
    seed_variance: Floats
    seed_df: Floats
    patient_variance: Floats
    patient_df: Floats
    residual_variance: Floats

    @classmethod
    def without_variance(cls, difference: float) -> Self:
        return cls(np.array(difference), *np.full((5,), np.nan))

    @property
    def standard_error(self) -> Floats:
        return np.sqrt(self.seed_variance + self.patient_variance)

    @property
    def df(self) -> Floats:
        """The harmonic mean weighted by variance, which acts as Cochran's weighted critical value.

        Satterthwaite's rule squares the weights, and is too bold with few patients and seeds.
        """
        share = self.seed_variance / (self.seed_variance + self.patient_variance)
        return 1 / (share / self.seed_df + (1 - share) / self.patient_df)

    @property
    def half_width(self) -> Floats:
        return special.stdtrit(self.df, 1 - ALPHA / 2) * self.standard_error

    def p_beyond(self, distance: Floats) -> Floats:
        """Twice the chance that the estimate lands at least `distance` above its true value."""
        return np.minimum(2 * special.stdtr(self.df, -distance / self.standard_error), 1)

    def detectable(self, comparisons: int) -> Floats:
        """The true difference that would be found four times in five, at Holm's strictest step."""
        critical = special.stdtrit(self.df, 1 - ALPHA / 2 / comparisons)
        return (critical + special.stdtrit(self.df, POWER)) * self.standard_error

    def with_twice_the_seeds(self) -> Self:
        residual = np.minimum(self.residual_variance, self.patient_variance)
        return replace(
            self,
            seed_variance=self.seed_variance / 2,
            seed_df=2 * self.seed_df + 1,
            patient_variance=self.patient_variance - residual / 2,
            residual_variance=residual / 2,
        )


@dataclass(frozen=True)
class Judgement:
    """Each array has a last axis of comparisons. The p-values are corrected by Holm's method."""

    p: Floats
    p_equivalent: Floats
    verdict: NDArray[np.str_]


def compare(
    frame: pd.DataFrame,
    baseline: Hashable,
    *,
    higher_is_better: bool = True,
    margin: float = 0.01,
) -> pd.DataFrame:
    """Compare each variant with the baseline, and return a row for each.

    `frame` has the columns `variant`, `seed`, `patient`, `value` and optionally `fold`. Several
    rows for one patient in one run, such as two scans, are averaged. Differences are the variant's
    value minus the baseline's, and those within `margin` count as equivalent.
    """
    if not 0 <= margin < np.inf:
        raise UserError(f"margin={margin} must be zero or more, in the units of the values.")
    scores = _scores_by_variant(frame)
    if baseline not in scores:
        raise unknown_name("baseline", str(baseline), map(str, scores))
    reference = scores.pop(baseline)
    if not scores:
        raise UserError(f"There is no variant to compare with '{baseline}'.")

    rows, estimates = zip(*(_pair(name, scores[name], reference) for name in scores), strict=True)
    found = stack(estimates)
    judgement = judge(found, margin, higher_is_better=higher_is_better)
    detectable = found.detectable(len(scores))
    with_more_seeds = found.with_twice_the_seeds().detectable(len(scores))
    verdicts = {
        "variant": list(scores),
        "difference": found.difference,
        "low": found.difference - found.half_width,
        "high": found.difference + found.half_width,
        "p": judgement.p,
        "verdict": judgement.verdict,
        "p_equivalent": judgement.p_equivalent,
        "detectable": detectable,
        "detectable_with_twice_the_seeds": with_more_seeds,
        "more_seeds_help": ~(with_more_seeds > _WORTHWHILE_GAIN * detectable),
        "standard_error": found.standard_error,
        "df": found.df,
    }
    return pd.DataFrame(verdicts).join(pd.DataFrame(rows))


def estimate(variant: Floats, baseline: Floats, patients: NDArray[np.intp]) -> Estimate:
    """Estimate variant minus baseline from scores shaped (..., seeds, columns).

    A column is one patient in one fold, and `patients` numbers its patient from zero, in ascending
    order. NaN marks a run that does not exist; each column needs two seeds on each side.
    """
    _, starts, folds = np.unique(patients, return_index=True, return_counts=True)
    count = len(starts)

    def by_patient(columns: Floats) -> Floats:
        return np.add.reduceat(columns, starts, axis=-1) / folds

    means, seed_parts, seed_dfs, residuals = [], [], [], []
    for scores in (variant, baseline):
        present = ~np.isnan(scores)
        seeds = present.sum(axis=-2, keepdims=True)
        mean = np.where(present, scores, 0).sum(axis=-2, keepdims=True) / seeds
        # Scaled so that squares summed over seeds estimate the variance of a mean over seeds.
        deviations = by_patient(np.where(present, scores - mean, 0) / np.sqrt(seeds * (seeds - 1)))
        means.append(by_patient(mean[..., 0, :]))
        # A seed's folds start from the same weights, so together they are one replicate.
        seed_parts.append(np.square(deviations.mean(axis=-1)).sum(axis=-1) + _TINY)
        seed_dfs.append(seeds.min(axis=(-2, -1)) - 1)
        residuals.append(deviations.var(axis=-1, ddof=1).sum(axis=-1) / count)

    differences = means[0] - means[1]
    seed_variance = seed_parts[0] + seed_parts[1]
    welch = seed_parts[0] ** 2 / seed_dfs[0] + seed_parts[1] ** 2 / seed_dfs[1]
    return Estimate(
        difference=differences.mean(axis=-1),
        seed_variance=seed_variance,
        seed_df=seed_variance**2 / welch,
        patient_variance=differences.var(axis=-1, ddof=1) / count,
        patient_df=np.full_like(seed_variance, count - 1),
        residual_variance=residuals[0] + residuals[1],
    )


def stack(estimates: tuple[Estimate, ...]) -> Estimate:
    """Join a study's estimates along a new last axis."""
    fields = zip(*(vars(one).values() for one in estimates), strict=True)
    return Estimate(*(np.stack(field, axis=-1) for field in fields))


def judge(found: Estimate, margin: float, *, higher_is_better: bool = True) -> Judgement:
    """Give verdicts on a family of comparisons, which lie along the last axis."""
    size = np.abs(found.difference)
    p = holm(found.p_beyond(size))
    # Two one-sided tests at ALPHA / 2, so that `equivalent` puts the interval inside the margin.
    p_equivalent = holm(found.p_beyond(margin - size))
    improves = (found.difference > 0) == higher_is_better
    verdict = np.select(
        [np.isnan(p), p_equivalent < ALPHA, (p < ALPHA) & improves, p < ALPHA],
        [NO_VERDICT, "equivalent", "better", "worse"],
        "inconclusive",
    )
    return Judgement(p, p_equivalent, verdict)


def holm(p: Floats) -> Floats:
    """Holm's adjusted p-values along the last axis. NaN stays NaN, and counts as a comparison."""
    order = np.argsort(p, axis=-1)
    steps = np.take_along_axis(p, order, axis=-1) * np.arange(p.shape[-1], 0, -1)
    adjusted = np.minimum(np.maximum.accumulate(steps, axis=-1), 1)
    return np.take_along_axis(adjusted, np.argsort(order, axis=-1), axis=-1)


def _pair(
    name: Hashable, variant: pd.DataFrame, baseline: pd.DataFrame
) -> tuple[dict[str, Any], Estimate]:
    """Compare on the folds where both sides have two seeds, or failing that where both have one."""
    shared = variant.columns.intersection(baseline.columns).sort_values()
    if shared.empty:
        raise UserError(
            f"'{name}' and the baseline have no fold in common, so they were scored on different "
            "patients. Run both on the same folds."
        )
    repeated = shared[(variant[shared].count() > 1) & (baseline[shared].count() > 1)]
    columns = shared if repeated.empty else repeated
    sides = [side[columns].dropna(how="all") for side in (variant, baseline)]
    mean, baseline_mean = (side.mean().groupby(level="patient").mean().mean() for side in sides)
    patients, names = pd.factorize(columns.get_level_values("patient"))
    row = {
        "mean": mean,
        "baseline_mean": baseline_mean,
        "seeds": len(sides[0]),
        "baseline_seeds": len(sides[1]),
        "folds": columns.get_level_values("fold").nunique(),
        "patients": len(names),
    }
    if repeated.empty or len(names) < 2:
        return row, Estimate.without_variance(mean - baseline_mean)
    return row, estimate(sides[0].to_numpy(), sides[1].to_numpy(), patients)


def _scores_by_variant(frame: pd.DataFrame) -> dict[Any, pd.DataFrame]:
    """Each variant's scores, with a row per seed and a column per patient and fold."""
    needed = ["variant", "seed", "patient", "value"]
    if missing := [column for column in needed if column not in frame]:
        raise UserError(f"The frame has no '{missing[0]}' column. It needs {', '.join(needed)}.")
    frame = frame.assign(fold=frame.get("fold", 0))[[*needed, "fold"]].reset_index(drop=True)
    frame["value"] = pd.to_numeric(frame["value"], errors="coerce").astype(float)
    unusable = frame.isna().any(axis=1) | np.isinf(frame["value"])
    if unusable.any():
        raise UserError(
            f"A row is blank or not a finite number: {frame[unusable].iloc[0].to_dict()}. Dropping "
            "it could hide a failure, so give it a score, or drop that patient from every run."
        )
    frame = frame.astype({"seed": str, "patient": str, "fold": str})
    _require_same_patients(frame)
    return {
        name: rows.pivot_table("value", "seed", ["patient", "fold"], aggfunc="mean")
        for name, rows in frame.groupby("variant", sort=False, observed=True)
    }


def _require_same_patients(frame: pd.DataFrame) -> None:
    for _, fold in frame.groupby("fold"):
        everyone = set(fold["patient"])
        counts = fold.groupby(["variant", "seed"], observed=True)["patient"].nunique()
        if counts.min() < len(everyone):
            variant, seed = counts.idxmin()
            scored = fold["patient"][(fold["variant"] == variant) & (fold["seed"] == seed)]
            raise UserError(
                f"Runs were scored on different patients: '{variant}' with seed {seed} lacks "
                f"{min(everyone - set(scored))}. Score all runs of a fold on the same patients."
            )
