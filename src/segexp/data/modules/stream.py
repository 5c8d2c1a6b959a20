"""Training batches as one endless stream, in which each batch depends on its position alone."""

import math
from collections.abc import Callable, Generator, Iterator
from itertools import islice
from typing import Any

import pytorch_lightning as pl
import torch

from segexp.errors import UserError


class Batches:
    """A loader that knows its length."""

    def __init__(self, length: int, iterate: Callable[[], Iterator[Any]]) -> None:
        self.length, self.iterate = length, iterate

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return islice(self.iterate(), self.length)


class StreamDataModule(pl.LightningDataModule):
    """An epoch is the next stretch of the stream, so a resume in mid-epoch repeats no batch."""

    def __init__(self, samples: int, batch_size: int) -> None:
        super().__init__()
        self.samples, self.batch_size = samples, batch_size
        self.position = 0  # batches handed out
        self._stream: Generator[Any] | None = None

    def batches_from(self, position: int) -> Generator[Any]:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    @property
    def share(self) -> slice:
        """Every rank draws the whole batch and keeps this share, so devices change no sample."""
        if not self.trainer:
            return slice(None)
        return slice(self.trainer.global_rank, None, self.trainer.world_size)

    def setup(self, stage: str | None = None) -> None:
        if stage == "fit" and self.trainer:
            if self.batch_size % (ranks := self.trainer.world_size):
                raise UserError(
                    f"A batch of {self.batch_size} does not divide among {ranks} devices."
                )
            self._move_to(self.trainer.global_step * self.trainer.accumulate_grad_batches)

    def train_dataloader(self) -> Batches:
        per_step = self.trainer.accumulate_grad_batches if self.trainer else 1
        steps = math.ceil(self.samples / (self.batch_size * per_step))
        return Batches(steps * per_step, self._next_batches)

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._move_to(state_dict["position"])

    def teardown(self, stage: str | None = None) -> None:
        self._move_to(self.position)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None}

    def _move_to(self, position: int) -> None:
        if self._stream:
            self._stream.close()  # or each of its workers would be waited for, for 5 s
        self.position, self._stream = position, None

    def _next_batches(self) -> Iterator[Any]:
        while True:
            self._stream = self._stream or self.batches_from(self.position)
            batch = next(self._stream)
            self.position += 1
            yield batch
