import numpy as np
import pytest

from segexp.metrics.cases import score_classes
from segexp.metrics.summary import dice_by, protocol_means, summarize
from segexp.records.tables import read_table, write_table

CLASSES = {1: "rv", 2: "myo", 3: "lv"}


def case(pred, truth, spacing_mm=(1, 1), protocol="default", **columns):
    rows = score_classes(
        np.array(pred, ndmin=2), np.array(truth, ndmin=2), spacing_mm, CLASSES, protocol
    )
    return [row | columns for row in rows]


def test_mean_is_over_classes_of_means_over_cases():
    scores = summarize(case([1, 1, 2, 0], [1, 1, 2, 2]) + case([1, 0, 0, 0], [1, 1, 1, 0]))
    assert scores.mean_dice == pytest.approx(((1 + 0.5) / 2 + 2 / 3) / 2)
    assert list(scores.per_class) == ["rv", "myo", "lv"]
    assert scores.per_class["myo"]["both_empty"] == 1
    assert scores.per_class["lv"]["dice"] is None
    assert scores.never_predicted == []


def test_a_miss_makes_distances_worse_and_is_counted():
    found = case([1, 0, 0, 0], [0, 0, 0, 1])
    scores = summarize(found + case([0, 3, 0, 0], [0, 2, 0, 1]))
    assert scores.per_class["rv"]["hd95_mm"] > summarize(found).mean_hd95_mm == 3
    assert [counts["misses"] for counts in scores.per_class.values()] == [1, 1, 0]
    assert [counts["false_alarms"] for counts in scores.per_class.values()] == [0, 0, 1]
    assert scores.never_predicted == ["myo"]


def test_one_unknown_spacing_leaves_millimetres_undefined():
    scores = summarize(case([1, 2], [1, 2]) + case([1, 0], [1, 0], spacing_mm=None))
    assert (scores.mean_dice, scores.mean_hd_mm, scores.mean_nsd) == (1, None, None)


def test_nothing_to_score():
    assert summarize([]).mean_dice is None
    assert summarize(case([0], [0])).mean_dice is None
    assert protocol_means([]) == {}


def test_rows_read_back_from_csv_give_the_same_summary(tmp_path):
    rows = case([1, 1, 2, 0], [1, 0, 0, 0]) + case([0, 0, 0, 0], [1, 1, 1, 0])
    write_table(tmp_path / "cases.csv", rows)
    assert summarize(read_table(tmp_path / "cases.csv").to_dict("records")) == summarize(rows)


def test_transunet_means_count_absent_classes_as_zero():
    rows = case([1, 2, 0], [1, 0, 0], protocol="transunet")
    assert protocol_means(rows) == {"mean_dice": pytest.approx(2 / 3), "mean_hd95_px": 0}


def test_slicewise_means_weigh_every_slice_alike():
    drawn, blank = np.ones((3, 3, 4), int), np.zeros((1, 3, 4), int)
    rows = case(drawn, drawn, None, "slicewise") + case(blank, blank + 1, None, "slicewise")
    assert protocol_means(rows) == {"mean_dice": 0.75, "mean_hd_px": 1.25, "mean_hd_matched_px": 0}


def test_pooled_dice_is_that_of_all_cases_stacked():
    rng = np.random.default_rng(0)
    pairs = [(rng.random((2, size, 5, 6)) < rng.random()).astype(int) for size in (1, 2, 7, 20)]
    pairs[0][1], pairs[1][:] = 0, 0  # a false alarm, and a case that is empty in both
    rows = [row for pair in pairs for row in case(*pair, None, "pooled")]
    pred, truth = np.concatenate(pairs, axis=1)
    expected = 2 * (pred & truth).sum() / (pred.sum() + truth.sum())
    assert protocol_means(rows) == {"mean_dice": pytest.approx(expected)}


def test_dice_by_phase_and_group():
    rows = [
        *case([1, 1, 1], [1, 1, 1], phase="ED", group="DCM"),
        *case([1, 0, 0], [1, 1, 1], phase="ED", group=None),
        *case([0, 0, 0], [1, 1, 1], phase="ES", group="DCM"),
    ]
    assert [row for row in dice_by(rows, "phase") if row["cases"]] == [
        {"phase": "ED", "class": "rv", "dice": 0.75, "cases": 2},
        {"phase": "ES", "class": "rv", "dice": 0, "cases": 1},
    ]
    assert [(row["group"], row["dice"]) for row in dice_by(rows, "group")] == [
        ("DCM", 0.5),
        ("DCM", None),
        ("DCM", None),
    ]
