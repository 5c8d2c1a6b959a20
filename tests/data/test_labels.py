import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from data.awkward_scans import body, dice, train_on, write_cases
from data.generated_scans import opened, refusal, save

import segexp
from segexp import check, evaluate, predict
from segexp.data.augment import Augmenter
from segexp.data.batches import PatchSampler, Slices
from segexp.data.cache import cached_cases
from segexp.data.labels import IGNORED, LabelScheme
from segexp.data.readers.base import Case
from segexp.data.windows import StreamedWindows
from segexp.evaluation.scorecard import Scorecard
from segexp.evaluation.scoring import read_scan
from segexp.records.tables import read_table
from segexp.specs.augment import AugmentSpec

REGIONS = {"background": 0, "whole": [3, 7], "core": 7}


def unannotated(ignore, where):
    pairs = [body(seed) for seed in range(5)]
    for _, labels in pairs:
        labels[where] = ignore
    return pairs


def with_core(seed):
    image, labels = body(seed)
    core = (labels & np.roll(labels, 6, axis=1)).astype(bool)
    return image + np.int16(200) * core, np.where(core, 7, 3 * labels).astype(np.uint8)


def scores_in(folder):
    return json.loads(Path(folder, "summary.json").read_text())["scores"]["all"]


@pytest.mark.parametrize(
    ("ignore", "where", "labels"),
    [
        (255, np.s_[:, :, 3:], {"0": "background", "1": "organ", "255": "ignore"}),
        (2, np.arange(48) % 8 > 1, {"background": 0, "organ": 1, "ignore": 2}),  # scribbles
    ],
)
def test_ignored_voxels_are_neither_learned_nor_scored(tmp_path, ignore, where, labels):
    root = write_cases(tmp_path / "data", unannotated(ignore, where), labels=labels)
    run = train_on(root, steps=100)
    scores = run.read_summary().scores["val"]
    assert list(scores.per_class) == ["organ"]
    assert scores.mean_dice > 0.9  # few voxels are annotated: seeds give 0.94 to 0.99
    assert np.sum(scores.pixel.confusion) == np.sum(unannotated(ignore, where)[0][1] != ignore)
    assert predict.main([f"run={run.path}", f"input={root / 'images'}", "output=out"]) == 0
    pred = np.asarray(nib.load("out/c0.nii.gz").dataobj)
    assert set(pred.flat) == {0, 1}
    assert dice(pred[where], body(0)[1][where]) > 0.9
    assert evaluate.main(["pred=out", f"truth={root / 'labels'}"]) == 0
    assert scores_in("out/evaluation")["mean_dice"] > 0.95


def test_an_option_names_the_ignore_label_where_nothing_declares_it(tmp_path, capsys):
    root = write_cases(tmp_path / "data", unannotated(9, np.s_[:, :, 3:]))
    assert check.main(["data=folder", f"data.root={root}", "data.ignore_label=9"]) == 0
    printed = capsys.readouterr().out
    assert "Ignored, as id 9: 50.0% of all voxels" in printed
    assert "Classes: class_1;" in printed


@pytest.mark.parametrize("soft", [False, True])
def test_targets_are_whole_or_absent_and_unannotated_slices_are_never_drawn(tmp_path, soft):
    pairs = unannotated(2, np.s_[:, :, 2:])
    for _, labels in pairs:
        labels[:, 24:] = 2
    dataset = opened(write_cases(tmp_path, pairs), ignore_label=2, spacing_mm=2, patch_size=24)
    slices = Slices(cached_cases(dataset, dataset.cases("train")))
    places = PatchSampler(slices, dataset.plan, 64, 0.5, seed=0).places(0)
    assert set(places[:, 2] % 6) == {0, 1}
    spec = AugmentSpec(rotation_degrees=30, soft_labels=soft)
    augmenter = Augmenter(spec, dataset.plan, torch.device("cpu"))
    windows = StreamedWindows(slices, augmenter.window_size, torch.device("cpu")).read(places)
    assert set(windows[:, 0, -1].unique().tolist()) == {0, 1, IGNORED}
    _, targets = augmenter(windows, augmenter.draw(0, 0, 64))
    totals = targets.sum(1)
    assert set(totals.round(decimals=4).unique().tolist()) == {0, 1}
    assert 0.35 < totals.mean() < 0.65


def test_regions_are_trained_and_scored_as_unions_and_predicted_as_ids(tmp_path):
    description = {"labels": REGIONS, "regions_class_order": [3, 7]}
    root = write_cases(tmp_path / "data", map(with_core, range(5)), **description)
    run = train_on(root, steps=120)
    summary = run.read_summary()
    assert summary.data.classes == list(summary.scores["val"].per_class) == ["whole", "core"]
    assert predict.main([f"run={run.path}", f"input={root / 'images'}", "output=out"]) == 0
    assert evaluate.main(["pred=out", f"truth={root / 'labels'}"]) == 0
    for table in (read_table(run.cases), read_table(Path("out/evaluation/cases.csv"))):
        rows = table[table["case"] == table["case"].iloc[0]]
        name = rows["case"].iloc[0]
        pred, truth = np.asarray(nib.load(f"out/{name}.nii.gz").dataobj), with_core(int(name[1]))[1]
        assert set(pred.flat) == {0, 3, 7}
        by_hand = [dice(pred, truth), dice(pred == 7, truth == 7)]
        assert rows["dice"].tolist() == pytest.approx(by_hand, abs=1e-4)
        assert min(by_hand) > 0.9


def test_regions_that_do_not_nest_can_be_chosen_by_name(tmp_path):
    pairs = [with_core(seed) for seed in range(5)]
    for _, labels in pairs:
        labels[:5, :5] = 4
    declared = {"background": 0, "lung": [3, 7], "sphere": [4, 7]}
    root = write_cases(tmp_path, pairs, labels=declared)
    assert opened(root).plan.region_indices == [[1, 3], [2, 3]]
    plan = opened(root, classes=["sphere"]).plan
    assert (list(plan.classes), plan.scored_names) == ([4, 7], ["sphere"])
    assert "Choose from: lung, sphere" in refusal(root, classes=["liver"])
    save(root / "labels" / "c0.nii.gz", pairs[0][1] + np.uint8(1))
    assert "undeclared label value" in refusal(root)


@pytest.mark.parametrize("seed", range(8))
def test_a_region_with_ignored_voxels_scores_as_its_plain_masks_do(seed):
    rng = np.random.default_rng(seed)
    pred, truth = rng.choice([0, 1, 2, 300], (2, 4, 5, 6)).repeat(2, 2).repeat(3, 3)
    truth[rng.random(truth.shape) < 0.2] = 9
    spacing, counted = rng.uniform(0.5, 3, 3), truth != 9
    found = segexp.score(pred, truth, spacing, {(1, 300): "a", 2: "b"}, ignore_label=9)
    for (_, row), ids in zip(found.iterrows(), ([1, 300], [2]), strict=True):
        masks = (np.isin(labels, ids) & counted for labels in (pred, truth))
        assert row.iloc[1:].equals(segexp.score(*masks, spacing).iloc[0, 1:])


def test_another_datasets_regions_match_by_what_they_unite(tmp_path):
    def dataset(name, outer, inner):
        ids = np.uint8([0, 0, 0, outer, 0, 0, 0, inner])
        pairs = [(image, ids[labels]) for image, labels in map(with_core, range(5))]
        declared = {"background": 0, "whole": [outer, inner], "core": inner}
        return opened(write_cases(tmp_path / name, pairs, labels=declared))

    def truth(trained_on):
        return read_scan(other, other.cases("all")[0], trained_on.plan).truth.T

    other, labels = dataset("other", outer=7, inner=3), with_core(0)[1]
    own = dataset("own", outer=3, inner=7)
    np.testing.assert_array_equal(LabelScheme.of(own.plan).ids(truth(own)), labels)
    plain = [(image, np.uint8(mask > 0)) for image, mask in map(with_core, range(5))]
    whole = opened(write_cases(tmp_path / "whole", plain, labels={"whole": 1}))
    np.testing.assert_array_equal(truth(whole), labels > 0)
    apart = write_cases(
        tmp_path / "apart", map(with_core, range(5)), labels={"whole": 3, "core": 7}
    )
    with pytest.raises(segexp.UserError, match="exactly core and whole"):
        truth(opened(apart))


def test_pictures_are_scored_in_pixels_and_say_so():
    truth = np.zeros((1, 30, 30), np.uint8)
    truth[:, 5:15, 5:15] = 1
    card = Scorecard("val", {1: "lung"}, pictures=True)
    card.add(Case("a", "a", (), Path()), np.roll(truth, 3, axis=2), truth, None)
    scores = card.scores()
    assert (scores.per_class["lung"]["hd_px"], scores.mean_hd_mm) == (3, None)
    assert "mm" not in card.protocol_words()["default"]


def test_a_class_outside_every_region_is_still_scored():
    scheme = LabelScheme.declared({1: "rv", 2: "myo", 3: "lv"}, {"left": [3, 2]}, None)
    assert scheme.scored == {(2, 3): "left", (1,): "rv"}
    for regions in ({"a": [1, 2], "b": [2, 1]}, {"a": [0, 1]}, {"a": [1, 9]}):
        with pytest.raises(segexp.UserError, match="region"):
            LabelScheme.declared({}, regions, ignore=9)


def test_ids_become_indices_and_come_back():
    scheme = LabelScheme.declared({300: "a", 2: "b", 255: "Ignore"}, {}, None)
    indices = scheme.indices(np.array([[0, 2, 5, 255, 300]]))
    assert indices.tolist() == [[0, 2, 0, IGNORED, 1]]
    assert scheme.ids(np.arange(3)).tolist() == [0, 300, 2]
