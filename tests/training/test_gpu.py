"""The GPU path: guarded on tensors without data everywhere, and run where there is a GPU."""

import signal

import pytest
import torch

import segexp
from segexp.cli.compose import configure
from segexp.data.augment import Augmenter
from segexp.data.batches import ResidentWindows
from segexp.records.checkpoint import read_checkpoint
from segexp.records.tables import read_table
from segexp.runs.job import prepare
from segexp.training import segmentation
from segexp.training.callbacks.checkpoints import Checkpointer
from segexp.training.losses import build_loss, supervise
from segexp.training.muon import Muon

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("augment", ["default", "strong", "hidy"])
def test_a_step_never_reads_a_value_back_from_the_device(tiny, augment):
    """Meta tensors hold no values, so `.item()` or a data-dependent shape raises."""
    job, meta = prepare(configure(*tiny, f"augment={augment}")), torch.device("meta")
    data = segmentation.SliceDataModule(job)
    data.pinned, data.augmenter = False, Augmenter(job.spec.augment, job.dataset.plan, meta)
    data.windows = ResidentWindows(data.slices, data.augmenter.window_size, meta)
    network = job.build_network().to(meta, memory_format=torch.channels_last)
    kernels = [parameter for parameter in network.parameters() if parameter.ndim == 4]
    group = {"params": kernels, "lr": torch.zeros((), device=meta), "weight_decay": 0.1}

    images, targets = data.materialise(*(part.to(meta) for part in data.batch(0)))
    supervise(build_loss(job.spec.loss), network.outputs(images), targets).backward()
    optimiser = Muon([group], momentum=0.95)
    optimiser.step()

    assert len(optimiser.state) == len(kernels)
    assert all(parameter.grad.is_meta for parameter in network.parameters())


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
    monkeypatch.setattr(segmentation, "_RESIDENT_SHARE", 0)
    streamed = on_gpu(tiny, "streamed", "optim.lr=0.003")
    assert losses(streamed) == pytest.approx(losses(resident), rel=0.02)


@needs_gpu
@pytest.mark.parametrize("resumed_on", ["gpu", "cpu"])
def test_a_run_stopped_on_a_gpu_resumes_anywhere(tiny, monkeypatch, resumed_on):
    whole = on_gpu(tiny, "whole", "optim.lr=0.003")
    save = Checkpointer.on_train_batch_end

    def stop_midway(self, trainer, module, *rest):
        self.received = signal.SIGTERM if module.progress.steps_done == 15 else 0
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
