import json

import numpy as np
import pytest
from data.awkward_scans import body, train_on, write_cases
from data.generated_scans import opened, save
from scipy import ndimage

import segexp
from segexp import predict
from segexp.data.planning.components import _NEAR, _SIZEABLE, Postprocessing, drop_strays
from segexp.inference.segmenter import Segmenter


def one_by_one(labels, indices):
    """The rule as the manual words it, with scipy, a component at a time."""
    strays = []
    for index in indices:
        numbers, count = ndimage.label(labels == index, np.ones((3, 3, 3)))
        pieces = [np.argwhere(numbers == number) for number in range(1, count + 1)]
        largest = max(reversed(pieces), key=len, default=None)
        for piece in pieces:
            low, high = largest.min(0), largest.max(0) + 1
            reach = _NEAR * (high - low)
            far = (piece.min(0) > high + reach).any() or (piece.max(0) + 1 < low - reach).any()
            if far or len(piece) < _SIZEABLE * len(largest):
                strays.append(piece)
    kept = np.pad(labels.astype(int), 1)
    for piece in strays:
        kept[tuple(piece.T + 1)] = -1
    cleaned = labels.copy()
    for piece in strays:
        faces = np.concatenate([piece + 1 + step for step in (*np.eye(3), *-np.eye(3))])
        around = kept[tuple(faces.astype(int).T)]
        cleaned[tuple(piece.T)] = np.bincount(around[around >= 0], minlength=1).argmax()
    return cleaned


@pytest.mark.parametrize("seed", range(20))
def test_strays_are_those_that_brute_force_finds(seed):
    rng = np.random.default_rng(seed)
    fields = rng.normal(size=(5, rng.choice([1, 4, 9]), 31, 37))
    fields[0] += 0.15
    labels = ndimage.gaussian_filter(fields, (0, 1, 2, 2)).argmax(0).astype(np.uint8)
    labels = np.asfortranarray(labels) if seed % 2 else labels
    before, expected = labels.copy(), one_by_one(labels, [1, 3, 4])
    assert np.array_equal(drop_strays(labels, [1, 3, 4]), expected)
    assert np.array_equal(labels, before) and (expected != labels).any()


def test_an_organ_in_two_parts_stays_and_a_stray_leaves_no_hole():
    labels = np.zeros((3, 40, 90), np.uint8)
    labels[:, 5:15, 0:20] = labels[:, 5:15, 22:32] = 1
    labels[:, 20:40, 0:40] = 2
    expected = labels.copy()
    labels[:, 5:15, 70:80] = labels[1, 30, 10] = 1
    assert np.array_equal(drop_strays(labels, [1, 2]), expected)
    assert not drop_strays(0 * labels, [1]).any()


def patient(seed):
    """An organ, a pair of them, a lesion with a rare satellite, a rare lesion, and a vessel."""
    image, labels = body(seed, shape=(48, 48, 4))
    labels[2:8, 2:8] = labels[40:46, 2:8] = 2
    labels[2:10, 38:46] = 3
    labels[14:16, 44:46, :2] = 3 * (seed % 6 == 0)
    labels[40:44, 40:44] = 4 * (seed % 3 != 0)
    labels[10:38:3, 2:4] = 5
    return image, labels


def test_only_a_class_that_is_common_and_in_one_piece_loses_its_strays(tmp_path):
    root = write_cases(tmp_path, map(patient, range(25)))
    assert "components of class_1:" in Postprocessing.of([opened(root).plan], None).describe()
    assert opened(root, train_patients=9).plan.compact_classes == ()


def test_only_training_labels_have_a_say(tmp_path):
    root = write_cases(tmp_path, map(body, range(15)))
    labels = body(0)[1]
    labels[:3, :3] = 1
    for side, compact in (("val", (1,)), ("train", ())):
        save(opened(root).cases(side)[0].label, labels)
        assert opened(root).plan.compact_classes == compact


def test_a_run_drops_strays_says_so_and_can_keep_them(tmp_path, monkeypatch):
    def two_blobs(self, image, watch=None, predict=Segmenter.predict_unfiltered):
        labels = 0 * predict(self, image, watch)
        labels[:, 20:30, 20:30] = labels[0, 0, 0] = 1
        return labels

    monkeypatch.setattr(Segmenter, "predict_unfiltered", two_blobs)
    root = write_cases(tmp_path / "data", map(body, range(15)))
    run = train_on(root, steps=2)
    summary, segmenter = run.read_summary(), segexp.load_run(run.path)
    assert "components of every class:" in summary.postprocessing
    assert "unfiltered" in summary.scores["val"].protocols
    scan = save(tmp_path / "new.nii", body(20)[0])
    assert segmenter.predict(scan).sum() == 600
    assert segexp.load_run(run.path, largest_component=False).predict(scan).sum() == 601
    assert predict.main([f"run={run.path}", f"input={scan}", f"output={tmp_path}/out"]) == 0
    record = json.loads((tmp_path / "out/prediction.json").read_text())
    assert record["postprocessing"] == summary.postprocessing

    other_fold = segmenter.plan.model_copy(update={"compact_classes": ()})
    assert not Postprocessing.of([segmenter.plan, other_fold], None).describe()


def test_a_ceiling_counts_the_slices_that_resampling_loses(tmp_path):
    pairs = [body(seed, shape=(48, 48, 12)) for seed in range(5)]
    for _, labels in pairs:
        labels[..., ::2] = 0
    dataset = opened(write_cases(tmp_path, pairs))
    coarse = dataset.plan.model_copy(update={"slice_spacing_mm": 30})
    assert dataset.labels_of("train").ceilings(dataset.plan) == {"class_1": 1}
    assert dataset.labels_of("train").ceilings(coarse)["class_1"] < 0.7


def test_real_organs_are_compact_but_for_the_aorta_whose_arch_is_out_of_view(real_data):
    plan = opened(real_data / "synapse-256", "synapse").plan
    assert "of every class but aorta:" in Postprocessing.of([plan], None).describe()


def test_real_lungs_keep_their_pieces(real_data):
    assert opened(real_data / "pictures/chest-xray").plan.compact_classes == ()
