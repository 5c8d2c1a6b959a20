import math

import numpy as np
import pytest
import torch
from monai.losses import DiceLoss

import segexp
from segexp.cli.compose import configure
from segexp.data.augment import Augmenter, Draw
from segexp.models.build import count_parameters
from segexp.records.tables import read_table
from segexp.runs.job import prepare
from segexp.training.losses import build_loss

pytestmark = pytest.mark.usefixtures("no_figures")

# All that differs from the specs' plain defaults. A value from the default recipe would show here.
SNAPSHOT = {
    "model": {"channels": 64},
    "stem": {"name": "conv"},
    "optim": {"name": "sgd", "lr": 0.05, "weight_decay": 1e-4, "momentum": 0.9, "schedule": "poly"},
    "trainer": {"max_epochs": 150},
    "data": {
        "name": "synapse",
        "class_order": "transunet",
        "train_patients": 12,
        "resize": [112, 112],
        "patch_size": "whole",
        "rare_share": 0,
        "class_share": 0,
        "repeat_channels": 3,
        "batch_size": 24,
    },
    "augment": {
        "flips": "always",
        "quarter_turns": True,
        "rotation_degrees": 20,
        "turn_or_rotate": True,
    },
    "loss": {"name": "hidy_dice_batch"},
    "scoring": {"largest_component": False, "protocols": ["grid"]},
}


def assert_scored(run):
    summary, cases = run.read_summary(), read_table(run.cases)
    assert summary.status != "diverged" and summary.steps == 2 and summary.train_flops > 0
    assert len(cases) == 4 * 8 and cases[cases["empty"] != "both"].dice.between(0, 1).all()
    scores = summary.scores["val"]
    tabled = (scores.pixel.accuracy, scores.pixel.auc, scores.pixel.average_precision)
    on_grid = [scores.protocols["grid"][f"mean_{name}"] for name in ("dice", "iou", "hd95_mm")]
    assert all(map(math.isfinite, [*tabled, *on_grid]))


def test_the_protocol_inherits_none_of_the_default_recipe():
    spec = configure("experiment=hidy2023")
    resolved = spec.model_dump(mode="json", exclude_defaults=True, exclude={"variant", "axes"})
    assert resolved == SNAPSHOT
    assert (spec.model.depth, spec.model.norm) == (5, "batch")


def test_the_loss_sums_over_the_batch_so_that_empty_slices_do_not_reward_a_collapse():
    ours, by_slice = (
        build_loss(configure("experiment=hidy2023", *choice).loss)
        for choice in ([], ["loss=hidy_dice"])
    )
    labels = torch.zeros(8, 6, 6, dtype=torch.long)
    labels[range(4), 0, 0] = torch.arange(1, 5)
    targets = torch.nn.functional.one_hot(labels).movedim(-1, 1).float()
    logits = torch.randn(targets.shape, generator=torch.Generator().manual_seed(0))
    monai = DiceLoss(softmax=True, squared_pred=True, batch=True)
    torch.testing.assert_close(ours(logits, targets), monai(logits, targets))
    logits[:, 0] = 50
    assert by_slice(logits, targets) < 0.11 and ours(logits, targets) > 0.79


def test_slices_are_turned_and_flipped_or_rotated_or_left_as_in_swin_unet(protocol):
    job = prepare(configure("experiment=hidy2023", protocol[1]))
    draws = Augmenter(job.spec.augment, job.dataset.plan, torch.device("cpu")).draw(0, 0, 8000)
    matrices = draws[:, len(Draw) : len(Draw) + 4].reshape(-1, 2, 2).numpy()
    angles = np.degrees(np.arctan2(matrices[:, 1, 0], matrices[:, 0, 0])).round(3)
    flipped = np.linalg.det(matrices) < 0
    quarters = [np.mean(flipped & (angles % 360 == turn)) for turn in (0, 90, 180, 270)]
    assert quarters == pytest.approx([1 / 8] * 4, abs=0.015) and not (angles[flipped] % 90).any()
    assert np.mean(~flipped & (angles == 0)) == pytest.approx(1 / 4, abs=0.015)
    assert 19 < np.abs(angles[~flipped]).max() <= 20


def test_twelve_cases_train_and_four_validate_for_150_epochs(protocol):
    job = prepare(configure("experiment=hidy2023", protocol[1]))
    patients = job.dataset.split.patients
    assert [int(name[4:]) for name in patients["val"]] == [21, 26, 27, 34]
    assert len(patients["train"]) == 12
    assert len(job.dataset.plan.classes) == 8
    assert job.steps == 150 * 12 * 6 / 24

    def block(before, after):
        return 9 * before * after + 9 * after * after + 4 * after

    stem, head = 9 * 3 * 64 + 2 * 64, 64 * 9 + 9
    down = block(64, 64) + sum(block(c, 2 * c) for c in (64, 128, 256, 512))
    up = sum(4 * 2 * c * c + c + block(2 * c, c) for c in (64, 128, 256, 512))
    assert count_parameters(job.build_network())["trainable"] == stem + down + up + head


def test_the_protocol_runs_on_all_of_acdc(protocol, narrow, small_acdc):
    run = segexp.fit(*protocol, *narrow, "data=acdc", f"data.root={small_acdc}")
    assert configure("experiment=hidy2023", "data=acdc").data.train_patients is None
    assert list(run.read_summary().scores["val"].per_class) == ["rv", "myo", "lv"]


@pytest.mark.parametrize(
    "row",
    [
        *(f"init={name}" for name in ("he_fan_out", "he_fan_in", "glorot", "orthogonal")),
        *("init=pretrained", "downsampling=conv", "downsampling=conv_channel"),
    ],
)
def test_each_row_of_tables_1_and_2_is_scored(row, protocol, narrow, pretraining):
    weights = [f"init.weights={pretraining.path}"] if row == "init=pretrained" else []
    assert_scored(segexp.fit(*protocol, *narrow, row, *weights))


@pytest.mark.parametrize(
    "choices",
    [
        "model=resnet50_unet model.encoder=resnet10t model.channels=4",
        "model=resnet50_attention_unet model.encoder=test_resnet model.channels=4 optim=muon",
        "model=dynunet model.channels=4 optim=muon",
        "model=segresnet model.channels=8 optim=muon",
        "model=swin_unetr model.channels=12 optim=muon",
    ],
)
def test_a_narrow_form_of_each_model_is_scored(choices, protocol):
    """benchmarks/hidy.py does this at full size."""
    assert_scored(segexp.fit(*protocol, *choices.split()))
