"""Saving `last.ckpt`: now and then, when asked to stop, and at the end."""

import io
import signal
import threading
import time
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

    def __init__(self, path: Path, interval_seconds: float) -> None:
        self.path, self.interval_seconds = path, interval_seconds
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

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: object) -> None:
        over = module.progress.outcome is not None
        received, due = self.received, time.monotonic() - self.saved_at >= self.interval_seconds
        if trainer.world_size > 1:
            if module.progress.steps_done % _STEPS_BETWEEN_VOTES and not over:
                return
            votes = torch.tensor([received, due], device=module.device)
            torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MAX)
            received, due = votes.tolist()
        if over or received or due:
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()
        if received in (signal.SIGTERM, signal.SIGINT):
            raise SystemExit(128 + received)
        if received in self.handlers:
            self.received = 0
            self.handlers[received](received, None)

    def on_train_end(self, *_: object) -> None:
        while self.handlers:
            signal.signal(*self.handlers.popitem())

    def on_exception(self, *_: object) -> None:
        self.on_train_end()

    def _note(self, number: int, frame: object) -> None:
        if number == self.received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise SystemExit(128 + number)
        self.received = number


def _has_handler(number: int) -> bool:
    return callable(signal.getsignal(number))
