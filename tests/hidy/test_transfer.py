import shutil
from itertools import pairwise

import pytest
import torch
from generated_synapse import write_preprocessed
from safetensors.torch import load_file, save_file

import segexp
from segexp import UserError
from segexp.cli.compose import configure
from segexp.models.build import build_network
from segexp.models.encoders import build_encoder
from segexp.models.pretraining.transfer import (
    GREY_MEAN,
    GREY_STD,
    EncoderInput,
    Pretrained,
    transfer,
)
from segexp.records.checkpoint import network_weights, read_checkpoint
from segexp.runs.job import prepare
from segexp.runs.transfer.weights import load_pretrained, read_kept
from segexp.specs.data import Intensity, Plan
from segexp.specs.network import NetworkSpec

pytestmark = pytest.mark.usefixtures("no_figures")

ZSCORE, MINMAX = Intensity(method="zscore"), Intensity(method="minmax")
SMALL = {"depth": 2, "channels": 4, "skip": "projection"}
PRETRAINED = {"name": "pretrained", "weights": "unused"}


def plan_of(*intensity, **layout):
    fixed = {"dataset": "x", "classes": {1: "a"}, "slice_axis": "axial", "spacing_mm": None}
    return Plan(**fixed, intensity=intensity, **{"patch_size": (16, 16)} | layout)


def encoder_of(run):
    weights = network_weights(read_checkpoint(run.checkpoint)).items()
    return {k.removeprefix("encoder."): v for k, v in weights if k.startswith("encoder.")}


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def features(network, images):
    return network.eval().encoder(network.rescale(images))


def handed_on(source, source_plan, plan, choices=SMALL):
    spec = NetworkSpec.from_keywords(choices | {"init": PRETRAINED})
    takes = EncoderInput.of_scans(source_plan, source.state_dict())
    network = build_network(spec, plan, seed=1)
    transfer(Pretrained("", source.encoder.state_dict(), {}, takes), network, spec, plan)
    return network


@pytest.fixture(scope="module")
def segmentation(protocol, narrow, tmp_path_factory):
    output = tmp_path_factory.mktemp("segmentation")
    return segexp.fit(*protocol, *narrow, "trainer.max_steps=20", f"output_dir={output}")


def test_loaded_weights_equal_the_saved_ones_and_the_decoder_has_its_own_scheme(
    protocol, narrow, pretraining
):
    file = pretraining.encoders / "epoch002.safetensors"
    choices = ("init=pretrained", f"init.weights={file}", "init.decoder=orthogonal")
    network = prepare(configure(*protocol, *narrow, *choices)).build_network()
    assert_equal(network.encoder.state_dict(), load_file(file))
    scratch = prepare(configure(*protocol, *narrow, "init=orthogonal")).build_network()
    assert_equal(network.decoder.state_dict(), scratch.decoder.state_dict())


@torch.no_grad()
@pytest.mark.parametrize("intensity", [(ZSCORE,), (MINMAX,), (ZSCORE, MINMAX)])
@pytest.mark.parametrize(("context", "copies"), [(0, 1), (0, 3), (1, 1), (2, 2)])
def test_a_slice_excites_the_encoder_as_the_same_grey_photograph_did(
    intensity, context, copies, pretraining
):
    file = pretraining.kept_encoders()[-1]
    init = PRETRAINED | {"weights": str(file)}
    spec = NetworkSpec.from_keywords({"depth": 3, "channels": 4, "stem": "conv", "init": init})
    original = build_encoder(spec, 3).eval()
    original.load_state_dict(load_file(file))
    plan = plan_of(*intensity, context=context, repeat_channels=copies)
    network = build_network(spec, plan, 0)
    transfer(load_pretrained(spec), network, spec, plan)

    pictures = torch.rand(2, 2 * context + 1, 1, 16, 16)
    standard = (pictures - GREY_MEAN) / GREY_STD
    stacks = torch.cat([standard if one == ZSCORE else pictures for one in intensity], 2)
    found = features(network, stacks.flatten(1, 2).repeat(1, copies, 1, 1))
    expected = original(standard[:, context].repeat(1, 3, 1, 1))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_an_encoder_passes_from_2d_to_flat_kernels_to_deep_ones_and_back():
    """On a picture that is the same on every slice, and away from the ends."""
    choices = SMALL | {"stem": "patch", "skip": {"name": "projection", "layer_scale": 0.5}}
    flat, deep = (plan_of(ZSCORE, patch_size=(48, 16, 16), anisotropy=gap) for gap in (9, 1))
    plans = [plan_of(ZSCORE), flat, deep, plan_of(ZSCORE)]
    network = build_network(NetworkSpec.from_keywords(choices), plans[0], 0)
    picture = torch.randn(1, 1, 16, 16)
    expected = features(network, picture)[-1]
    for earlier, plan in pairwise(plans):
        network = handed_on(network, earlier, plan, choices)
        if plan.spatial_dims == 3:
            found = features(network, picture[:, :, None].repeat(1, 1, 48, 1, 1))[-1][:, :, 6]
        else:
            found = features(network, picture)[-1]
        torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_ct_windows_and_neighbours_carry_over_through_two_generations():
    windows = [(-125, 275), (-500, 500), (-200, 300)]
    plans = [
        plan_of(Intensity(method="window", window_hu=window), context=context)
        for window, context in zip(windows, (1, 2, 1), strict=True)
    ]
    hounsfield = torch.empty(2, 5, 16, 16).uniform_(-125, 275)
    inputs = [(hounsfield - low) / (high - low) for low, high in windows]
    first = build_network(NetworkSpec.from_keywords(SMALL), plans[0], 0)
    second = handed_on(first, plans[0], plans[1])
    third = handed_on(second, plans[1], plans[2])
    expected = features(first, inputs[0][:, 1:4])
    torch.testing.assert_close(features(second, inputs[1]), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(features(third, inputs[2][:, 1:4]), expected, atol=1e-4, rtol=1e-4)


def test_a_frozen_encoder_stays_as_saved_and_the_run_loads_without_the_file(
    protocol, narrow, pretraining, tmp_path
):
    file = shutil.copy(pretraining.encoders / "epoch005.safetensors", tmp_path)
    choices = ("init=pretrained", f"init.weights={file}", "init.freeze=true")
    run = segexp.fit(*protocol, *narrow, *choices, "trainer.validations=2")
    assert_equal(encoder_of(run), load_file(file))
    summary = run.read_summary()
    assert summary.parameters.frozen > 0
    assert dict(summary.pretraining) == {
        "epoch": 5,
        "images_seen": 640,
        "top1": read_kept(file).top1,
        "train_flops": None,
    }
    (tmp_path / "epoch005.safetensors").unlink()
    assert segexp.load_run(run.path).network.rescale.scale[0] == pytest.approx(1 / GREY_STD)


def test_the_encoder_learning_rate_scales_the_encoders_step_alone(protocol, narrow, pretraining):
    choices = ("init=pretrained", f"init.weights={pretraining.path}", "trainer.max_steps=1")
    full, tenth = (
        segexp.fit(*protocol, *narrow, *choices, f"init.encoder_lr_scale={scale}")
        for scale in (1, 0.1)
    )
    name = "levels.0.entry.0.weight"
    start = load_file(pretraining.kept_encoders()[-1])[name]
    moves = [encoder_of(run)[name] - start for run in (full, tenth)]
    assert moves[1].norm() / moves[0].norm() == pytest.approx(0.1, rel=0.02)
    heads = [
        network_weights(read_checkpoint(r.checkpoint))["head.conv.weight"] for r in (full, tenth)
    ]
    assert torch.equal(*heads)


def test_the_key_follows_the_weights_and_not_their_path(protocol, narrow, pretraining, tmp_path):
    def key(file):
        spec = configure(*protocol, *narrow, "init=pretrained", f"init.weights={file}")
        return prepare(spec).folder.path.name

    first, second = pretraining.kept_encoders()[:2]
    copy = tmp_path / "weights.safetensors"
    assert key(shutil.copy(first, copy)) == key(first)
    assert key(shutil.copy(second, copy)) != key(first)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("model.channels=8", r"levels.0.entry.0 \(4x3x3x3 there, 8x3x3x3 here\).*\n.*=\[4,8,16\]"),
        ("model.depth=4", r"levels.3.blocks.0.branch.0 \(absent there"),
        ("model.depth=2", r"levels.2.blocks.0.branch.0 \(16x8x3x3 there, absent here"),
        ("downsampling=avgpool", "trained with downsampling=maxpool"),
        ("model.activation=gelu", "trained with model.activation=relu"),
    ],
)
def test_weights_of_another_variant_are_refused(choice, message, protocol, narrow, pretraining):
    weights = f"init.weights={pretraining.path}"
    with pytest.raises(UserError, match=message):
        prepare(configure(*protocol, *narrow, "init=pretrained", weights, choice))


def test_files_that_are_not_encoders_are_refused(pretraining, tmp_path):
    (tmp_path / "cut").write_bytes(pretraining.kept_encoders()[0].read_bytes()[:-9])
    save_file({"weight": torch.ones(1)}, tmp_path / "foreign")
    faults = {
        tmp_path / "cut": "is damaged",
        tmp_path / "foreign": "not an encoder file",
        pretraining.checkpoint: "is a pretraining run",
        tmp_path / "absent": "Cannot read",
        tmp_path: "not a run folder",
    }
    for path, message in faults.items():
        with pytest.raises(UserError, match=message):
            load_pretrained(
                NetworkSpec.from_keywords({"init": PRETRAINED | {"weights": str(path)}})
            )


def test_a_run_gives_its_encoder_unless_it_trained_on_held_out_patients(
    protocol, narrow, segmentation
):
    choices = (*protocol, *narrow, "init=pretrained")
    job = prepare(configure(*choices, f"init.weights={segmentation.path}"))
    assert_equal(job.build_network().encoder.state_dict(), encoder_of(segmentation))
    assert job.pretrained.record.images_seen == 40
    with pytest.raises(UserError, match=r"trained on case\d+.* of the val split"):
        prepare(configure(*choices, f"init.weights={segmentation.path}", "data.fold=1"))


def test_a_preprocessed_copy_of_a_patient_is_the_same_patient(
    protocol, narrow, segmentation, tmp_path
):
    root = write_preprocessed(tmp_path / "npz", test=(), shape=(10, 32, 32))
    weights = ("init=pretrained", f"init.weights={segmentation.path}")
    with pytest.raises(UserError, match="of the val split"):
        prepare(configure(*protocol, *narrow, *weights, f"data.root={root}", "data.fold=1"))


def test_what_an_earlier_generation_trained_on_still_counts(
    protocol, narrow, segmentation, tmp_path
):
    patients = segmentation.read_summary().data.patients
    train, val = patients["train"], patients["val"]

    def choices(source, split):
        (tmp_path / "split.yaml").write_text(str(split))
        weights = (f"init.weights={source.path}", f"data.split={tmp_path / 'split.yaml'}")
        return (*protocol, *narrow, "init=pretrained", *weights)

    child = segexp.fit(*choices(segmentation, {"train": val[:1], "val": val[1:2]}))
    with pytest.raises(UserError, match=f"trained on {train[0]} of the test split"):
        prepare(configure(*choices(child, {"train": val[:1], "val": val[1:], "test": train[:1]})))
