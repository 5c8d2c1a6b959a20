"""Segmentation's LightningDataModule and LightningModule."""

from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from segexp.data.augment import Augmenter
from segexp.data.batches import PatchSampler, ResidentWindows, Slices, StreamedWindows
from segexp.data.cache import cached_cases
from segexp.hardware import Hardware
from segexp.models.network import Network
from segexp.runs.job import Job
from segexp.training.losses import build_loss, supervise
from segexp.training.module import StepModule

_RESIDENT_SHARE = 0.25  # of the GPU's free memory


class SliceDataModule(pl.LightningDataModule):
    """Training patches. The host picks them, and `materialise` makes them on the device."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, dataset = job, job.dataset
        self.slices = Slices(cached_cases(dataset, dataset.cases("train")))
        share, seed = job.spec.data.foreground_share, job.spec.seed
        self.sampler = PatchSampler(self.slices, dataset.plan, dataset.batch_size, share, seed)

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.place_on(self.trainer.strategy.root_device)

    def place_on(self, device: torch.device) -> None:
        self.pinned = device.type == "cuda"
        self.augmenter = Augmenter(self.job.spec.augment, self.job.dataset.plan, device)
        size = self.augmenter.window_size
        canvas_bytes = 2 * torch.Size(ResidentWindows.canvas_shape(self.slices)).numel()
        fits = self.pinned and canvas_bytes < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
        self.windows = (
            ResidentWindows(self.slices, size, device)
            if fits
            else StreamedWindows(self.slices, size)
        )

    def train_dataloader(self) -> Iterator[tuple[Tensor, ...]]:
        assert self.trainer is not None
        module: Any = self.trainer.lightning_module
        # Every rank draws the whole batch and keeps its share, so devices change no sample.
        share = slice(self.trainer.global_rank, None, self.trainer.world_size)
        return (
            self.batch(step, share) for step in range(module.progress.steps_done, self.job.steps)
        )

    def batch(self, step: int, share: slice = slice(None)) -> tuple[Tensor, ...]:
        places = self.sampler.places(step)
        draws = self.augmenter.draw(self.job.spec.seed, step, len(places))
        parts = (self.windows.on_host(places[share]), draws[share])
        return tuple(part.pin_memory() for part in parts) if self.pinned else parts

    def materialise(self, windows: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        return self.augmenter(self.windows.on_device(windows), draws)


class Segmentation(StepModule):
    network: Network

    def __init__(self, job: Job, data: SliceDataModule, hardware: Hardware) -> None:
        steps_per_epoch = len(data.slices) / job.dataset.batch_size
        super().__init__(job.build_network(), job.spec, job.steps, steps_per_epoch, hardware)
        self.job, self.materialise, self.loss = job, data.materialise, build_loss(job.spec.loss)

    def batch_loss(self, *batch: Tensor) -> Tensor:
        images, targets = self.materialise(*batch)
        with self.hardware.autocast():
            outputs = self.network.outputs(images)
        return supervise(self.loss, outputs, targets)

    def checkpoint_record(self) -> dict[str, Any]:
        dataset = self.job.dataset
        return super().checkpoint_record() | {
            "plan": dataset.plan.model_dump(mode="json"),
            # Hashes, so that reuse of these weights can be checked for leaks without any names.
            "train_scans": self.job.train_scans,
        }
