import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from data.awkward_scans import body, dice, train_on, write_cases
from data.generated_scans import opened, save
from scipy.ndimage import gaussian_filter

import segexp
from segexp import check
from segexp.data.batches import PatchSampler, Slices
from segexp.data.cache import cached_cases
from segexp.data.grid import Grid
from segexp.data.labels import resized_labels
from segexp.data.planning.components import keep_structures
from segexp.data.planning.trials import round_trip

PRIMES = (11, 17, 23, 29, 37, 43, 53, 67)  # sizes with a common factor give ties


def specks(seed, size=(2, 1), side=512):
    """Ten small lesions in each of two large slices."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((side, side, 2), np.uint8)
    for x, y, z in rng.integers((20, 20, 0), (side - 20, side - 20, 2), (20, 3)):
        labels[x : x + size[0], y : y + size[1], z] = 1
    return (rng.normal(200, 8, labels.shape) + 400.0 * labels).astype(np.int16), labels


def test_tiny_lesions_keep_their_pixels_and_are_learned(tmp_path):
    root = write_cases(tmp_path / "data", map(specks, range(5)))
    run = train_on(root, "stem=none", steps=120)
    assert segexp.load_run(run.path).plan.spacing_mm == 1.5
    assert run.read_summary().scores["val"].mean_dice > 0.9


def test_large_structures_still_get_the_cheap_grid(tmp_path):
    root = write_cases(tmp_path, [specks(seed, (45, 45)) for seed in range(5)])
    assert opened(root).plan.spacing_mm >= 3


@pytest.mark.parametrize(("width", "resize"), [(1, None), (24, (161, 161))])
def test_thin_vessels_beside_a_large_organ_survive_without_a_spacing(tmp_path, width, resize):
    labels = np.zeros((1, 512, 512), np.uint8)
    labels[:, :200], labels[:, 301 : 301 + width] = 1, 2
    for folder, key in (("images", "image"), ("labels", "label")):
        (tmp_path / folder).mkdir()
        for seed in range(5):
            array = labels + np.float32(seed) * (key == "image")
            np.savez_compressed(tmp_path / folder / f"c{seed}.npz", **{key: array})
    plan = opened(tmp_path, context=1).plan
    assert (plan.resize, plan.context) == (resize, 0)


def test_check_prints_each_ceiling_and_names_a_grid_that_loses_a_class(tmp_path, capsys):
    root = write_cases(tmp_path / "data", [specks(seed, side=64) for seed in range(5)])
    arguments = ["data=folder", f"data.root={root}", "tiles=0"]
    assert check.main(arguments) == 0
    assert " 1.000" in capsys.readouterr().out
    assert check.main([*arguments, "data.spacing_mm=6"]) == 0
    assert "Too little of class_1 survives" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(12))
def test_the_round_trip_is_the_one_that_training_and_prediction_make(seed):
    rng = np.random.default_rng(seed)
    native, size, crop = (
        tuple(pair) for pair in rng.permutation(PRIMES)[:6].reshape(3, 2).tolist()
    )
    crop = crop if seed % 2 else None
    labels = gaussian_filter(rng.normal(size=(4, 3, *native)), (0, 0, 2, 2)).argmax(0)
    grid = Grid(native, size, crop or size)
    one_hot = F.one_hot(torch.from_numpy(labels), 4).permute(0, 3, 1, 2).float()
    plain = F.interpolate(one_hot, size, mode="bilinear").argmax(1)
    assert np.mean(resized_labels(labels, size) != plain.numpy()) < 0.01  # ties
    there = F.one_hot(grid.labels(labels.astype(np.uint8)).long(), 4).permute(0, 3, 1, 2)
    expected = grid.native_labels(there.float()).numpy()
    assert np.mean(round_trip(labels.astype(np.uint8), size, crop) != expected) < 0.01  # ties


def test_validation_labels_have_no_say_in_the_plan(tmp_path):
    root = write_cases(tmp_path, [body(s, ct=True, shape=(200, 200, 2)) for s in range(4)])
    before = opened(root, folds=2)
    for case in before.cases("val"):
        save(case.label, np.ones((200, 200, 2), np.uint8))
    assert opened(root, folds=2).plan == before.plan
    other = opened(root, folds=2, fold=1).plan
    assert other.patch_size != before.plan.patch_size
    assert other.intensity[0].window_hu[0] < -1000 < before.plan.intensity[0].window_hu[0]


def test_every_fold_validates_on_a_lesion_and_a_run_keeps_the_fold_that_it_had(tmp_path):
    pairs = [
        (image, labels * (n % 2 == 0)) for n, (image, labels) in enumerate(map(body, range(10)))
    ]
    folds = [opened(write_cases(tmp_path, pairs), fold=fold) for fold in range(5)]
    assert all(any(one.surveys[case].labels for case in one.cases("val")) for one in folds)
    relabelled = opened(write_cases(tmp_path, map(body, range(10))))
    assert relabelled.split != folds[0].split
    assert relabelled.split_as(folds[0].record()).split == folds[0].split


def test_folds_that_agree_share_their_cached_slices(tmp_path):
    root = write_cases(tmp_path, [body(seed, ct=True) for seed in range(5)])
    datasets = [opened(root, fold=fold) for fold in range(5)]
    assert len({cached_cases(one, one.cases("all"))[0].path for one in datasets}) == 1


def test_folds_with_other_windows_and_grids_form_an_ensemble(tmp_path):
    root = write_cases(tmp_path / "data", [body(seed, ct=True) for seed in range(5)])
    runs = [
        train_on(root, "data.window_hu=[-100,200]"),
        train_on(root, "data.fold=1", "data.window_hu=[50,1050]", "data.spacing_mm=2"),
    ]
    image, truth = body(9, ct=True)
    ensemble = segexp.load_run(*(run.path for run in runs))
    assert dice(ensemble.predict(save(tmp_path / "new.nii", image)), truth) > 0.93


def test_a_short_run_on_faint_images_predicts_what_it_has_learned(tmp_path):
    root = write_cases(tmp_path / "data", [body(seed, ct=True) for seed in range(5)])
    run = train_on(root, "data.fold=1", "data.window_hu=[50,1050]", "data.spacing_mm=2")
    assert run.read_summary().scores["val"].mean_dice > 0.9


def test_probabilities_move_between_grids_without_a_shift():
    fine, coarse = Grid((60, 90), (60, 90), (40, 100)), Grid((60, 90), (20, 30), (20, 30))
    scores = torch.zeros(1, 2, 20, 30)
    scores[:, 0], scores[:, 1, 6:12, 9:15] = 0.5, 1
    moved = fine.native_labels(fine.taken_from(coarse, (9 * scores).softmax(1)))
    assert torch.equal(moved, coarse.native_labels((9 * scores).softmax(1)))


@pytest.mark.parametrize(
    ("classes", "filters"), [(None, True), (["lv"], True), (["rv", "lv"], False)]
)
def test_the_component_rule_applies_only_where_the_labels_survive_it(small_acdc, classes, filters):
    dataset = opened(small_acdc, "acdc", classes=classes)
    assert dataset.plan.filters_components == filters
    labels = dataset.read(dataset.cases("val")[0])[1].sliced("coarsest").array[0]
    truth = labels * np.isin(labels, list(dataset.plan.classes))
    assert np.array_equal(keep_structures(truth, dataset.plan), truth) == filters


def test_one_training_heart_in_two_pieces_turns_the_rule_off(small_acdc, tmp_path):
    root = shutil.copytree(small_acdc, tmp_path / "acdc")
    for side, filters in (("val", True), ("train", False)):
        path = opened(root, "acdc").cases(side)[0].label
        nifti = nib.load(path)
        labels = np.asarray(nifti.dataobj).copy()
        labels[..., 2] = 0
        nib.save(nib.Nifti1Image(labels, None, nifti.header), path)
        assert opened(root, "acdc").plan.filters_components == filters


def test_real_ventricles_apart_are_not_filtered(real_data):
    for classes in (["rv", "lv"], ["lv"], None):
        plan = opened(real_data / "acdc", "acdc", classes=classes, train_patients=20).plan
        assert plan.filters_components == (classes != ["rv", "lv"])


@pytest.mark.parametrize("foreground_share", [0, 0.85])
def test_a_small_rare_class_reaches_its_share_of_the_patches(tmp_path, foreground_share):
    pairs = [body(seed, shape=(96, 96, 30)) for seed in range(5)]
    for _, labels in pairs:
        labels[4:6, 80:82, 7] = 2
    root = write_cases(tmp_path, pairs)

    def share_with_the_speck(**options):
        dataset = opened(root, patch_size=32, **options)
        slices = Slices(cached_cases(dataset, dataset.cases("train")))
        sampler = PatchSampler(slices, dataset.plan, 8, foreground_share, seed=0)
        row, column, index = np.concatenate([sampler.places(step) for step in range(200)]).T
        return np.mean((index % 30 == 7) & (abs(row - 81) <= 16) & (abs(column - 5) <= 16))

    assert share_with_the_speck(rare_share=0) < 0.03
    assert share_with_the_speck() == pytest.approx(0.33 / 2, abs=0.03)
