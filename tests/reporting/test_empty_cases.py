"""Cases and classes with nothing to segment: a false alarm counts, and a correct blank does not."""

import numpy as np
import pandas as pd
import pytest
from reporting.generated_study import GeneratedStudy, Variant, examined

import segexp
from segexp.metrics.summary import summarize
from segexp.records.folders import run_folders
from segexp.records.tables import write_table
from segexp.reporting.scores import METRICS
from segexp.statistics.contrasts import ScoreArray
from segexp.statistics.patients import PatientScores

CLASSES = {1: "organ", 2: "lesion"}


def scored_study(path, classes, has_lesion, false_alarms):
    """Real scores of drawn masks. `noisy` marks a lesion in the `false_alarms` patients."""
    study = GeneratedStudy(path, patients=20, classes=tuple(classes.values()))
    study.sweep({"clean": Variant(), "noisy": Variant()})
    means = {}
    for run in run_folders(path):
        variant, rows = run.path.parent.name, []
        for patient in range(20):
            truth = np.zeros((3, 24, 24), np.uint8)
            truth[:, 2:10, 2:10], truth[:, 14:22, 14:22] = 1, 2 * has_lesion(patient)
            pred = np.roll(truth, 1, axis=2)
            if variant == "noisy" and patient in false_alarms:
                pred[1, 12, 12] = 2
            names = {"case": f"case{patient}", "patient": f"patient{patient:03}", "split": "val"}
            rows += segexp.score(pred, truth, (1, 1, 1), classes).assign(**names).to_dict("records")
        write_table(run.cases, rows)
        means[variant] = summarize(rows)
    return study, means


@pytest.mark.parametrize("classes", [{2: "lesion"}, CLASSES], ids=["alone", "beside an organ"])
def test_false_alarms_count_against_a_variant_whatever_the_metric(tmp_path, classes):
    study, means = scored_study(tmp_path, classes, lambda n: n < 10, range(10, 20))
    for metric in [name for name in METRICS if not name.endswith("_px")]:
        [row] = examined(study, metric=metric).verdicts.itertuples()
        own = [getattr(means[name], f"mean_{metric}") for name in ("noisy", "clean")]
        assert (row.verdict, row.patients) == ("worse", 20)
        assert (row.mean, row.baseline_mean) == pytest.approx(own)
    assert means["noisy"].per_class["lesion"]["dice"] == pytest.approx(0.875 / 2)


def test_a_class_that_no_reference_has_still_counts_its_false_alarms(tmp_path):
    study, _ = scored_study(tmp_path, CLASSES, lambda n: False, range(10))
    found = examined(study)
    assert found.verdicts["verdict"].item() == "worse"
    verdicts = found.by_class.set_index("class")["verdict"].to_dict()
    assert verdicts == {"organ": "equivalent", "lesion": "worse"}


def test_correct_blanks_add_no_evidence(tmp_path):
    study, _ = scored_study(tmp_path, {2: "lesion"}, lambda n: n < 1, ())
    [row] = examined(study).verdicts.itertuples()
    assert (row.verdict, row.note) == ("no verdict", "Needs two patients")


def random_cases(rng, patients, present, variants=("a",), seeds=1):
    index = pd.MultiIndex.from_product(
        [variants, range(seeds), ["0"], range(patients), ["ED", "ES"], ["x", "y"]],
        names=["variant", "seed", "fold", "patient", "phase", "class"],
    )
    dice = np.where(rng.random(len(index)) < present, rng.random(len(index)), np.nan)
    return pd.DataFrame({"dice": dice}, index).reset_index()


@pytest.mark.parametrize("seed", range(5))
def test_patients_values_give_the_runs_own_mean_and_its_jackknife_variance(seed):
    def mean(cases):
        return cases.groupby("class")["dice"].mean().mean()

    cases = random_cases(np.random.default_rng(seed), 7, present=0.2 * (seed + 1))
    values = PatientScores(cases, "dice", 1).values()["value"]
    left_out = [mean(cases[cases["patient"] != patient]) for patient in range(7)]
    assert values.mean() == pytest.approx(mean(cases))
    assert values.var() / 7 == pytest.approx(6 * np.var(left_out))
    if not cases["dice"].isna().any():
        assert list(values) == pytest.approx(list(cases.groupby("patient")["dice"].mean()))


def test_empty_patients_do_not_dilute_a_difference():
    cases = random_cases(np.random.default_rng(0), 50, 1, variants=["a", "b"], seeds=2)
    cases["dice"] = (0.8 + cases["dice"] / 100 - 0.05 * (cases["variant"] == "b")).where(
        cases["patient"] < 5
    )
    contrast = ScoreArray(PatientScores(cases, "dice", 1).values()).contrast(["b"], ["a"])
    assert contrast.estimate.difference == pytest.approx(-0.05, abs=0.003)
    assert (contrast.patients, contrast.estimate.patient_df) == (5, 4)
