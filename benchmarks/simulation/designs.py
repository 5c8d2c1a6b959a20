"""One setting of each design, through the shipped statistics. Each gives shares of studies.

A false winner is a significant difference that is not there. It is counted with no margin, so that
`equivalent` cannot hide one.
"""

from dataclasses import replace

import numpy as np
from scipy import special, stats

from segexp.statistics.designs import Factorial, diagonals
from segexp.statistics.estimates import ALPHA, estimate, estimate_between, stack
from segexp.statistics.judgement import holm, judge
from segexp.statistics.stopping import FIRST_SEEDS, MAX_SEEDS, needs_more_seeds, next_count
from simulation.scores import EFFECTS, MARGIN, draw_logits


def fixed_seeds(noise, shifts, seeds, patients, folds, studies, seed=0):
    """The true differences are the keys of `shifts`."""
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


def automatic_seeds(noise, shifts, patients, folds, studies, seed=0):
    logits = draw_logits(np.random.default_rng(seed), noise, studies, 5, MAX_SEEDS, patients, folds)

    def scores(gap, variants):
        shift = np.array([0, *[shifts[gap]] * (variants - 1)])[:, None, None, None]
        return special.expit(logits[:variants] + shift).astype(float)

    def by_the_rule(found):
        return needs_more_seeds(found, MARGIN, found.difference.shape[-1])

    def until_a_verdict(found):
        return judge(found, MARGIN).verdict == "inconclusive"

    two, seeds = _add_seeds(scores(0, 2), by_the_rule)
    five, _ = _add_seeds(scores(0, 5), by_the_rule)
    naive, _ = _add_seeds(scores(0, 2), until_a_verdict, first=2, step=lambda n: n + 1)
    at_margin, _ = _add_seeds(scores(MARGIN, 2), by_the_rule)
    far, far_seeds = _add_seeds(scores(0.05, 2), by_the_rule)
    return {
        "false winner, 2 variants": _any_winner(two),
        "false winner, 5 variants": _any_winner(five),
        "naive, 2 variants": _any_winner(naive),
        "false equivalent": np.mean(judge(at_margin, MARGIN).verdict == "equivalent"),
        "coverage": np.mean(np.abs(at_margin.difference + MARGIN) <= at_margin.half_width),
        "equivalent if alike": np.mean(judge(two, MARGIN).verdict == "equivalent"),
        "seeds if alike": seeds[1].mean(),
        "power at 0.01": np.mean(judge(at_margin, MARGIN).verdict == "worse"),
        "power at 0.05": np.mean(judge(far, MARGIN).verdict == "worse"),
        "seeds at 0.05": far_seeds[1].mean(),
    }


def main_effects(noise, shifts, seeds, patients, folds, studies, seed=0):
    """Two axes, of three and two levels. Variants with the same first level share their weights."""
    rng = np.random.default_rng(seed)
    logits = draw_logits(rng, noise, studies, 6, seeds, patients, folds)
    logits[1:] += shifts[0]
    cells = {index: {"a": index // 2, "b": index % 2} for index in range(6)}
    design, everyone = Factorial(cells, 0), np.arange(patients)

    def family(scores):
        def between(plus, minus):
            return estimate_between(scores[list(plus)], scores[list(minus)], everyone)

        found = [between(*zip(*pairs, strict=True)) for _, pairs in design.main_effects()]
        found += [between(*diagonals(*pairs)).doubled() for _, _, *pairs in design.interactions()]
        return stack(found)

    luck = noise.run * rng.standard_normal((3, studies, seeds, 1)).repeat(2, axis=0)
    scores = special.expit(logits).astype(float)
    worse_b = scores - 0.02 * (np.arange(6) % 2)[:, None, None, None]
    return {
        "false winner": _any_winner(family(scores)),
        "false winner, shared weights": _any_winner(family(special.expit(logits + luck))),
        "power at 0.02": np.mean(judge(family(worse_b), MARGIN).verdict[:, 2] == "worse"),
    }


def classes(noise, shifts, seeds, patients, folds, studies, seed=0, count=8):
    """Two variants. Classes vary independently, the hardest case, but a run collapses in all."""
    rng, found = np.random.default_rng(seed), []
    sound = replace(noise, collapse_rate=0)
    failures = rng.random((2, studies, seeds, folds)) < noise.collapse_rate
    for _ in range(count):
        logits = draw_logits(rng, sound, studies, 2, seeds, patients, folds)
        baseline, variant = logits - 20 * failures[..., np.arange(patients) % folds]
        scores = (special.expit(one).astype(float) for one in (variant + shifts[0], baseline))
        found.append(estimate(*scores, np.arange(patients)).for_far_tails())
    uncorrected = np.any([judge(stack([one]), 0).p < ALPHA for one in found], axis=0)
    return {"false winner": _any_winner(stack(found)), "naive": uncorrected.mean()}


def _any_winner(found, **options):
    return np.mean((judge(found, 0, **options).p < ALPHA).any(axis=-1))


def _add_seeds(scores, goes_on, first=FIRST_SEEDS, step=next_count):
    """As `seeds_wanted` does. `scores` are (variants, studies, seeds, patients), baseline first."""
    steps = np.array([min(step(count), MAX_SEEDS) for count in range(MAX_SEEDS + 1)])
    seeds, patients = np.full(scores.shape[:2], first), np.arange(scores.shape[-1])

    def estimates(studies):
        exists = np.arange(MAX_SEEDS)[:, None] < seeds[:, studies, None, None]
        baseline, *others = np.where(exists, scores[:, studies], np.nan)
        return stack([estimate(variant, baseline, patients) for variant in others])

    running = np.arange(scores.shape[1])
    while len(running):
        before = seeds[:, running]
        wanted = np.where(goes_on(estimates(running)).T, steps[before[1:]], before[1:])
        seeds[:, running] = np.vstack([wanted.max(axis=0), wanted])
        running = running[(seeds[:, running] > before).any(axis=0)]
    return estimates(np.arange(scores.shape[1])), seeds
