"""Saving `last.ckpt`: now and then, when asked to stop, and at the end."""

import io
import signal
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from segexp.files import replacing
from segexp.records.checkpoint import read_checkpoint

_STEPS_BETWEEN_VOTES = 10  # ranks must agree to save, and asking them waits for the GPU


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes through the temporary folder, which may be another file system."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        content = io.BytesIO()  # torch reports a full disk as an obscure RuntimeError
        torch.save(checkpoint, content)
        with replacing(Path(path)) as scratch:
            scratch.write_bytes(content.getbuffer())

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class Checkpointer(pl.Callback):
    """A signal only sets a flag, and is answered between steps, once the checkpoint is safe.

    Lightning's own handler talks to the other ranks in mid-step, and hangs.
    """

    def __init__(self, path: Path, interval_seconds: float, record: Mapping[str, Any]) -> None:
        self.path, self.interval_seconds, self.record = path, interval_seconds, record
        self.received = 0
        self.handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.saved_at = time.monotonic()
        if threading.current_thread() is threading.main_thread():
            # submitit requeues a job on SIGUSR2, which SLURM sends ahead of the time limit.
            requeues = [n for n in signal.Signals if n.name == "SIGUSR2" and _has_handler(n)]
            for number in (signal.SIGTERM, signal.SIGINT, *requeues):
                self.handlers[number] = signal.signal(number, self._note)
        if trainer.received_sigterm:
            raise SystemExit(128 + signal.SIGTERM)  # Lightning would exit with 0

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        stepped = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        about_to_validate = trainer.enable_validation and trainer.val_check_batch == 1
        if stepped and not about_to_validate:
            self._between_steps(trainer, module)

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self._between_steps(trainer, module)

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)
        self._restore_handlers()
        if trainer.world_size == 1 and self.received in (signal.SIGTERM, signal.SIGINT):
            raise SystemExit(128 + self.received)

    def on_exception(self, *_: object) -> None:
        self._restore_handlers()

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: Any) -> None:
        checkpoint.setdefault("segexp", {}).update(self.record)

    def _between_steps(self, trainer: pl.Trainer, module: Any) -> None:
        if trainer.should_stop or trainer.global_step == trainer.max_steps:
            return  # other callbacks may still change the weights before `on_train_end`
        received, due = self.received, time.monotonic() - self.saved_at >= self.interval_seconds
        if trainer.world_size > 1:
            if trainer.global_step % _STEPS_BETWEEN_VOTES:
                return
            votes = torch.tensor([received, due], device=module.device)
            torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MAX)
            received, due = votes.tolist()
        if received or due:
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()
        if received in (signal.SIGTERM, signal.SIGINT):
            raise SystemExit(128 + received)
        if received in self.handlers:
            self.received = 0
            self.handlers[received](received, None)

    def _restore_handlers(self) -> None:
        while self.handlers:
            signal.signal(*self.handlers.popitem())

    def _note(self, number: int, frame: object) -> None:
        if number == self.received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise SystemExit(128 + number)
        self.received = number


def _has_handler(number: int) -> bool:
    return callable(signal.getsignal(number))
