"""Pretraining's LightningDataModule: batches of images, streamed from their files."""

import gc
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from segexp.data.batches import batch_members
from segexp.data.photos.folders import CROP_DRAWS, centre_crop, random_crop
from segexp.data.scans import usable_cores
from segexp.errors import UserError
from segexp.runs.pretraining import PretrainingJob
from segexp.seeds import random_stream

Batch = tuple[Tensor, Tensor]  # uint8 images (batch, rows, columns, 3), and their classes
_MOST_WORKERS = 16


class PhotoBatches:
    """One rank's share of each batch. A step's images depend on the seed and the step alone."""

    def __init__(self, job: PretrainingJob, rank: int = 0, world_size: int = 1) -> None:
        self.photos, self.spec, self.size = job.photos, job.spec, job.size
        self.share = slice(rank, None, world_size)

    def training(self, step: int) -> Batch:
        photos, data, seed = self.photos.train, self.spec.data, self.spec.seed
        chosen = batch_members(seed, len(photos), data.batch_size, step)[self.share]
        draws = random_stream(seed, "augment", step).random((data.batch_size, CROP_DRAWS))
        crops = [
            random_crop(photos.path(index), self.size, data.smallest_crop, numbers)
            for index, numbers in zip(chosen, draws[self.share], strict=True)
        ]
        return torch.from_numpy(np.stack(crops)), torch.from_numpy(photos.labels[chosen])

    def validation_parts(self) -> list[range]:
        """Over all ranks, each image exactly once."""
        own, count = range(len(self.photos.val))[self.share], self.spec.data.batch_size
        return [own[start : start + count] for start in range(0, len(own), count)]

    def validation(self, chosen: range) -> Batch:
        photos = self.photos.val
        crops = [centre_crop(photos.path(index), self.size) for index in chosen]
        return torch.from_numpy(np.stack(crops)), torch.from_numpy(photos.labels[chosen])


class PhotoDataModule(pl.LightningDataModule):
    def __init__(self, job: PretrainingJob) -> None:
        super().__init__()
        self.job = job
        self.waited_seconds = 0.0  # for training batches
        # Left to the garbage collector, a run that ends early waits 5 s for each worker.
        self.cleanup = ExitStack()

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        spec = self.job.spec
        self.batches = PhotoBatches(self.job, self.trainer.global_rank, self.trainer.world_size)
        self.on_gpu = self.trainer.strategy.root_device.type == "cuda"
        spare = max(usable_cores() // spec.trainer.devices - 1, 0)
        usual = min(spare, _MOST_WORKERS if self.on_gpu else 1)
        self.workers = usual if spec.data.workers is None else spec.data.workers

    def train_dataloader(self) -> Iterator[Batch]:
        assert self.trainer is not None
        module: Any = self.trainer.lightning_module
        steps = range(module.progress.steps_done, self.job.steps)
        return self.cleanup.enter_context(closing(self._timed(steps)))

    def _timed(self, steps: range) -> Generator[Batch, None, None]:
        asked = time.perf_counter()
        for batch in self._stream(self.batches.training, steps):
            self.waited_seconds += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def validation_batches(self) -> Iterator[Batch]:
        return self._stream(self.batches.validation, self.batches.validation_parts())

    def _stream(self, load: Callable[[Any], Batch], keys: Sequence[Any]) -> Iterator[Batch]:
        loader = DataLoader(
            _Loaded(load),
            batch_size=None,
            sampler=keys,
            num_workers=min(self.workers, len(keys)),
            worker_init_fn=_detach_worker,
            generator=torch.Generator(),  # or starting it would draw from dropout's
        )
        for batch in loader:
            if isinstance(batch, UserError):
                raise batch
            images, labels = batch
            yield (images.pin_memory(), labels.pin_memory()) if self.on_gpu else (images, labels)


class _Loaded(Dataset):
    def __init__(self, load: Callable[[Any], Batch]) -> None:
        self.load = load

    def __getitem__(self, key: Any) -> Batch | UserError:
        try:
            return self.load(key)
        except UserError as error:
            return error  # raised in a worker, its message would become a traceback


def _detach_worker(worker: int) -> None:
    gc.freeze()  # a forked process cannot free the CUDA tensors that it inherits
    os.setpgrp()  # dying of the group's SIGTERM would end the run before its checkpoint
