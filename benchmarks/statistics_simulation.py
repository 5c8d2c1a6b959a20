"""Error rates, coverage and power of the shipped statistics, on simulated studies.

    python benchmarks/statistics_simulation.py [--studies 2000] [--csv settings.csv]

A study's scores are logistic(patient + variant x patient + run + residual): bounded, and skewed to
the left like Dice. All scores are synthetic.
"""

import argparse
import itertools
import time
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

from segexp.statistics.estimates import ALPHA, estimate, stack
from segexp.statistics.judgement import holm, judge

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


def simulate(noise, shifts, seeds, patients, folds, studies, seed=0):
    """Shares of studies, for one setting. The true differences are the keys of `shifts`."""
    logits = draw_logits(np.random.default_rng(seed), noise, studies, 5, seeds, patients, folds)
    baseline = special.expit(logits[0]).astype(float)

    def variant(index, gap):
        return special.expit(logits[index] + shifts[gap]).astype(float)

    def estimates(*scores):
        return stack(tuple(estimate(one, baseline, np.arange(patients)) for one in scores))

    alike = [variant(index, 0) for index in range(1, 5)]
    four, one = estimates(*alike), estimates(alike[0])
    naive = np.stack(
        [stats.ttest_rel(v.mean(axis=1), baseline.mean(axis=1), axis=1).pvalue for v in alike], -1
    )
    result = {
        # With no margin, `equivalent` cannot hide a false winner.
        "false winner, 2 variants": np.mean(judge(one, 0).p < ALPHA),
        "false winner, 5 variants": np.mean((judge(four, 0).p < ALPHA).any(axis=-1)),
        "naive, 2 variants": np.mean(naive[:, 0] < ALPHA),
        "naive, 5 variants": np.mean((holm(naive) < ALPHA).any(axis=-1)),
        "equivalent if alike": np.mean(judge(one, MARGIN).verdict == "equivalent"),
    }
    covered = [np.mean(np.abs(four.difference) <= four.half_width)]
    for index, gap in enumerate(EFFECTS, start=2):
        found = estimates(variant(index, gap))
        verdict = judge(found, MARGIN).verdict
        covered.append(np.mean(np.abs(found.difference + gap) <= found.half_width))
        result[f"power at {gap}"] = np.mean(verdict == "worse")
        if gap == MARGIN:
            result["false equivalent"] = np.mean(verdict == "equivalent")
    # An oracle that knew the true standard error would have this half-width.
    ideal = stats.norm.isf(ALPHA / 2) * four.difference.std()
    return result | {
        "coverage": np.mean(covered),
        "coverage, worst effect": min(covered),
        "half-width": np.median(four.half_width),
        "width over oracle": np.median(four.half_width) / ideal,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    parser.add_argument("--csv", help="also write every setting's figures here")
    arguments = parser.parse_args()

    rows = []
    for name, noise in NOISES.items():
        shifts = shifts_for(noise, (0, *EFFECTS))
        for seeds, (patients, folds) in itertools.product(SEEDS, PATIENTS_AND_FOLDS):
            setting = {"noise": name, "seeds": seeds, "patients": patients, "folds": folds}
            shares = simulate(noise, shifts, seeds, patients, folds, arguments.studies, len(rows))
            rows.append(setting | shares)
    results = pd.DataFrame(rows)
    if arguments.csv:
        results.to_csv(arguments.csv, index=False)

    errors = [column for column in results if column.startswith(("false", "naive"))]
    worst = dict.fromkeys(errors, "max") | {"coverage": "min", "coverage, worst effect": "min"}
    print(f"The worst of each noise's settings, with {arguments.studies} studies a setting")
    print(results.groupby("noise", sort=False).agg(worst).round(3).to_string())
    print("\nMeans over all settings")
    print(results[list(worst)].mean().round(3).to_string())
    print("\nPower under typical noise, with two variants")
    power = [column for column in results if column.startswith(("power", "equivalent"))]
    columns = ["seeds", "patients", "folds", "half-width", "width over oracle", *power]
    print(results[results["noise"] == "typical"][columns].round(3).to_string(index=False))
    print(f"\n{len(results)} settings in {time.process_time():.0f} s of CPU")


if __name__ == "__main__":
    main()
