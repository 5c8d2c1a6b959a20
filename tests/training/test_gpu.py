"""The GPU path: guarded on tensors without data everywhere, and run where there is a GPU."""

import signal

import pytest
import torch

import segexp
from segexp.cli.compose import configure
from segexp.data.augment import Augmenter
from segexp.data.batches import PatchSampler, Slices
from segexp.data.cache import cached_cases
from segexp.data.windows import ResidentWindows
from segexp.records.checkpoint import read_checkpoint
from segexp.records.tables import read_table
from segexp.runs import fitting
from segexp.runs.job import prepare
from segexp.runs.tasks.segmentation import SegmentationTask
from segexp.training import graph_strategy
from segexp.training.callbacks.checkpoints import Checkpointer
from segexp.training.muon import Muon

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("augment", ["default", "strong", "hidy"])
def test_a_step_never_reads_a_value_back_from_the_device(tiny, augment):
    """Meta tensors hold no values, so `.item()` or a data-dependent shape raises."""
    job, meta = prepare(configure(*tiny, f"augment={augment}")), torch.device("meta")
    plan = job.dataset.plan
    slices = Slices(cached_cases(job.dataset, job.dataset.cases("train")))
    augmenter = Augmenter(job.spec.augment, plan, meta)
    windows = ResidentWindows(slices, augmenter.window_size, meta)
    (places,) = windows.sent(PatchSampler(slices, plan, 4, 0.5, 0).places(0)[None])
    images, targets = augmenter(windows.cut(places), augmenter.draw(0, 0, 4).to(meta))
    module = SegmentationTask(job).build_module().to(meta)
    module.batch_loss({"image": images, "label": targets, "target": targets}).backward()
    kernels = [parameter for parameter in module.parameters() if parameter.ndim == 4]
    optimiser = Muon([{"params": kernels, "weight_decay": 0.1}], torch.zeros((), device=meta), 0.85)
    optimiser.step()
    assert len(optimiser.state) == len(kernels)
    assert all(parameter.grad.is_meta for parameter in module.parameters())


@pytest.mark.parametrize(
    "choices",
    [
        ("optim.lr=0.005",),  # at the usual rate, a rounding error grows to the tolerance
        ("optim=sgd", "trainer.gradient_clip_val=0.1", "callbacks=ema", "model.dropout=0.1"),
    ],
)
def test_the_step_that_a_graph_captures_is_lightnings_own(tiny, monkeypatch, choices):
    """All of the graph's strategy but the capture itself, on the CPU."""
    options = (*tiny, *choices, "trainer.max_steps=12", "trainer.precision=fp32")
    usual = segexp.fit(*options, "output_dir=usual")
    monkeypatch.setattr(graph_strategy, "GraphedStep", lambda step, device: step)
    monkeypatch.setattr(fitting, "choose_strategy", lambda *_: graph_strategy.CudaGraphStrategy())
    replayed = segexp.fit(*options, "trainer.record_gradients=true", "output_dir=replayed")
    assert losses(replayed) == pytest.approx(losses(usual), rel=1e-3)
    ours, theirs = (read_checkpoint(run.checkpoint) for run in (replayed, usual))
    assert ours["global_step"] == 12
    assert type(ours["optimizer_states"][0]["param_groups"][0]["lr"]) is float
    head = "network.head.conv.weight"
    torch.testing.assert_close(
        ours["state_dict"][head], theirs["state_dict"][head], atol=5e-3, rtol=0
    )
    assert read_table(replayed.gradients)["gradient_rms"].iloc[-1] > 0


def on_gpu(tiny, name, *overrides):
    options = ("trainer.accelerator=gpu", "trainer.max_steps=30", f"output_dir={name}")
    return segexp.fit(*tiny, *options, *overrides)


def losses(run):
    return read_table(run.history)["loss"].tolist()


@needs_gpu
@pytest.mark.parametrize(
    "choices",
    [
        (),
        ("optim=sgd", "loss=hidy_dice", "augment=strong"),
        ("optim=adamw", "loss=focal", "model.uniform_layers=2", "trainer.record_gradients=true"),
    ],
)
def test_a_graph_trains_as_eager_steps_do(tiny, choices):
    choices = (*choices, "trainer.precision=fp32", "optim.lr=0.003")
    eager = on_gpu(tiny, "eager", *choices, "trainer.cuda_graphs=false")
    assert losses(on_gpu(tiny, "graph", *choices)) == pytest.approx(losses(eager), rel=0.02)
    assert losses(eager)[-1] < losses(eager)[0]


@needs_gpu
def test_data_too_large_for_the_gpu_are_streamed(tiny, monkeypatch):
    resident = on_gpu(tiny, "resident", "optim.lr=0.003")
    monkeypatch.setattr("segexp.data.windows._RESIDENT_SHARE", 0)
    streamed = on_gpu(tiny, "streamed", "optim.lr=0.003")
    assert losses(streamed) == pytest.approx(losses(resident), rel=0.02)


@needs_gpu
@pytest.mark.parametrize("resumed_on", ["gpu", "cpu"])
def test_a_run_stopped_on_a_gpu_resumes_anywhere(tiny, monkeypatch, resumed_on):
    whole = on_gpu(tiny, "whole", "optim.lr=0.003")
    save = Checkpointer.on_train_batch_end

    def stop_midway(self, trainer, module, *rest):
        self.received = signal.SIGTERM if trainer.global_step == 15 else 0
        save(self, trainer, module, *rest)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(Checkpointer, "on_train_batch_end", stop_midway)
        on_gpu(tiny, "parts", "optim.lr=0.003")
    parts = on_gpu(tiny, "parts", "optim.lr=0.003", f"trainer.accelerator={resumed_on}")
    assert losses(parts) == pytest.approx(losses(whole), rel=0.03)
    assert read_checkpoint(parts.checkpoint)["segexp"]["steps_done"] == 30


@needs_gpu
def test_gpu_and_cpu_predict_alike(trained_run, small_acdc):
    scan = small_acdc / "testing/patient006/patient006_frame01.nii.gz"
    gpu, cpu = (
        segexp.load_run(trained_run.path, accelerator=name).predict(scan) for name in ("gpu", "cpu")
    )
    assert cpu.any()
    assert (gpu != cpu).sum() < 0.02 * (cpu > 0).sum()
