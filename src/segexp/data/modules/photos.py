"""Pretraining's LightningDataModule: batches of images, streamed from their files."""

import gc
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from segexp.data.batches import batch_members
from segexp.data.modules.stream import Batches, StreamDataModule
from segexp.data.photos.folders import CROP_DRAWS, Photos, PhotoSet, centre_crop, random_crop
from segexp.data.scans import usable_cores
from segexp.errors import UserError
from segexp.seeds import random_stream
from segexp.specs.pretrain import PhotoSpec

Batch = tuple[Tensor, Tensor]  # uint8 images (batch, rows, columns, 3), and their classes
_MOST_WORKERS = 16


class PhotoDataModule(StreamDataModule):
    """A step's images depend on the seed and the step alone."""

    def __init__(self, photos: PhotoSet, spec: PhotoSpec, size: int, seed: int = 0) -> None:
        super().__init__(len(photos.train), spec.batch_size)
        self.photos, self.spec, self.size, self.seed = photos, spec, size, seed
        self.waited_seconds = 0.0  # for training batches

    def batches_from(self, position: int) -> Generator[Batch, None, None]:
        load = partial(
            training_batch, self.photos.train, self.spec, self.size, self.seed, self.share
        )
        asked = time.perf_counter()
        for batch in self._loaded(load, range(position, sys.maxsize)):
            self.waited_seconds += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def val_dataloader(self) -> Batches:
        """Over all ranks, each image exactly once."""
        own, count = range(len(self.photos.val))[self.share], self.batch_size
        parts = [own[start : start + count] for start in range(0, len(own), count)]
        load = partial(validation_batch, self.photos.val, self.size)
        return Batches(len(parts), partial(self._loaded, load, parts))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"waited_seconds": self.waited_seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.waited_seconds = state_dict["waited_seconds"]

    def _loaded(self, load: Callable[[Any], Batch], keys: Sequence[Any]) -> Iterator[Batch]:
        on_gpu = self.device.type == "cuda"
        spare = max(usable_cores() // (self.trainer.num_devices if self.trainer else 1) - 1, 0)
        usual = min(spare, _MOST_WORKERS if on_gpu else 1)
        workers = usual if self.spec.workers is None else self.spec.workers
        loader = DataLoader(
            _Loaded(load),
            batch_size=None,
            sampler=keys,
            num_workers=min(workers, len(keys)),
            worker_init_fn=_detach_worker,
            generator=torch.Generator(),  # or starting it would draw from dropout's
        )
        for batch in loader:
            if isinstance(batch, UserError):
                raise batch
            images, labels = batch
            yield (images.pin_memory(), labels.pin_memory()) if on_gpu else (images, labels)


def training_batch(
    photos: Photos, spec: PhotoSpec, size: int, seed: int, share: slice, step: int
) -> Batch:
    chosen = batch_members(seed, len(photos), spec.batch_size, step)[share]
    draws = random_stream(seed, "augment", step).random((spec.batch_size, CROP_DRAWS))
    crops = [
        random_crop(photos.path(index), size, spec.smallest_crop, numbers)
        for index, numbers in zip(chosen, draws[share], strict=True)
    ]
    return torch.from_numpy(np.stack(crops)), torch.from_numpy(photos.labels[chosen])


def validation_batch(photos: Photos, size: int, chosen: range) -> Batch:
    crops = [centre_crop(photos.path(index), size) for index in chosen]
    return torch.from_numpy(np.stack(crops)), torch.from_numpy(photos.labels[chosen])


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
    if hasattr(os, "setpgrp"):  # not on Windows
        os.setpgrp()  # dying of the group's SIGTERM would end the run before its checkpoint
