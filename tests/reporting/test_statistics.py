import importlib
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.formula.api import ols
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import ttost_paired

from segexp import UserError, compare
from segexp.statistics.contrasts import ScoreArray
from segexp.statistics.designs import Factorial
from segexp.statistics.estimates import estimate
from segexp.statistics.judgement import holm


def frame_of(folds=1, **scores):
    """Arrays shaped (seeds, patients) as `compare` takes them."""
    return pd.DataFrame(
        {"variant": name, "seed": seed, "patient": f"p{patient}", "fold": patient % folds}
        | {"value": value}
        for name, values in scores.items()
        for (seed, patient), value in np.ndenumerate(values)
    )


def draw(seed, effect=0.0, seeds=5, patients=20, run=0.002, interaction=0.0):
    rng = np.random.default_rng(seed)
    by_patient = 0.05 * np.sin(np.arange(patients)) + rng.normal(0, interaction, patients)
    noise = rng.normal(0, run, (seeds, 1)) + rng.normal(0, 0.003, (seeds, patients))
    return 0.85 + effect + by_patient + noise


def test_each_verdict():
    scores = {"up": draw(1, 0.03), "down": draw(2, -0.03), "same": draw(3)}
    frame = frame_of(base=draw(0), **scores, noisy=draw(4, run=0.05))
    result = compare(frame, baseline="base")
    assert list(result.columns[:6]) == ["variant", "difference", "low", "high", "p", "verdict"]
    assert list(result["variant"]) == ["up", "down", "same", "noisy"]
    assert list(result["verdict"]) == ["better", "worse", "equivalent", "inconclusive"]
    flipped = compare(frame, baseline="base", higher_is_better=False)
    assert list(flipped["verdict"][:2]) == ["worse", "better"]
    assert list(flipped["difference"]) == list(result["difference"])


def test_with_run_noise_alone_it_is_welchs_test():
    a, b = np.array([0.80, 0.83, 0.81]), np.array([0.84, 0.90, 0.85, 0.88, 0.93])
    patients = np.linspace(-0.05, 0.05, 6)
    [row] = compare(frame_of(a=a[:, None] + patients, b=b[:, None] + patients), "a").itertuples()
    welch = stats.ttest_ind(b, a, equal_var=False)
    assert (row.p, row.df) == pytest.approx((welch.pvalue, welch.df))
    assert (row.low, row.high) == pytest.approx(welch.confidence_interval())


def test_without_run_noise_it_is_the_paired_test_and_tost():
    a, b = draw(0)[0], draw(1, 0.004)[0]
    [row] = compare(frame_of(a=np.tile(a, (3, 1)), b=np.tile(b, (3, 1))), "a").itertuples()
    paired = stats.ttest_rel(b, a)
    assert row.p == pytest.approx(paired.pvalue)
    assert (row.low, row.high) == pytest.approx(paired.confidence_interval())
    assert row.p_equivalent == pytest.approx(2 * ttost_paired(b, a, -0.01, 0.01)[0])


def test_holm_matches_statsmodels_and_counts_pending_comparisons():
    p = np.random.default_rng(0).uniform(0, 0.3, (20, 5))
    assert holm(p) == pytest.approx(np.array([multipletests(row, method="holm")[1] for row in p]))
    assert holm(np.array([np.nan, 0.02])) == pytest.approx([np.nan, 0.04], nan_ok=True)


def test_the_family_is_corrected_but_the_intervals_are_not():
    scores = {"base": draw(0), "a": draw(1, 0.03)}
    alone = compare(frame_of(**scores), "base").iloc[0]
    among = compare(frame_of(**scores, b=draw(2), c=draw(3)), "base").iloc[0]
    assert among["p"] == pytest.approx(3 * alone["p"])
    assert (among["low"], among["high"]) == (alone["low"], alone["high"])
    assert among["detectable"] > alone["detectable"]


def test_a_real_difference_inside_the_margin_is_equivalent():
    frame = frame_of(a=draw(0, run=0), b=draw(1, 0.004, run=0))
    assert compare(frame, "a")["verdict"].item() == "equivalent"
    assert compare(frame, "a", margin=0.001)["verdict"].item() == "better"


def test_scans_of_one_patient_add_no_evidence():
    frame = frame_of(a=draw(0), b=draw(1, 0.005))
    scans = pd.concat([frame.assign(value=frame["value"] + shift) for shift in (-0.01, 0, 0.01)])
    pd.testing.assert_frame_equal(compare(scans.sample(frac=1), "a"), compare(frame, "a"))


@pytest.mark.parametrize("shape", [{"seeds": 1}, {"patients": 1}])
def test_one_seed_or_patient_gives_numbers_and_no_verdict(shape):
    a, b = draw(0, **shape), draw(1, 0.1, **shape)
    [row] = compare(frame_of(folds=5, a=a, b=b), "a").itertuples()
    assert row.verdict == "no verdict"
    assert row.difference == pytest.approx(b.mean() - a.mean())
    assert np.isnan([row.low, row.high, row.p]).all()


def test_constant_scores_are_judged_without_dividing_by_zero():
    zero, some = np.zeros((3, 4)), np.full((3, 4), 0.1)
    result = compare(frame_of(a=some, b=some, c=zero), "a")
    assert list(result["verdict"]) == ["equivalent", "worse"]


def test_more_seeds_help_only_against_run_noise():
    frame = frame_of(a=draw(0), noisy=draw(1, run=0.03), uneven=draw(2, interaction=0.06))
    assert list(compare(frame, "a")["more_seeds_help"]) == [True, False]


def test_an_unfinished_study_is_compared_on_the_folds_both_have():
    a, b = draw(0), draw(1)
    a[:, 4::5] -= 0.5  # a hard fold, which b has not reached
    frame = frame_of(folds=5, a=a, b=b)
    reached = (frame["fold"] < 3) | ((frame["fold"] == 3) & (frame["seed"] == 0))
    [row] = compare(frame[(frame["variant"] == "a") | reached], "a").itertuples()
    shared = np.arange(20) % 5 < 3
    assert (row.folds, row.patients, row.verdict) == (3, 12, "equivalent")
    assert row.difference == pytest.approx((b - a)[:, shared].mean())


def test_folds_that_share_test_patients_do_not_multiply_them():
    folds = [frame_of(a=draw(k), b=draw(9 + k, 0.01)).assign(fold=k) for k in range(3)]
    together = compare(pd.concat(folds), "a").drop(columns="folds")
    averaged = compare(pd.concat(folds).drop(columns="fold"), "a").drop(columns="folds")
    pd.testing.assert_frame_equal(together, averaged)
    assert together["patients"].item() == 20


def test_intervals_cover_when_runs_are_missing():
    rng = np.random.default_rng(0)
    runs = rng.normal(0, 0.01, (2, 2000, 4, 5)) + rng.normal(0, 0.005, (2, 2000, 4, 1))
    runs[0, :, 2:, 3:] = runs[1, :, 0, :2] = np.nan
    a, b = np.repeat(runs, 4, axis=-1) + rng.normal(0, 0.01, (2, 2000, 4, 20))
    found = estimate(a, b, np.arange(20))
    assert np.mean(np.abs(found.difference) < found.half_width) > 0.94


def test_the_detectable_difference_is_found_about_four_times_in_five():
    rng = np.random.default_rng(0)
    a, b = rng.normal(0, 0.01, (2, 2000, 8, 1)) + rng.normal(0, 0.005, (2, 2000, 8, 20))
    found = estimate(a, b, np.arange(20))
    shifted = found.difference + np.median(found.detectable(1))
    assert np.mean(shifted > found.half_width) == pytest.approx(0.8, abs=0.04)


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("statistics_simulation")


@cache
def noise_of(simulation, name):
    noise = simulation.NOISES[name]
    return noise, simulation.shifts_for(noise, (0, *simulation.EFFECTS))


def test_adding_seeds_by_the_rule_keeps_the_error_rate(simulation):
    rates = simulation.designs.automatic_seeds(
        *noise_of(simulation, "run noise dominates"), 20, 1, 1500
    )
    assert max(rates["false winner, 2 variants"], rates["false winner, 5 variants"]) < 0.065
    assert rates["naive, 2 variants"] > 0.1
    assert rates["power at 0.05"] > 0.95
    assert rates["seeds at 0.05"] < rates["seeds if alike"]


def test_the_luck_of_tuning_makes_no_winner(simulation):
    curve = simulation.CURVES["a rung off"]
    rates = simulation.rates.tuning(*noise_of(simulation, "typical"), curve, 20, 1, 400)
    assert rates["naive, trusting the tuning"] > 0.2
    assert rates["winner, 10 seeds"] < 0.06
    assert rates["power at 0.02"] > 0.5


@pytest.mark.parametrize("design", ["main_effects", "classes"])
def test_families_of_effects_and_classes_keep_the_error_rate(simulation, design):
    noise = noise_of(simulation, "run noise dominates")
    rates = getattr(simulation.designs, design)(*noise, 3, 20, 1, 1500)
    assert max(rate for name, rate in rates.items() if name.startswith("false")) < 0.06


@pytest.mark.parametrize("noise", ["typical", "run noise dominates", "seed shared by folds"])
@pytest.mark.parametrize(("seeds", "patients", "folds"), [(3, 4, 1), (3, 20, 5), (10, 20, 1)])
def test_error_rates_in_simulation(simulation, noise, seeds, patients, folds):
    rates = simulation.designs.fixed_seeds(
        *noise_of(simulation, noise), seeds, patients, folds, 2000
    )
    assert max(rates["false winner, 2 variants"], rates["false winner, 5 variants"]) < 0.06
    assert rates["false equivalent"] < 0.05
    assert rates["coverage"] > 0.93
    assert rates["naive, 5 variants"] > rates["false winner, 5 variants"]
    assert rates["width over oracle"] < 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda f: f.drop(columns="seed"), "no 'seed' column"),
        (lambda f: f.drop(index=3), "'a' with seed 0 lacks p3"),
        (lambda f: f.assign(value=f["value"].mask(f.index == 3)), "not a finite number"),
        (lambda f: f.assign(value=np.inf), "not a finite number"),
        (lambda f: f.assign(fold=f["variant"]), "no fold in common"),
        (lambda f: f[f["variant"] == "a"], "no variant to compare"),
        (lambda f: f[f["variant"] == "b"], "Unknown baseline 'a'"),
    ],
)
def test_refusals(spoil, message):
    with pytest.raises(UserError, match=message):
        compare(spoil(frame_of(a=draw(0), b=draw(1))), "a")


def factorial_scores(rng, seeds=4):
    """Run noise alone, as least squares on the runs' means assumes."""
    runs = pd.DataFrame(product("xyz", "pq", range(seeds)), columns=["a", "b", "seed"])
    runs["variant"] = runs["a"] + runs["b"]
    runs["dice"] = 0.02 * (runs["a"] == "y") + 0.03 * (runs["variant"] == "zq")
    runs["dice"] += rng.normal(0.8, 0.01, len(runs))
    frame = runs.merge(pd.DataFrame({"patient": range(5), "fold": 0}), how="cross")
    frame["value"] = frame["dice"] + frame["patient"] / 50
    levels = {name: {"a": name[0], "b": name[1]} for name in runs["variant"]}
    return runs, ScoreArray(frame), Factorial(levels, "xp")


def test_main_effects_and_interactions_agree_with_statsmodels():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(30):
        runs, scores, design = factorial_scores(rng)
        main = {c: scores.contrast(*zip(*p, strict=True)) for c, p in design.main_effects()}
        crossed = {(a, b): scores.interaction(*pairs) for a, b, *pairs in design.interactions()}
        # With the other axis in sum coding, a coefficient is an effect averaged over it.
        averaged = ols("dice ~ C(a) * C(b, Sum)", runs).fit()
        plain = ols("dice ~ a * b", runs).fit()
        for fit, term, ours in (
            (averaged, "C(a)[T.y]", main["a", "y"]),
            (plain, "a[T.z]:b[T.q]", crossed[("a", "z"), ("b", "q")]),
        ):
            assert ours.estimate.difference == pytest.approx(fit.params[term])
            ratios.append(ours.estimate.seed_variance / fit.bse[term] ** 2)
    assert 1 <= np.mean(ratios) < 1.3

    # The error is the larger of least squares' and a split plot's, with a seed as the plot.
    replicates = runs.groupby(["b", "seed"], as_index=False)["dice"].mean()
    split_plot = ols("dice ~ b", replicates).fit().bse["b[T.q]"]
    least_squares = ols("dice ~ C(a, Sum) * b", runs).fit().bse["b[T.q]"]
    assert main["b", "q"].estimate.standard_error == pytest.approx(max(split_plot, least_squares))


def test_a_lone_run_gets_an_interval_over_patients_only_when_asked():
    a, b = draw(0, seeds=1), draw(1, 0.004, seeds=1)
    scores = ScoreArray(frame_of(a=a, b=b))
    assert np.isnan(scores.contrast(["b"], ["a"]).estimate.half_width)
    found = scores.contrast(["b"], ["a"], lone_runs=True).estimate
    interval = found.difference - found.half_width, found.difference + found.half_width
    assert interval == pytest.approx(stats.ttest_rel(b[0], a[0]).confidence_interval())
