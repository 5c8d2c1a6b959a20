"""Synthetic scores: logistic(patient + variant x patient + run + residual).

They are bounded, and skewed to the left like Dice.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

MARGIN = 0.01
CENTRE = 2.1  # a mean Dice of about 0.87
DIFFICULTY = 0.5
EFFECTS = (0.01, 0.02, 0.05)


@dataclass(frozen=True)
class Noise:
    """Standard deviations of the logit; 0.1 is about 0.01 Dice."""

    run: float
    residual: float
    interaction: float  # variants differ by patient, and only on average are alike
    across_variants: float = 0  # the share of run variance that a seed has in common over these
    across_folds: float = 0
    collapse_rate: float = 0
    baseline_run_scale: float = 1


NOISES = {
    "typical": Noise(0.05, 0.15, 0.05),
    "run noise dominates": Noise(0.2, 0.1, 0),
    "patients dominate": Noise(0.02, 0.05, 0.15),
    "residual only": Noise(0, 0.2, 0),
    "unequal run noise": Noise(0.15, 0.1, 0.05, baseline_run_scale=0.3),
    "seed shared by variants": Noise(0.1, 0.15, 0.05, across_variants=0.5),
    "seed shared by folds": Noise(0.1, 0.15, 0.05, across_folds=0.5),
    "one run in five collapses": Noise(0.05, 0.15, 0.05, collapse_rate=0.2),
}
SEEDS = (3, 5, 10)
PATIENTS_AND_FOLDS = ((4, 1), (10, 1), (20, 1), (100, 1), (20, 5), (100, 5))


def hard_tail(rng, shape):
    """Mean 0, variance 1 and skewness -1.4: a few patients are much harder than the rest."""
    return ((2 - rng.standard_gamma(2, shape)) / np.sqrt(2)).astype(np.float32)


def draw_logits(rng, noise, studies, variants, seeds, patients, folds):
    """Shaped (variants, studies, seeds, patients); each patient is validated in one fold."""
    own = 1 - noise.across_variants - noise.across_folds
    run = noise.run * (
        np.sqrt(own) * rng.standard_normal((variants, studies, seeds, folds))
        + np.sqrt(noise.across_variants) * rng.standard_normal((1, studies, seeds, folds))
        + np.sqrt(noise.across_folds) * rng.standard_normal((variants, studies, seeds, 1))
    )
    run[0] *= noise.baseline_run_scale
    run[rng.random(run.shape) < noise.collapse_rate] = -20
    logits = noise.residual * rng.standard_normal((variants, studies, seeds, patients), np.float32)
    logits += run.astype(np.float32)[..., np.arange(patients) % folds]
    logits += CENTRE + DIFFICULTY * hard_tail(rng, (1, studies, 1, patients))
    logits += noise.interaction * hard_tail(rng, (variants, studies, 1, patients))
    return logits


def shifts_for(noise, differences):
    """The logit shifts that put a variant's true mean so far below the baseline's."""
    rng = np.random.default_rng(0)
    common = CENTRE + DIFFICULTY * hard_tail(rng, 100_000)
    common += noise.interaction * hard_tail(rng, common.shape)
    normal = rng.standard_normal(common.shape)
    normal = np.stack([normal, -normal])

    def true_mean(shift, run):
        spread = np.hypot(run, noise.residual)
        return (1 - noise.collapse_rate) * special.expit(common + shift + spread * normal).mean()

    grid = np.linspace(-0.8, 0.1, 37)
    baseline = true_mean(0, noise.run * noise.baseline_run_scale)
    gaps = [true_mean(shift, noise.run) - baseline for shift in grid]
    return {gap: float(np.interp(-gap, gaps, grid)) for gap in differences}
