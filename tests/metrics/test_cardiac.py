import io
import math

import nibabel as nib
import numpy as np
import pytest
from scipy.stats import pearsonr

from segexp.metrics.cardiac import agreement, measure_frame, patient_rows, ventricular_function
from segexp.reporting.plots.cardiac import bland_altman, volume_curve

CLASSES = {1: "rv", 2: "myo", 3: "lv"}
SPACING_MM = (10, 1.2, 1.6)


def heart(cavity_mm=24, wall_mm=8, offset_mm=0):
    """Three slices of a ring whose outer circle is moved by `offset_mm`."""
    y, x = np.meshgrid(np.arange(-45.3, 45) * 1.2, np.arange(-35.4, 35) * 1.6, indexing="ij")
    labels = np.zeros(y.shape, np.uint8)
    labels[np.hypot(y, x + 30) < 20] = 1
    labels[np.hypot(y - offset_mm, x) < cavity_mm + wall_mm] = 2
    labels[np.hypot(y, x) < cavity_mm] = 3
    return np.stack([labels] * 3)


def frame(patient, phase, pred, true, spacing_mm=SPACING_MM):
    pred, true = (measure_frame(labels, spacing_mm, CLASSES) for labels in (pred, true))
    return {"patient": patient, "split": "val", "group": None, "phase": phase} | {
        "pred": pred,
        "true": true,
    }


def test_known_values_of_patient002(real_data):
    def measure(number):
        image = nib.load(real_data / f"acdc/training/patient002/patient002_frame{number}_gt.nii.gz")
        labels = np.asarray(image.dataobj).T.astype(np.uint8)
        return measure_frame(labels, image.header.get_zooms()[::-1], CLASSES)

    function = ventricular_function(measure("01"), measure("12"))
    known = {"lv_edv_ml": 265.74, "lv_esv_ml": 188.30, "myo_mass_g": 168.46}
    assert {name: round(function[name], 2) for name in known} == known
    assert round(function["lv_ef_percent"], 1) == 29.1


@pytest.mark.parametrize(("wall_mm", "offset_mm"), [(5, 0), (8, 0), (16, 0), (10, 5)])
def test_a_ring_has_its_known_size(wall_mm, offset_mm):
    measures = measure_frame(heart(24, wall_mm, offset_mm), SPACING_MM, CLASSES)
    ring_ml = math.pi * ((24 + wall_mm) ** 2 - 24**2) * 30 / 1000
    assert measures["lv_ml"] == pytest.approx(math.pi * 24**2 * 30 / 1000, rel=0.02)
    assert measures["myo_mass_g"] == pytest.approx(1.05 * ring_ml, rel=0.03)
    assert measures["wall_thickness_mean_mm"] == pytest.approx(wall_mm, abs=0.6)
    assert measures["wall_thickness_max_mm"] == pytest.approx(wall_mm + offset_mm, abs=0.8)


def test_only_what_the_classes_allow_is_measured():
    assert list(measure_frame(heart(), SPACING_MM, {3: "lv"})) == ["lv_ml"]
    assert list(measure_frame(heart(), SPACING_MM, {2: "myo"})) == ["myo_ml", "myo_mass_g"]
    assert measure_frame(heart(), SPACING_MM, {1: "liver"}) == {}


def test_unknown_spacing_measures_nothing():
    frames = [frame("a", phase, heart(), heart(), None) for phase in ("ED", "ES")]
    assert all(map(math.isnan, frames[0]["pred"].values()))
    assert patient_rows(frames) == []


def test_function_from_volumes():
    assert ventricular_function(
        {"rv_ml": 200, "myo_mass_g": 9}, {"rv_ml": 50, "myo_mass_g": 7}
    ) == {
        "rv_edv_ml": 200,
        "rv_esv_ml": 50,
        "rv_sv_ml": 150,
        "rv_ef_percent": 75,
        "myo_mass_g": 9,
    }
    assert math.isnan(ventricular_function({"lv_ml": 0}, {"lv_ml": 0})["lv_ef_percent"])


def test_a_patient_with_one_phase_keeps_what_it_gives():
    rows = patient_rows([frame("a", "ES", heart(), heart())])
    assert [row["measure"] for row in rows] == ["lv_esv_ml", "rv_esv_ml"]


def test_an_empty_prediction_worsens_every_measure():
    phases = {"ED": heart(24), "ES": heart(16, 11)}
    exact = [frame("a", phase, labels, labels) for phase, labels in phases.items()]
    missed = [frame("b", phase, labels * 0, labels) for phase, labels in phases.items()]
    before, after = agreement(patient_rows(exact)), agreement(patient_rows(exact + missed))
    assert len(after) == 11
    for measure in after:
        assert after[measure]["n"] == 2
        assert after[measure]["mae"] > before[measure]["mae"] == 0


def test_agreement_statistics():
    pred, true = [11, 18, 34], [10, 20, 30]  # errors of 1, -2 and 4: mean 1, deviation 3
    rows = [{"measure": "m", "pred": p, "true": t} for p, t in zip(pred, true, strict=True)]
    expected = {"bias": 1, "low": -4.88, "high": 6.88, "mae": 7 / 3, "n": 3}
    assert agreement(rows)["m"] == pytest.approx(
        expected | {"correlation": pearsonr(pred, true).statistic}
    )
    assert agreement(rows[:1])["m"]["low"] is None
    assert agreement([row | {"pred": 0} for row in rows])["m"]["correlation"] is None


@pytest.mark.parametrize("n_patients", [1, 3])
def test_bland_altman_plots_differences_against_means(n_patients):
    rows = [{"measure": "lv_edv_ml", "pred": 10 + 2 * k, "true": 6} for k in range(n_patients)]
    figure = bland_altman(rows)
    figure.savefig(io.BytesIO())
    (axes,) = figure.axes
    (points,) = [line for line in axes.lines if line.get_marker() == "o"]
    assert points.get_xydata().tolist() == [[8 + k, 4 + 2 * k] for k in range(n_patients)]


def test_volume_curve_marks_the_extremes():
    figure = volume_curve([{"lv_ml": ml} for ml in (90, 100, 70, 40, 80)])
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in figure.axes[0].texts] == ["ED (2)", "ES (4)"]
    assert figure.legends[0].texts[0].get_text() == "Left ventricle, EF 60%"
