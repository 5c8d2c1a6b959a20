import json
import shutil
from pathlib import Path

import h5py
import nibabel as nib
import numpy as np
import pytest
import torch
from generated_synapse import remapped, write_preprocessed, write_raw

import segexp
from segexp import evaluate, predict
from segexp.data.planning.components import Postprocessing, keep_largest_component
from segexp.inference.ensemble import find_runs
from segexp.inference.folding import folded
from segexp.inference.sliding_window import sliding_window

FLIPPING = {"augment": {"flips": "always"}}


def probabilities(segmenter, path):
    """On the network's grid."""
    chunks = []
    segmenter.predict_volume(segmenter.read([path])[0], lambda _, chunk: chunks.append(chunk))
    return torch.cat(chunks).numpy()


def save(array, path="scan.nii.gz", spacing_mm=(2, 2, 10)):
    nib.save(nib.Nifti1Image(array, np.diag([*np.multiply(spacing_mm, (-1, -1, 1)), 1])), path)
    return Path(path)


def test_a_copied_checkpoint_is_enough_to_find_the_heart(trained_run, scan, stored):
    Path("copy/checkpoints").mkdir(parents=True)
    shutil.copy(trained_run.checkpoint, "copy/checkpoints")
    labels = segexp.load_run("copy").predict(scan)
    truth = stored(str(scan).replace(".nii", "_gt.nii"))
    assert labels.dtype == np.uint8
    assert segexp.score(labels > 0, truth > 0).dice.item() > 0.7


@pytest.mark.parametrize("axes", ["RAS", "SPL", "AIR"])
def test_the_same_anatomy_however_the_scan_is_stored(trained_run, scan, stored, axes):
    original = nib.load(save(stored(scan)))
    turn = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("LPS", axes)))
    nib.save(original.as_reoriented(turn), "turned.nii")
    segmenter = segexp.load_run(trained_run.path)
    expected = nib.orientations.apply_orientation(segmenter.predict("scan.nii.gz"), turn)
    assert len(np.unique(expected)) == 4
    assert np.array_equal(segmenter.predict("turned.nii"), expected)


@pytest.mark.parametrize("depth", [1, 3, 5])
@pytest.mark.parametrize("norm", ["batch", "instance"])
def test_a_37_by_53_image(altered_run, depth, norm):
    model = {"depth": depth, "channels": 4, "norm": norm}
    segmenter = segexp.load_run(altered_run(config={"model": model}))
    for shape in ((37, 53), (37, 53, 1), (37, 53, 3), (37, 53, 2, 1), (37, 53, 1, 2)):
        image = np.random.default_rng(0).random(shape, np.float32)
        assert segmenter.predict(save(image)).shape == shape


def test_nan_voxels_count_as_the_lowest_value(trained_run, scan, stored):
    image = stored(scan).astype(np.float32)
    image[:5], image[40, 40] = np.nan, np.inf
    filled = np.where(np.isfinite(image), image, np.nanmin(image))
    segmenter = segexp.load_run(trained_run.path)
    labels = segmenter.predict(save(image))
    assert labels.any()
    assert np.array_equal(labels, segmenter.predict(save(filled)))


def test_an_ensemble_averages_probabilities(altered_run, scan):
    first = altered_run("a", config={"seed": 1})
    second = altered_run("b", {"context": 2, "repeat_channels": 3}, config={"seed": 2})
    alone = [probabilities(segexp.load_run(run), scan) for run in (first, second)]
    together = probabilities(segexp.load_run(first, second), scan)
    assert np.abs(alone[0] - alone[1]).max() > 0.1
    assert np.allclose(together, np.mean(alone, axis=0), atol=1e-3)


def test_an_ensemble_needs_the_same_classes_in_the_same_order(altered_run):
    other = altered_run("b", {"classes": {3: "lv", 2: "myo", 1: "rv"}})
    with pytest.raises(segexp.UserError, match="differ in classes"):
        segexp.load_run(altered_run("a"), other)


def test_a_variant_stands_for_the_newest_run_of_each_fold(altered_run):
    variant = "study/init=glorot,skip=repeat"
    old, new, other = (
        altered_run(f"{variant}/{name}")
        for name in ("fold0-seed0-b", "fold0-seed0-a", "fold1-seed0-c")
    )
    summary = json.loads((old / "summary.json").read_text())
    (old / "summary.json").write_text(json.dumps(summary | {"finished_at": "2020-01-01T00:00:00Z"}))
    assert find_runs([old.parent]) == [new, other]
    assert find_runs(f"{old},{other},{old}".split(",")) == [old, other]
    (other / "summary.json").unlink()
    with pytest.raises(segexp.UserError, match=r"fold1-seed0 .* has not finished"):
        find_runs([old.parent])


def test_flips_make_the_prediction_mirror_with_the_scan(altered_run, scan, stored):
    run = altered_run(config=FLIPPING | {"trainer": {"precision": "fp32"}})
    plain, mirrored = save(stored(scan)), save(stored(scan)[::-1], "mirrored.nii")

    def asymmetry(flips):
        segmenter = segexp.load_run(run, flips=flips)
        difference = probabilities(segmenter, plain) - probabilities(segmenter, mirrored)[..., ::-1]
        return np.abs(difference).max()

    assert asymmetry(True) < 1e-3 < 0.1 < asymmetry(False)


def test_flips_are_refused_to_a_run_that_knows_left_from_right(altered_run):
    with pytest.raises(segexp.UserError, match="left for right"):
        segexp.load_run(altered_run(config={}), flips=True)


@pytest.mark.parametrize("size", [(20, 30), (48, 48), (49, 131)])
def test_tiles_cover_the_image_at_the_training_size(trained_run, size):
    plan, images = segexp.load_run(trained_run.path).plan, torch.randn(2, 4, *size)

    def pointwise(tile):
        assert tile.shape[-2:] == plan.patch_size
        return tile.softmax(1)

    blended = sliding_window(pointwise, images, plan.patch_size)
    assert torch.allclose(blended, images.softmax(1), atol=1e-5)


def test_folding_batch_norm_changes_nothing():
    network = segexp.UNet(1, 3, depth=3, channels=4, stem="patch", skip="projection")
    images = torch.randn(4, 1, 37, 53, generator=torch.Generator().manual_seed(0))
    network(3 * images + 1)  # gives the norms statistics of their own
    fast = folded(network)
    assert network.training
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in fast.modules())
    assert torch.allclose(fast(images), network.eval()(images), atol=1e-4)


def test_the_largest_component_spans_classes_and_slices():
    labels = np.zeros((3, 8, 8), np.uint8)
    labels[0, :2, :2], labels[1, :2, :2], labels[2, 5:, 6:] = 1, 2, 3
    assert np.array_equal(keep_largest_component(labels), np.where(labels == 3, 0, labels))


@pytest.mark.parametrize(("classes", "kept"), [({3: "lv"}, "ventricle"), (None, "stomach")])
def test_a_lone_ventricle_outlives_a_larger_but_shorter_blob(trained_run, classes, kept):
    pieces = {
        "ventricle": np.s_[:6, :4, :4],
        "stomach": np.s_[5:, 8:, 8:],
        "vessel": np.s_[:, 0, 9],
    }
    labels, expected = np.zeros((2, 8, 16, 16), np.uint8)
    for piece in pieces.values():
        labels[piece] = 1
    expected[pieces[kept]] = 1
    plan = segexp.load_run(trained_run.path).plan
    rule = Postprocessing.of(
        [plan.model_copy(update={"classes": classes} if classes else {})], None
    )
    assert np.array_equal(rule.apply(labels), expected)
    assert not rule.apply(0 * labels).any()


@pytest.mark.parametrize(
    ("outcome", "words"), [(None, "has not finished"), ("diverged", "diverged")]
)
def test_unusable_runs_are_refused(altered_run, outcome, words):
    with pytest.raises(segexp.UserError, match=words):
        segexp.load_run(altered_run(outcome=outcome))


def test_damaged_and_missing_checkpoints_are_named(altered_run):
    checkpoint = altered_run() / "checkpoints" / "last.ckpt"
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    with pytest.raises(segexp.UserError, match=r"last\.ckpt is damaged"):
        segexp.load_run("altered")
    for folder in ("nowhere", "altered/checkpoints"):
        with pytest.raises(segexp.UserError, match=f"{folder} is not a run folder"):
            segexp.load_run(folder)


def test_an_mr_run_refuses_ct_and_files_without_geometry(trained_run):
    segmenter = segexp.load_run(trained_run.path)
    ct = write_raw(Path(), [1]) / "RawData/Training/img/img0001.nii.gz"
    with pytest.raises(segexp.UserError, match="Hounsfield"):
        segmenter.predict(ct)
    np.savez("slice.npz", image=np.ones((40, 40)))
    with pytest.raises(segexp.UserError, match="no spacing or orientation"):
        segmenter.predict("slice.npz")


def test_label_ids_0_1_200_come_back(small_acdc, tiny, stored):
    for image in sorted(small_acdc.glob("training/*/*frame01.nii.gz")):
        labels = np.uint8([0, 1, 0, 200])[stored(str(image).replace(".nii", "_gt.nii"))]
        for folder, array in (("images", stored(image)), ("labels", labels)):
            Path("own", folder).mkdir(parents=True, exist_ok=True)
            save(array, f"own/{folder}/{image.name}")
    run = segexp.fit(*tiny[2:], "data=folder", "data.root=own", "trainer.max_steps=100")
    assert predict.main([f"run={run.path}", "input=own", "output=out"]) == 0
    assert set(np.unique(stored("out/patient001_frame01.nii.gz"))) == {0, 1, 200}


def test_a_run_on_windowed_arrays_converts_hounsfield_units(tiny, stored):
    write_preprocessed(Path("npz"), test=[1])
    data = ("data=synapse", "data.root=npz", "data.patch_size=48", "data.foreground_share=0")
    run = segexp.fit(*tiny[4:], *data, "augment=none", "trainer.max_steps=100")
    raw = write_raw(Path("raw"), [1]) / "RawData" / "Training"
    for source in ("npz/test_vol_h5", raw):
        assert predict.main([f"run={run.path}", f"input={source}", "output=out"]) == 0
    with h5py.File("out/case0001.npy.h5") as file:
        from_array = file["label"][()]
    from_scan = stored("out/img0001.nii.gz")
    assert np.mean(from_scan.transpose(2, 0, 1) == from_array) > 0.999
    truth = remapped(stored(raw / "label" / "label0001.nii.gz"), "transunet")
    dice = segexp.score(from_scan, truth, classes={5: "liver"}).dice.item()
    assert dice > 0.7

    # The raw reference calls the liver 6, and the run calls it 5.
    Path("out/case0001.npy.h5").unlink()
    assert evaluate.main(["pred=out", f"truth={raw}"]) == 0
    scores = json.loads(Path("out/evaluation/summary.json").read_text())["scores"]["all"]
    assert scores["per_class"]["liver"]["dice"] == pytest.approx(dice)

    with pytest.raises(segexp.UserError, match="Hounsfield"):
        segexp.load_run(run.path).predict(save(np.random.default_rng(0).random((48, 48, 3))))
