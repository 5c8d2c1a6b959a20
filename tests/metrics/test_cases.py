import math
from concurrent.futures import ThreadPoolExecutor

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist

from segexp import UserError, score
from segexp.metrics.cases import CASE_COLUMNS, SCORE_COLUMNS, score_classes
from segexp.metrics.distances import nearest_distances

CLASSES = {1: "rv", 2: "myo", 3: "lv"}
DISTANCES = ("hd_mm", "hd95_mm", "assd_mm")
examples = settings(max_examples=30, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)


def read(path):
    image = nib.load(path)
    return np.asarray(image.dataobj).T.astype(np.uint8), image.header.get_zooms()[::-1]


def random_case(seed):
    """Two maps of overlapping boxes in 2D or 3D, each with all three classes."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(3, 26, size=rng.integers(2, 4))
    maps = np.zeros((2, *shape), np.uint8)
    for labels in maps:
        for label in (1, 2, 3, 1, 2):
            low = rng.integers(shape)
            high = low + rng.integers(1, 10, len(shape))
            labels[*map(slice, low, high, strict=True)] = label
        labels.flat[rng.choice(labels.size, 3, replace=False)] = (1, 2, 3)
    return *maps, rng.uniform(0.5, 4, len(shape))


def brute_distances(pred, truth, spacing):
    surfaces = [np.argwhere(m & ~ndimage.binary_erosion(m)) * spacing for m in (pred, truth)]
    table = cdist(*surfaces)
    return table.min(axis=1), table.min(axis=0)


def brute_scores(pred, truth, spacing):
    directed = brute_distances(pred, truth, np.array(spacing, float))
    pooled = np.concatenate(directed)
    return {
        "dice": 2 * (pred & truth).sum() / (pred.sum() + truth.sum()),
        "iou": (pred & truth).sum() / (pred | truth).sum(),
        "hd_mm": pooled.max(),
        "hd95_mm": max(np.percentile(distances, 95) for distances in directed),
        "assd_mm": pooled.mean(),
        "nsd": (pooled <= 2).mean(),
    }


def monai_scores(pred, truth, spacing):
    import torch
    from monai import metrics

    masks = [torch.from_numpy(mask.copy())[None, None].float() for mask in (pred, truth)]
    options = {"include_background": True, "spacing": [float(mm) for mm in spacing]}
    scores = {
        "dice": metrics.compute_dice(*masks),
        "iou": metrics.compute_iou(*masks),
        "hd_mm": metrics.compute_hausdorff_distance(*masks, **options),
        "hd95_mm": metrics.compute_hausdorff_distance(*masks, percentile=95, **options),
        "assd_mm": metrics.compute_average_surface_distance(*masks, symmetric=True, **options),
        "nsd": metrics.compute_surface_dice(*masks, [2.0], **options),
    }
    return {name: value.item() for name, value in scores.items()}


def assert_agrees(oracle, pred, truth, spacing, classes, tolerance):
    for label, row in zip(classes, score_classes(pred, truth, spacing, classes), strict=True):
        expected = oracle(pred == label, truth == label, spacing)
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=tolerance)


def table(pred, truth, spacing, columns=SCORE_COLUMNS):
    rows = score_classes(pred, truth, spacing, CLASSES)
    return np.array([[row[column] for column in columns] for row in rows])


@pytest.mark.parametrize(("oracle", "tolerance"), [(brute_scores, 1e-9), (monai_scores, 1e-4)])
def test_a_real_heart_at_two_phases(real_data, oracle, tolerance):
    folder = real_data / "acdc/training/patient002"
    truth, spacing = read(folder / "patient002_frame01_gt.nii.gz")
    pred, _ = read(folder / "patient002_frame12_gt.nii.gz")
    pred[2:4, 5:9, 5:9] = 3
    assert_agrees(oracle, pred[1:6], truth[1:6], spacing, CLASSES, tolerance)


def test_real_organs_agree_with_monai(real_data):
    labels, spacing = read(real_data / "btcv-labels/label0008.nii.gz")
    truth = labels[ndimage.find_objects(labels)[10]]  # the pancreas and what lies around it
    pred = np.roll(truth, (1, 3, -5), axis=(0, 1, 2))
    pred[:2, :6, :6] = 11
    assert_agrees(monai_scores, pred, truth, spacing, {11: "pancreas", 8: "aorta"}, 1e-4)


def test_noise_agrees_with_monai():
    pred = np.random.default_rng(0).integers(4, size=(8, 60, 50))
    truth = np.zeros_like(pred)
    truth[2:5, 5:15, 8:20], truth[3:8, 40:60, 30:40] = 1, 2
    assert_agrees(monai_scores, pred, truth, (3, 0.7, 0.8), {1: "a", 2: "b"}, 1e-4)


@examples
@given(seeds)
def test_agrees_with_brute_force(seed):
    assert_agrees(brute_scores, *random_case(seed), CLASSES, 1e-9)


@examples
@given(seeds, st.sampled_from([1, 30, 2000]), st.sampled_from([1, 30, 500]), st.integers(2, 3))
def test_every_distance_is_exact_for_sparse_and_dense_points(seed, n_points, n_targets, n_axes):
    rng = np.random.default_rng(seed)
    points = rng.integers(40, size=(n_axes, n_points))
    targets = rng.integers(15, 30, size=(n_axes, n_targets))
    spacing = rng.choice([0.3, 1.0, 1.0, 1.37, 10.0], n_axes)
    expected = cdist(points.T * spacing, targets.T * spacing).min(axis=1)
    np.testing.assert_allclose(nearest_distances(points, targets, spacing), expected, atol=1e-9)


@examples
@given(seeds)
def test_scores_are_symmetric(seed):
    pred, truth, spacing = random_case(seed)
    np.testing.assert_allclose(table(pred, truth, spacing), table(truth, pred, spacing))


@examples
@given(seeds, st.floats(0.1, 10))
def test_distances_and_volumes_scale_with_spacing(seed, factor):
    pred, truth, spacing = random_case(seed)
    columns = ("dice", *DISTANCES, "volume_pred_ml")
    np.testing.assert_allclose(
        table(pred, truth, spacing * factor, columns),
        table(pred, truth, spacing, columns) * factor ** np.array([0, 1, 1, 1, 3]),
    )


@examples
@given(seeds, st.integers(0, 9), st.integers(0, 9))
def test_padding_changes_nothing(seed, before, after):
    *maps, spacing = random_case(seed)
    padded = [np.pad(labels, (before, after)) for labels in maps]
    np.testing.assert_allclose(table(*padded, spacing), table(*maps, spacing))


@examples
@given(seeds)
def test_axis_order_flips_and_memory_layout_change_nothing(seed):
    pred, truth, spacing = random_case(seed)
    axes = np.random.default_rng(seed).permutation(pred.ndim)
    moved = pred.transpose(axes)[::-1].copy(), truth.transpose(axes)[::-1]
    np.testing.assert_allclose(table(*moved, spacing[axes]), table(pred, truth, spacing))


def test_threads_give_the_same_scores():
    cases = [random_case(seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda case: table(*case), cases))
    np.testing.assert_array_equal(threaded, [table(*case) for case in cases])


@pytest.fixture
def empties():
    """`rv` is missed, `myo` is a false alarm and `lv` is in neither map."""
    pred, truth = np.zeros((2, 2, 3, 6), np.uint8)
    truth[0, 0, :2], pred[1, 1, :3] = 1, 2
    return pred, truth


def test_empty_masks(empties):
    missed, false_alarm, absent = score_classes(*empties, (2, 1, 2), CLASSES)
    worst = {"dice": 0, "iou": 0, "nsd": 0, **dict.fromkeys(DISTANCES, 13)}
    assert missed.items() >= (worst | {"empty": "pred", "volume_true_ml": 0.008}).items()
    assert false_alarm.items() >= (worst | {"empty": "truth", "volume_true_ml": 0}).items()
    assert absent["empty"] == "both"
    assert all(math.isnan(absent[column]) for column in SCORE_COLUMNS)
    assert ("case", "patient", "split", *missed) == CASE_COLUMNS


def test_a_miss_has_no_surface_dice_at_any_tolerance(empties):
    assert score(*empties, (2, 1, 2), nsd_tolerance_mm=100).nsd.tolist() == [0, 0]


def test_unknown_spacing_gives_no_millimetres(empties):
    for scores in (score(*random_case(0)[:2]), score(*empties)):
        assert scores.dice.notna().all()
        assert scores[[*DISTANCES, "nsd", "volume_pred_ml"]].isna().all(axis=None)


def test_a_lone_slice_is_scored_by_its_contour():
    truth = np.pad(np.ones((9, 9), np.uint8), 4)
    pred = np.roll(truth, 3, axis=0)
    row = score(pred[None], truth[None], (10, 1, 2)).iloc[0]
    assert row[list(SCORE_COLUMNS)].to_dict() == pytest.approx(
        brute_scores(pred > 0, truth > 0, (1, 2))
    )
    assert row.volume_true_ml == pytest.approx(81 * 0.02)
    assert math.isnan(score(pred, truth, (1, 2)).volume_true_ml[0])


def test_a_distance_equal_to_the_tolerance_is_within_it():
    pred, truth = np.zeros((2, 3, 9), bool)
    pred[1, 1] = truth[1, 6] = True
    assert score(pred, truth, np.float32([0.4, 0.4])).nsd[0] == 1
    frame = score(pred, truth, np.float32([0.4, 0.4]), nsd_tolerance_mm=1.5)
    assert frame.nsd[0] == 0
    assert "1.5 mm" in frame.attrs["protocol"]


def test_transunet_pools_voxel_distances():
    pred, truth, spacing = random_case(3)
    rows = score_classes(pred, truth, spacing, CLASSES, "transunet")
    for label, row in zip(CLASSES, rows, strict=True):
        pooled = np.concatenate(brute_distances(pred == label, truth == label, 1))
        assert row["hd95_px"] == pytest.approx(np.percentile(pooled, 95))
        assert row["protocol"] == "transunet"
        assert not any(column.endswith("_mm") for column in row)


def test_transunet_rewards_false_alarms(empties):
    rows = score_classes(*empties, None, CLASSES, "transunet")
    assert [(row["dice"], row["hd95_px"]) for row in rows] == [(0, 0), (1, 0), (0, 0)]


def test_slicewise_averages_slices_in_pixels():
    pred, truth = np.zeros((2, 4, 6, 8), np.uint8)
    truth[:3, 1:5, 1:5] = 3
    pred[0, 1:5, 1:5] = pred[1, 1:5, 3:7] = 3  # then one slice missed and one empty in both
    absent, _, row = score_classes(pred, truth, (10, 2, 2), CLASSES, "slicewise")
    assert row == {
        "class": "lv",
        "protocol": "slicewise",
        "dice": (1 + 0.5 + 0) / 3,
        "hd_px": (0 + 2 + 10) / 3,
        "hd_matched_px": (0 + 2) / 2,
        "slices": 3,
        "matched_slices": 2,
        "empty": "",
    }
    assert absent["empty"] == "both"
    assert math.isnan(absent["dice"])


def test_slicewise_names_the_empty_mask(empties):
    rows = score_classes(*empties, None, CLASSES, "slicewise")
    assert [row["empty"] for row in rows] == ["pred", "truth", "both"]


@pytest.mark.parametrize(
    ("ids", "dtype"),
    [
        ((1, 2, 200), "uint8"),
        ((1, 2, 3), "float32"),
        ((-7, 256, 70000), ">i4"),
        ((-3, -2, -1), "int8"),
        ((1, 2, 2**40), "float64"),
    ],
)
def test_score_takes_any_ids_in_any_type(ids, dtype):
    pred, truth, spacing = random_case(1)
    stored = np.array([0, *ids], dtype)
    frame = score(stored[pred], stored[truth], spacing)
    assert frame["class"].tolist() == [str(label) for label in ids]
    np.testing.assert_allclose(frame[list(SCORE_COLUMNS)], table(pred, truth, spacing))


def test_score_takes_masks_lists_and_classes_beyond_the_type():
    assert score([[True, True]], [[1, 0]]).dice.tolist() == [2 / 3]
    assert score([[0, 0]], [[0, 0]])["empty"].tolist() == ["both"]
    assert score([[44, 0]], [[44, 0]], classes={300: "far"})["empty"].tolist() == ["both"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"pred": np.ones((3, 2))}, r"\(3, 2\).*\(2, 2\)"),
        ({"pred": np.ones((1, 1, 2, 2))}, "2D or 3D"),
        ({"pred": np.ones((0, 2))}, "2D or 3D"),
        ({"pred": "pred.nii.gz"}, "array of label ids"),
        ({"pred": [[1, 1], [1]]}, "array of label ids"),
        ({"pred": np.full((2, 2), 1.5)}, "pred holds 1.5"),
        ({"truth": np.full((2, 2), np.nan)}, "truth holds nan"),
        ({"truth": np.full((2, 2), np.inf)}, "truth holds inf"),
        *[
            ({"spacing_mm": spacing}, "2 positive numbers")
            for spacing in [1.0, (1, 1, 1), (1, 0), (1, -1), (1, np.nan), "1mm"]
        ],
        *[({"classes": classes}, "Map label ids") for classes in [{}, [1], {0: "air"}, {"a": 1}]],
        ({"protocol": "transunt"}, "Did you mean 'transunet'"),
        ({"nsd_tolerance_mm": -1}, "nsd_tolerance_mm"),
    ],
)
def test_score_refuses(mistake, message):
    with pytest.raises(UserError, match=message):
        score(**{"pred": np.ones((2, 2)), "truth": np.ones((2, 2))} | mistake)
