"""Pretraining's LightningDataModule: batches of images, from their files or from the GPU."""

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
from segexp.data.photos.resident import ResidentPhotos, kept_side, squares
from segexp.data.scans import usable_cores
from segexp.data.windows import sent
from segexp.errors import UserError
from segexp.seeds import random_stream
from segexp.specs.pretrain import PhotoSpec

Batch = tuple[Tensor, Tensor]  # uint8 images (batch, rows, columns, 3), and their classes
_MOST_WORKERS = 16
_RESIDENT_SHARE = 0.25  # of all the GPU's memory, so that a resumed run makes the same choice
_DECODED_AT_ONCE = 256


class PhotoDataModule(StreamDataModule):
    """A step's images depend on the seed and the step alone."""

    def __init__(self, photos: PhotoSet, spec: PhotoSpec, size: int, seed: int = 0) -> None:
        super().__init__(len(photos.train), spec.batch_size)
        self.photos, self.spec, self.size, self.seed = photos, spec, size, seed
        self.waited_seconds = 0.0  # for training batches
        self._resident_validation: list[Batch] = []

    def batches_from(self, position: int) -> Generator[Batch]:
        asked = time.perf_counter()
        for batch in self._training_batches(range(position, sys.maxsize)):
            self.waited_seconds += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def val_dataloader(self) -> Batches:
        """Over all ranks, each image exactly once."""
        parts = _in_parts(range(len(self.photos.val))[self.share], self.batch_size)
        return Batches(len(parts), partial(self._validation_batches, parts))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"waited_seconds": self.waited_seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.waited_seconds = state_dict["waited_seconds"]

    def _training_batches(self, steps: range) -> Iterator[Batch]:
        photos, spec = self.photos.train, self.spec
        side = kept_side(photos, self.size, spec.smallest_crop)
        if not self._has_room(3 * (len(photos) * side**2 + len(self.photos.val) * self.size**2)):
            load = partial(training_batch, photos, spec, self.size, self.seed, self.share)
            yield from self._loaded(load, steps)
            return
        parts = _in_parts(range(len(photos)), _DECODED_AT_ONCE)
        decoded = self._loaded(partial(squares, photos, side), parts)
        resident = ResidentPhotos(decoded, len(photos), side, self.device)
        for step in steps:
            chosen, draws = _choices(photos, spec, self.seed, self.share, step)
            crops = resident.random_crops(chosen, self.size, spec.smallest_crop, draws)
            yield crops, sent(torch.from_numpy(photos.labels[chosen]), self.device)

    def _validation_batches(self, parts: Sequence[range]) -> Iterator[Batch]:
        batches = self._loaded(partial(validation_batch, self.photos.val, self.size), parts)
        if not self._has_room(3 * len(self.photos.val) * self.size**2):
            return batches
        if not self._resident_validation:
            self._resident_validation = [(x.to(self.device), y.to(self.device)) for x, y in batches]
        return iter(self._resident_validation)

    def _has_room(self, size_bytes: int) -> bool:
        """A GPU outruns any number of decoding processes, where a CPU does not outrun one."""
        if self.device.type != "cuda":
            return False
        return size_bytes < _RESIDENT_SHARE * torch.cuda.mem_get_info(self.device)[1]

    def _loaded(self, load: Callable[[Any], Batch], keys: Sequence[Any]) -> Iterator[Batch]:
        on_gpu = self.device.type == "cuda"
        spare = max(usable_cores() // (self.trainer.num_devices if self.trainer else 1) - 1, 0)
        usual = min(spare, _MOST_WORKERS if on_gpu else 1)
        workers = min(usual if self.spec.workers is None else self.spec.workers, len(keys))
        loader = DataLoader(
            _Loaded(load),
            batch_size=None,
            sampler=keys,
            num_workers=workers,
            # Otherwise each would import torch, and the user's script, again.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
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
    chosen, draws = _choices(photos, spec, seed, share, step)
    crops = [
        random_crop(photos.path(index), size, spec.smallest_crop, numbers)
        for index, numbers in zip(chosen, draws, strict=True)
    ]
    return torch.from_numpy(np.stack(crops)), torch.from_numpy(photos.labels[chosen])


def validation_batch(photos: Photos, size: int, chosen: range) -> Batch:
    crops = [centre_crop(photos.path(index), size) for index in chosen]
    return torch.from_numpy(np.stack(crops)), torch.from_numpy(photos.labels[chosen])


def _choices(
    photos: Photos, spec: PhotoSpec, seed: int, share: slice, step: int
) -> tuple[np.ndarray, np.ndarray]:
    """A step's images, and the numbers that decide their crops."""
    draws = random_stream(seed, "augment", step).random((spec.batch_size, CROP_DRAWS))
    return batch_members(seed, len(photos), spec.batch_size, step)[share], draws[share]


def _in_parts(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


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
