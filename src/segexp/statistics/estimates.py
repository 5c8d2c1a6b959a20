"""A difference, with an interval that covers both the choice of patients and the runs' noise.

Seeds and patients are crossed random effects. docs/statistics.md gives the method. Leading axes
are free, so that thousands of simulated studies are one call.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]

ALPHA = 0.05
POWER = 0.8

_WORTHWHILE_GAIN = 0.8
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

    def more_seeds_help(self, comparisons: int) -> NDArray[np.bool_]:
        """Whether twice as many would shrink the detectable difference by a fifth."""
        projected = self.with_twice_the_seeds().detectable(comparisons)
        return ~(projected > _WORTHWHILE_GAIN * self.detectable(comparisons))

    def for_far_tails(self) -> Self:
        """With one degree of freedom less for the seeds, though not fewer than two.

        Welch's rule is bold at the small p-values that a family of many classes asks for.
        """
        return replace(self, seed_df=np.maximum(self.seed_df - 1, np.minimum(self.seed_df, 2)))

    def doubled(self) -> Self:
        """The estimate of twice this difference."""
        return replace(
            self,
            difference=2 * self.difference,
            seed_variance=4 * self.seed_variance,
            patient_variance=4 * self.patient_variance,
            residual_variance=4 * self.residual_variance,
        )

    def with_twice_the_seeds(self) -> Self:
        residual = np.minimum(self.residual_variance, self.patient_variance)
        return replace(
            self,
            seed_variance=self.seed_variance / 2,
            seed_df=2 * self.seed_df + 1,
            patient_variance=self.patient_variance - residual / 2,
            residual_variance=residual / 2,
        )


def estimate(variant: Floats, baseline: Floats, patients: NDArray[np.intp]) -> Estimate:
    """Estimate variant minus baseline from scores shaped (..., seeds, columns).

    A column is one patient in one fold, and `patients` numbers its patient from zero, in ascending
    order. NaN marks a run that does not exist. A side with one seed adds no noise between runs.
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
        scale = np.sqrt(seeds * np.maximum(seeds - 1, 1))
        deviations = by_patient(np.where(present, scores - mean, 0) / scale)
        means.append(by_patient(mean[..., 0, :]))
        # A seed's folds start from the same weights, so together they are one replicate.
        seed_parts.append(np.square(deviations.mean(axis=-1)).sum(axis=-1) + _TINY)
        seed_dfs.append(np.maximum(seeds.min(axis=(-2, -1)) - 1, 1))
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


def stack(estimates: Sequence[Estimate]) -> Estimate:
    """Join a study's estimates along a new last axis."""
    fields = zip(*(vars(one).values() for one in estimates), strict=True)
    return Estimate(*(np.stack(field, axis=-1) for field in fields))


def estimate_between(
    plus: Sequence[Floats], minus: Sequence[Floats], patients: NDArray[np.intp]
) -> Estimate:
    """The mean of some variants minus the mean of as many others.

    Variants that share a seed may share its luck, so a side's are one replicate, as folds are. But
    a few failed runs can even out over seeds, so the seed part is at least that of runs apart.
    """
    sides = [np.stack(side, axis=-1).reshape(*side[0].shape[:-1], -1) for side in (plus, minus)]
    found = estimate(sides[0], sides[1], np.repeat(patients, len(plus)))
    if len(plus) == 1:
        return found
    apart = [estimate(a, b, patients).seed_variance for a, b in zip(plus, minus, strict=True)]
    least = np.mean(apart, axis=0) / len(plus)
    return replace(found, seed_variance=np.maximum(found.seed_variance, least))
