"""Anyone's network, block, loss, optimiser, augmentation step or callback, by name alone."""

from itertools import islice
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.losses import TverskyLoss

import segexp
from segexp import UserError, train
from segexp.cli.compose import configure
from segexp.hardware import Hardware
from segexp.models.build import training_flops_per_patch
from segexp.records.checkpoint import read_checkpoint
from segexp.records.tables import read_table
from segexp.runs import fitting
from segexp.runs.job import prepare
from segexp.runs.run import run
from segexp.runs.tasks.segmentation import SegmentationTask
from segexp.runs.trial import first_batches
from segexp.studies.twins import refuse_twins
from segexp.training.callbacks.choice import build_callbacks
from segexp.training.losses import build_loss

ATTENTION = (
    "model=monai.networks.nets:AttentionUnet",
    "model.options={channels:[4,8,8],strides:[2,2]}",
)


@pytest.fixture(autouse=True)
def _ideas(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr("segexp.runs.results._draw", lambda *_, **__: None)


@pytest.fixture
def plain(tiny):
    """Without the U-Net's options."""
    return (*(one for one in tiny if not one.startswith("model.")), "trainer.max_steps=4")


def job_of(*overrides):
    return prepare(configure(*overrides))


def weights(folder):
    return read_checkpoint(folder.checkpoint)["state_dict"]


@pytest.mark.parametrize(
    ("choices", "tiled"),
    [
        (("model.architecture=ideas:Plain", "model.options.width=3"), False),
        (("model=ideas:SeveralOutputs",), False),
        (("model=ideas:Halved",), False),
        (("model=ideas:UnusedParameters", "trainer.record_gradients=true"), False),
        (("model=ideas:ReadsValues",), True),
        (("model=ideas:UsesView",), False),
        (("model=ideas:OneSize",), True),
        (("block=ideas:GroupsByView", "model.channels=4", "model.depth=2"), False),
        (ATTENTION, True),  # it has instance norms
        (
            ("block=ideas:Excited", "block.options.gain=2", "model.channels=4", "model.depth=2"),
            True,
        ),
    ],
)
def test_any_network_trains_scores_and_predicts(plain, small_acdc, choices, tiled):
    folder = segexp.fit(*plain, *choices)
    summary, segmenter = folder.read_summary(), segexp.load_run(folder.path)
    assert summary.train_flops > 0 and summary.status == "finished"
    assert segmenter.network.needs_sliding_window() == tiled
    scan = small_acdc / "testing/patient006/patient006_frame01.nii.gz"
    assert segmenter.predict(scan).ndim == 3


def test_flops_are_the_same_whether_or_not_a_network_reads_values(plain):
    jobs = [job_of(*plain, f"model=ideas:{name}") for name in ("Plain", "ReadsValues")]
    first, second = (training_flops_per_patch(j.build_network(), j.dataset.plan) for j in jobs)
    assert first == second > 0


def test_a_foreign_network_keeps_its_own_start_unless_init_is_given(plain):
    def first_bias(*choices):
        return job_of(*plain, "model=ideas:Plain", *choices).build_network().body.first.bias[0]

    assert (first_bias(), first_bias("init=he_fan_out")) == (0.25, 0)
    unused = job_of(*plain, "model.architecture=ideas:Plain").unused_options
    assert {"stem", "lateral", "model.deep_supervision", "init.heads"} <= set(unused)


def test_a_blocks_fixed_and_zero_kernels_survive_init(tiny):
    blur, fade_in = job_of(*tiny, "block=ideas:Blurs").build_network().decoder[0].blocks[0].branch
    assert (blur.weight == 0.5).all() and not fade_in.weight.any()


def test_a_blocks_annotations_may_name_what_only_a_type_checker_imports(tiny):
    network = job_of(*tiny, "block=ideas:Annotated").build_network()
    assert network.decoder[0].blocks[0].branch.kernel_size == (5, 5)


def test_of_outputs_of_one_size_the_deepest_is_the_prediction(plain):
    options = "model.options={features:[4,4,4,4,4,4],deep_supervision:true}"
    network = job_of(*plain, "model=monai.networks.nets:BasicUNetPlusPlus", options).build_network()
    images = torch.randn(1, 3, 48, 48)
    with torch.inference_mode():
        torch.testing.assert_close(network.eval()(images), network.body(images)[-1])


def test_torchvisions_steps_do_not_clamp_z_scores(tiny):
    jitter = ("augment=torchvision.transforms.v2:ColorJitter", "augment.options.brightness=0.01")
    usual, ours = (next(first_batches(job_of(*tiny, *more)))["image"] for more in ((), jitter))
    assert usual.min() < -0.5 and 0 < (ours - usual).abs().max() < 0.15


def test_muon_finds_the_head_by_what_it_does_and_not_by_its_name_or_place(plain):
    module = SegmentationTask(job_of(*plain, "model=ideas:Plain")).build_module()
    (group,) = (one for one in module.build_optimizer().param_groups if one["orthogonal"])
    assert any(weight is module.network.body.low.weight for weight in group["params"])
    assert len(group["params"]) == 1


@pytest.mark.parametrize(
    ("choices", "obstacle"),
    [
        (("model=ideas:Plain", "loss=monai.losses:TverskyLoss", "callbacks=ema"), None),
        (("model=ideas:ReadsValues",), "reads values back"),
        (("model=ideas:DrawsOnTheHost",), "draws on the host"),
        (("callbacks=ideas:Counts",), "the callback Counts"),
        (("trainer.accumulate_grad_batches=2",), "accumulates"),
    ],
)
def test_a_run_that_no_graph_can_replay_says_so(plain, monkeypatch, choices, obstacle):
    task, warned = SegmentationTask(job_of(*plain, *choices)), []
    monkeypatch.setattr(fitting.log, "warning", lambda text, cause: warned.append(cause))
    monkeypatch.setattr(fitting, "CudaGraphStrategy", lambda device: "graph")
    chosen = build_callbacks(task.job.spec.callbacks, torch.device("cpu"))
    gpu = Hardware(torch.device("cuda"), bf16=True)
    strategy = fitting.choose_strategy(task, task.build_module(), chosen, gpu)
    assert (strategy, len(warned)) == (("auto", 1) if obstacle else ("graph", 0))
    assert not obstacle or obstacle in warned[0]


@pytest.mark.parametrize(
    ("choices", "reference"),
    [
        (
            ("loss=monai.losses:TverskyLoss", "loss.options.alpha=0.3"),
            lambda x, y: TverskyLoss(softmax=True, to_onehot_y=True, alpha=0.3)(x, y[:, None]),
        ),
        (
            ("loss.name=monai.losses:TverskyLoss", "loss.options.to_onehot_y=true"),
            lambda x, y: TverskyLoss(softmax=True, to_onehot_y=True)(x, y[:, None]),
        ),
        (("loss=torch.nn:CrossEntropyLoss", "loss.options.reduction=none"), F.cross_entropy),
        (("loss=ideas:by_index",), lambda x, y: F.cross_entropy(x, y) / 4),
    ],
)
def test_a_loss_gets_what_it_expects(choices, reference):
    logits, labels = torch.randn(2, 4, 9, 11), torch.randint(4, (2, 9, 11))
    loss = build_loss(configure(*choices).loss)
    targets = F.one_hot(labels, 4).movedim(-1, 1).float()
    torch.testing.assert_close(loss(logits, targets), reference(logits, labels))


def test_a_foreign_optimiser_gets_the_recipes_decay_decoupled(tiny):
    common = (*tiny, "trainer.max_steps=3", "optim.weight_decay=0.5", "trainer.precision=fp32")
    ours = segexp.fit(*common, "optim=adamw", "optim.lr=1e-3")
    theirs = segexp.fit(*common, "optim=torch.optim:Adam", "optim.lr=1e-3")
    name = "network.encoder.levels.1.blocks.0.branch.0.weight"
    torch.testing.assert_close(weights(ours)[name], weights(theirs)[name], atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("choices", "moved"),
    [
        (("augment=ideas:shifted", "augment.options.most=1"), lambda x: x.roll(1, -1)),
        (
            (
                "augment=monai.transforms:Flipd",
                "augment.options={keys:[image,label],spatial_axis:1}",
            ),
            lambda x: x.flip(-1),
        ),
        (
            ("augment.name=torchvision.transforms.v2:RandomVerticalFlip", "augment.options.p=1"),
            lambda x: x.flip(-2),
        ),
    ],
)
def test_an_augmentation_step_follows_the_default_ones_and_moves_the_labels(tiny, choices, moved):
    usual, ours = (next(first_batches(job_of(*tiny, *more))) for more in ((), choices))
    for key in ("image", "target"):
        torch.testing.assert_close(ours[key], moved(usual[key]))


class Interrupted(Exception):
    pass


@pytest.mark.parametrize(
    "choices",
    [
        ("callbacks=ideas:Counts", "augment=ideas:shifted", "trainer.accumulate_grad_batches=3"),
        ("callbacks=ema", "trainer.gradient_clip_val=0.5", "trainer.validations=3"),
    ],
)
def test_a_run_with_such_parts_resumes_exactly_from_any_step(tiny, monkeypatch, choices):
    """Each sitting takes one step, so resumes fall on validations and on the ends of epochs."""
    options = (*tiny, *choices, "trainer.max_steps=9", "trainer.checkpoint_seconds=0")
    whole, job = segexp.fit(*options, "output_dir=whole"), job_of(*options)
    save = fitting.AtomicCheckpointIO.save_checkpoint

    def save_and_stop(self, checkpoint, *rest, **more):
        save(self, checkpoint, *rest, **more)
        raise Interrupted

    with monkeypatch.context() as patched:
        patched.setattr(fitting.AtomicCheckpointIO, "save_checkpoint", save_and_stop)
        for _ in range(9):
            with pytest.raises(Interrupted):
                run(job)
    assert run(job).steps == 9
    torch.testing.assert_close(weights(job.folder), weights(whole), rtol=0, atol=0)
    ours, theirs = (read_table(f.history).drop(columns="seconds") for f in (job.folder, whole))
    assert ours.equals(theirs)
    if "callbacks=ideas:Counts" in choices:
        assert (weights(whole)["network.head.conv.bias"] == 9).all()


def test_stock_callbacks_have_their_effect_on_the_command_line(tiny):
    options = "callbacks.options={monitor:val/mean_dice,min_delta:1,patience:1,mode:max}"
    stop = ("callbacks=pytorch_lightning.callbacks:EarlyStopping", options)
    summary = segexp.fit(
        *tiny, *stop, "trainer.max_steps=40", "trainer.validations=10"
    ).read_summary()
    assert (summary.steps, summary.status) == (8, "finished")
    plain, averaged = (
        segexp.fit(*tiny, "trainer.max_steps=5", c) for c in ("seed=0", "callbacks=ema")
    )
    name = "network.head.conv.weight"
    trained = weights(plain)[name]
    assert not torch.equal(weights(averaged)[name], trained)
    assert read_table(plain.history)["loss"].equals(read_table(averaged.history)["loss"])


def test_equal_arithmetic_gives_the_larger_network_fewer_steps(tiny):
    jobs = [job_of(*tiny, "trainer.max_pflop=1e-4", f"model.width={width}") for width in (1, 3)]
    for job in jobs:
        step = job.samples_per_step * training_flops_per_patch(
            job.build_network(), job.dataset.plan
        )
        assert 1e11 - step < job.steps * step <= 1e11
    assert jobs[0].steps > 2 * jobs[1].steps


@pytest.mark.parametrize("choice", ["init=glorot", "skip=projection", "model.channels=16"])
def test_every_variant_starts_at_the_same_logits(tiny, choice):
    images = torch.randn(2, 3, 48, 48)
    usual, ours = (
        SegmentationTask(job_of(*tiny, *c)).build_module()(images) for c in ((), [choice])
    )
    assert torch.equal(ours, usual)
    patches = torch.cat([batch["target"] for batch in islice(first_batches(job_of(*tiny)), 40)])
    torch.testing.assert_close(
        ours.softmax(1)[0, :, 5, 7], patches.mean((0, 2, 3)), atol=0.02, rtol=0
    )


def test_lesions_of_two_pixels_are_learned_from_that_start():
    """From a start at even 10%, every channel turns to the background and stays there."""
    rng = np.random.default_rng(0)
    for case in range(5):
        labels = np.zeros((256, 256, 2), np.uint8)
        for x, y, z in rng.integers((8, 8, 0), (248, 248, 2), (8, 3)):
            labels[x : x + 2, y, z] = 1
        image = rng.normal(200, 8, labels.shape) + 400 * labels.astype(float)
        for folder, array in (("images", image), ("labels", labels)):
            Path(folder).mkdir(exist_ok=True)
            nib.save(nib.Nifti1Image(array, np.diag([1, 1, 5, 1])), f"{folder}/c{case}.nii.gz")
    small = ("model.depth=2", "model.channels=8", "data.patch_size=96", "logger=none")
    run = segexp.fit("data=folder", "data.root=.", *small, "trainer.max_steps=250", "optim.lr=0.03")
    assert run.read_summary().scores["val"].mean_dice > 0.9


@pytest.mark.parametrize(
    ("common", "first", "second", "are_twins"),
    [
        ((), "augment.flips=safe", "augment.flips=always", True),
        (("data.patch_size=whole",), "data.foreground_share=0", "data.foreground_share=0.9", True),
        (("data.context=0",), "augment.reverse_slices=false", "augment.reverse_slices=true", True),
        (
            ("optim.weight_decay=0", "optim.schedule=linear", "optim.hold=0"),
            "optim=adam",
            "optim=adamw",
            True,
        ),
        ((), "augment.reverse_slices=false", "augment.reverse_slices=true", False),
        ((), "augment.blur=0", "augment.blur=0.03", False),
        ((), "optim.hold=0", "optim.hold=0.5", False),
        ((), "optim.weight_decay=0", "optim.weight_decay=1e-4", False),
        ((), "callbacks=none", "callbacks=ema", False),
    ],
)
def test_twins_are_told_by_what_they_do(tiny, common, first, second, are_twins):
    jobs = [job_of(*tiny, *common, choice) for choice in (first, second)]
    if are_twins:
        with pytest.raises(UserError, match="come to the same thing"):
            refuse_twins(jobs)
    else:
        assert refuse_twins(jobs) is None


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ("+model._target_=monai.networks.nets.UNet", "model.architecture=monai.networks.nets:UNet"),
        ("loss._target_=monai.losses.DiceLoss", "loss.name=monai.losses:DiceLoss"),
        ("--config-dir own loss=hydra", "loss.name=monai.losses:DiceLoss"),
        ("model=ideas:Missing", "Cannot import ideas:Missing"),
        ("model=os:system", "must be a subclass"),
        ("model=monai.networks.nets:AttentionUnet", "'channels' and 'strides'"),
        ("model=ideas:one_output", "logits of shape [batch, 4,"),
        ("model=ideas:OneSize data.patch_size=96", "ideas.py, line"),
        ("model=ideas:Plain skip=repeat", "'skip' has no effect on ideas:Plain"),
        ("block=ideas:Shrinks", "fails on a 48 x 48 patch"),
        ("block=ideas:Excited block.options.gian=2", "gian"),
        ("loss=ideas:upside_down", "no lower for right logits"),
        ("loss=ideas:dice_of_probabilities", "expects probabilities"),
        ("model=ideas:EndsInSoftmax", "Leave out its last softmax"),
        ("loss.options.alpha=1", "loss.options has no effect"),
        ("optim=torch.optim:Adam optim.momentum=0.5", "Use optim.options"),
        ("augment=ideas:images_only", "takes a batch's images and targets"),
        ("augment=monai.transforms:RandFlip", "Use monai.transforms:RandFlipd"),
        ("callbacks=ideas:Plain", "must be a subclass"),
        ("data.batch_size=100000", "data.batch_size"),
        ("data.patch_size=2048 data.batch_size=64", "data.patch_size"),
        ("trainer.validations=1000000000", "trainer.validations"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_is_written(plain, capsys, choices, message):
    Path("own/loss").mkdir(parents=True)
    Path("own/loss/hydra.yaml").write_text("_target_: monai.losses.DiceLoss\nsoftmax: true\n")
    assert train.main([*plain, *choices.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("outputs").exists()
