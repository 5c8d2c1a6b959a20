import numpy as np
import pytest
from data.awkward_scans import body, dice, train_on, write_cases
from data.generated_scans import opened, refusal, save

import segexp
from segexp.data.grid import Grid
from segexp.data.intensity import bulk_of, unlike_training
from segexp.data.scans import read_image
from segexp.errors import UserError
from segexp.inference.domain import read_frames
from segexp.specs.data import Intensity

ORGAN = {"background": 0, "organ": 1}


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    root = tmp_path_factory.mktemp("plans")
    return {
        kind: opened(write_cases(root / kind, [body(s, kind == "ct") for s in range(5)])).plan
        for kind in ("mr", "ct")
    }


@pytest.fixture
def normalised(tmp_path):
    """An array as a network would get it, in the array's own order of axes."""

    def normalise(image, plan, **options):
        (frame,) = read_frames([save(tmp_path / "new.nii", image)], plan, **options)
        return Grid.of(frame, plan).images(frame, plan)[:, 0].numpy().T

    return normalise


def test_spikes_in_training_and_in_a_new_scan_leave_the_clean_result(tmp_path):
    pairs = [body(seed) for seed in range(5)]
    for image, _ in pairs[:3]:
        image[-2:, :2] = 32767
    run = train_on(write_cases(tmp_path / "data", pairs))
    segmenter, (image, truth) = segexp.load_run(run.path), body(9)
    clean = segmenter.predict(save(tmp_path / "clean.nii", image))
    image[:3, :3] = 32767
    assert dice(clean, truth) > 0.9
    assert dice(segmenter.predict(save(tmp_path / "spikes.nii", image)), clean) > 0.995


@pytest.mark.parametrize("seed", range(12))
def test_spikes_of_any_size_and_sign_move_no_other_voxel(plans, normalised, seed):
    rng = np.random.default_rng(seed)
    plan = plans["mr"]
    if seed % 3 == 0:
        minmax = plan.intensity[0].model_copy(update={"method": "minmax"})
        plan = plan.model_copy(update={"intensity": (minmax,)})
    clean = body(seed)[0] * np.float32(10 ** rng.uniform(-3, 3))
    spiked, hit = clean.copy(), rng.random(clean.shape) < 0.004
    sizes = 10 ** rng.uniform(0.5, 6, hit.sum()) * rng.choice([-1, 1], hit.sum())
    spiked[hit] = clean.max() * sizes
    expected, found = normalised(clean, plan), normalised(spiked, plan)
    np.testing.assert_allclose(found[~hit], expected[~hit], atol=0.02)
    assert np.abs(found).max() < 8


@pytest.mark.parametrize(
    ("kind", "value"),
    [("mr", 0), ("mr", -1024), ("mr", -32768), ("mr", 32767), ("ct", -3024), ("ct", -1024)],
)
def test_padding_moves_no_voxel(plans, normalised, kind, value):
    image = body(9, kind == "ct")[0]
    image = image.clip(0) if kind == "mr" else image
    padded = np.pad(image, [(20, 20), (9, 9), (0, 0)], constant_values=value)
    found = normalised(padded, plans[kind])[20:-20, 9:-9]
    np.testing.assert_allclose(found, normalised(image, plans[kind]), atol=0.02)


def test_padding_and_spikes_make_no_ct_of_an_mr_dataset(tmp_path):
    pairs = [body(seed) for seed in range(5)]
    for image, _ in pairs:
        image[:3], image[20, 20, 0] = -2000, -1000
    (intensity,) = opened(write_cases(tmp_path, pairs)).plan.intensity
    assert (intensity.method, intensity.hounsfield) == ("zscore", False)


@pytest.mark.parametrize("levels", [(0, 0, 1), (0, 100, 200), (5, 5, 5)])
def test_masks_and_drawings_keep_their_levels_beside_a_spike(plans, normalised, levels):
    image = np.full((48, 48, 6), levels[0], np.int16)
    image[8:40, 8:40], image[20:30, 20:30] = levels[1:]
    clean = normalised(image, plans["mr"])
    assert len(np.unique(clean)) == len(set(levels))
    image[0, 0, 0] = 32767
    if len(set(levels)) > 1:
        np.testing.assert_allclose(normalised(image, plans["mr"]), clean, atol=0.02)


def test_a_hot_lesion_is_no_spike(tmp_path, normalised):
    """As in PET: a few voxels, forty times as bright as the rest, that grow dimmer outwards."""
    pairs = [(body(seed)[0], np.zeros((48, 48, 6), np.uint8)) for seed in range(6)]
    for image, labels in pairs:
        image[20:24, 20, 2], labels[20:24, 20, 2] = [4000, 8000, 12000, 16000], 1
    plan = opened(write_cases(tmp_path / "pet", pairs[:5])).plan
    steps = np.diff(normalised(pairs[5][0], plan)[20:24, 20, 2])
    np.testing.assert_allclose(steps, steps[0], rtol=1e-4)
    assert steps[0] > 10


def test_a_plan_of_format_1_keeps_its_plain_z_score(plans, normalised):
    plan = plans["mr"].model_copy(update={"intensity": (Intensity(method="zscore"),)})
    image = body(9)[0]
    image[:3, :3] = 32767
    expected = (image - image.mean()) / image.std()
    np.testing.assert_allclose(normalised(image, plan), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("offset", "padding", "words"),
    [
        (1024, -2000, "about 1024 too high"),
        (1000, -1024, "about 1024 too high"),
        (32768, 0, "about 32768 too high"),
        (-1024, -4000, "about 1024 too low"),
    ],
)
def test_ct_with_an_offset_is_named_in_training_and_in_prediction(
    plans, normalised, tmp_path, offset, padding, words
):
    image, labels = body(9, ct=True)
    image = image.clip(-1024).astype(np.int32) + offset
    image[:4, :4] = padding
    with pytest.raises(UserError, match=f"new.nii .*{words}.*check_intensities=false"):
        normalised(image, plans["ct"])
    assert normalised(image, plans["ct"], check_intensities=False).shape == image.shape
    pairs = [*(body(seed, ct=True) for seed in range(5)), (image, labels)]
    message = refusal(write_cases(tmp_path / "mixed", pairs))
    assert "c5.nii.gz runs from" in message
    assert words in message


@pytest.mark.parametrize(
    ("name", "method"), [("CTA", "window"), ("CT venous", "window"), ("nonCT", "zscore")]
)
def test_a_run_accepts_its_own_kind_under_any_name(tmp_path, normalised, name, method):
    pairs = [body(seed, ct=True) for seed in range(5)]
    plan = opened(write_cases(tmp_path / "ct", pairs, channel_names={"0": name}, labels=ORGAN)).plan
    assert plan.intensity[0].method == method
    assert normalised(body(9, ct=True)[0], plan).std() > 0.1


@pytest.mark.parametrize("declared", [True, False])
def test_ct_and_mr_train_together_when_normalised_one_by_one(tmp_path, declared):
    pairs = [body(seed, ct=seed < 6) for seed in range(10)]
    root = write_cases(tmp_path / "both", pairs)
    assert "data.normalization=zscore" in refusal(root)
    if declared:
        write_cases(root, [], channel_names={"0": "nonCT"}, labels=ORGAN)
    overrides = [] if declared else ["data.normalization=zscore"]
    segmenter = segexp.load_run(train_on(root, *overrides, steps=150).path)
    for ct in (True, False):
        image, truth = body(20, ct)
        assert dice(segmenter.predict(save(tmp_path / "new.nii", image)), truth) > 0.85


def test_each_kind_of_run_names_the_other_kind_of_scan(plans, normalised):
    with pytest.raises(UserError, match="like CT in Hounsfield units"):
        normalised(body(9, ct=True)[0], plans["mr"])
    for image in (body(9)[0], body(9, ct=True)[0] / np.float32(1000)):
        with pytest.raises(UserError, match="The run trained on CT"):
            normalised(image, plans["ct"])


def test_a_window_on_other_units_takes_only_scans_in_those_units(tmp_path, normalised):
    plan = opened(write_cases(tmp_path / "mr", map(body, range(5))), window_hu=(0, 500)).plan
    assert normalised(body(9)[0], plan).max() < 1
    with pytest.raises(UserError, match="the training scans', from"):
        normalised(body(9)[0] * np.float32(40), plan)


def test_real_scans_are_of_their_own_kind_and_of_no_other(real_data):
    ct = opened(real_data / "ct-case", "synapse", split="overfit")
    mr = opened(real_data / "acdc", "acdc")
    for dataset, other in ((ct, mr), (mr, ct)):
        bulks = [survey.bulks[0] for survey in dataset.surveys.values()]
        assert not any(unlike_training(bulk, dataset.plan.intensity[0]) for bulk in bulks)
        assert all(unlike_training(bulk, other.plan.intensity[0]) for bulk in bulks)
    stored = read_image(ct.cases("all")[0].images).array[0] + 1024
    assert "about 1024 too high" in unlike_training(bulk_of(stored), ct.plan.intensity[0])
