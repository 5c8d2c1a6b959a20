"""Saving `last.ckpt`: now and then, when asked to stop, and at the end."""

import io
import signal
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from segexp.files import replacing
from segexp.inference.checkpoint import read_checkpoint

TERMINATED = 128 + signal.SIGTERM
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
    def __init__(self, path: Path, interval_seconds: float) -> None:
        self.path, self.interval_seconds = path, interval_seconds
        self.terminated = False

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.saved_at = time.monotonic()
        # Only a flag: Lightning's handler talks to the other ranks in mid-step, and hangs.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: object) -> None:
        over = module.progress.outcome is not None
        if (
            trainer.world_size > 1
            and module.progress.steps_done % _STEPS_BETWEEN_VOTES
            and not over
        ):
            return
        due = time.monotonic() - self.saved_at >= self.interval_seconds
        terminated, due = (
            trainer.strategy.reduce_boolean_decision(vote, all=False)
            for vote in (self.terminated, due)
        )
        if over or terminated or due:
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_at = time.monotonic()
        if terminated:
            raise SystemExit(TERMINATED)
