"""Watching a run: its curves, when it validates, and whether it has diverged or collapsed."""

import copy
import math
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch

from segexp.records.formats import Status
from segexp.records.tables import write_table

NEVER = sys.maxsize  # as one of the Trainer's intervals
_HISTORY_ROWS = 100
_FEWEST_STEPS_A_ROW = 10
_BLOW_UP = 20  # a loss this many times the first one has diverged, finite or not
_PATIENCE_SHARE, _PATIENCE_STEPS = 0.25, 200
_LEAST_PROGRESS = 0.01  # from the first half of those steps to the second
_USELESS_DICE = 0.05

Row = Mapping[str, Any]
# Called with the steps done, the steps in all, and the latest loss.
OnProgress = Callable[[int, int, float], None]


@dataclass
class Progress:
    """The run so far, as its checkpoint records it."""

    steps_done: int = 0
    seconds: float = 0.0
    first_loss: float | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    outcome: Status | None = None  # set once training is over


class Monitor(pl.Callback):
    """Keeps the history. The Trainer logs at each of its rows, and validates when told to.

    The module logs `val/constant`, which is 1 if its output ignores its input.
    """

    def __init__(
        self,
        path: Path,
        validation_steps: Collection[int],
        steps_per_epoch: float,
        on_progress: OnProgress,
        *,
        stop_collapsed: bool = True,
    ) -> None:
        self.path, self.on_progress, self.stop_collapsed = path, on_progress, stop_collapsed
        self.validation_steps, self.steps_per_epoch = validation_steps, steps_per_epoch
        self.progress = Progress()
        # Summed on the device and read now and then, because reading waits for the GPU.
        self.loss_sum = torch.zeros(())
        self.stalled = False

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.loss_sum = self.loss_sum.to(module.device)
        self.clock = time.perf_counter()
        self.on_progress(trainer.global_step, trainer.max_steps, math.nan)

    def on_train_batch_start(self, trainer: pl.Trainer, *_: object) -> None:
        trainer.val_check_batch = NEVER
        due = self._has_row(trainer.global_step + 1, trainer.max_steps)
        trainer.log_every_n_steps = 1 if due else NEVER  # type: ignore[attr-defined]
        self.rate = copy.deepcopy(trainer.optimizers[0].param_groups[0]["lr"])  # it may be a tensor

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: Any, *_: object
    ) -> None:
        self.loss_sum += outputs["loss"]  # Lightning has divided it among a step's batches
        step, total = trainer.global_step, trainer.max_steps
        if step == self.progress.steps_done:
            return
        self.progress.steps_done = step
        if not self._has_row(step, total):
            return
        row = self._add_row(trainer)
        logged = {"train/loss": row["loss"], "train/lr": row["lr"], "step": float(step)}
        module.log_dict(logged | {key: row[key] for key in ("epoch", "seconds")}, batch_size=1)
        if not row["loss"] <= _BLOW_UP * max(self.progress.first_loss or 0, 1):
            self.progress.outcome = "diverged"
            trainer.should_stop, trainer.limit_val_batches = True, 0
        self.stalled = self.stop_collapsed and has_stalled(self.progress.history, total)
        if self.stalled or step in self.validation_steps:
            trainer.val_check_batch = 1
        self.on_progress(step, total, row["loss"])
        self.clock = time.perf_counter()

    def on_validation_epoch_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        module.log("step", float(trainer.global_step))

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        history = self.progress.history
        if trainer.sanity_checking or not history or history[-1]["step"] != trainer.global_step:
            return
        history[-1] |= validation_columns(trainer)
        if self.stalled and is_useless(history[-1]):
            self.progress.outcome, trainer.should_stop = "collapsed", True
        if trainer.is_global_zero:
            write_table(self.path, history)
        self.clock = time.perf_counter()

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        history = self.progress.history
        if not history or history[-1]["step"] < self.progress.steps_done:  # a callback stopped it
            self._add_row(trainer)
        finite = all(weight.isfinite().all() for weight in module.parameters())
        self.progress.outcome = self.progress.outcome or ("finished" if finite else "diverged")

    def on_save_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: Any) -> None:
        checkpoint.setdefault("segexp", {}).update(asdict(self.progress), loss_sum=self.loss_sum)

    def on_load_checkpoint(self, trainer: pl.Trainer, module: Any, checkpoint: Any) -> None:
        record = checkpoint["segexp"]
        self.progress = Progress(**{name: record[name] for name in asdict(self.progress)})
        self.loss_sum = record["loss_sum"].clone()

    def _has_row(self, step: int, total: int) -> bool:
        interval = max(total // _HISTORY_ROWS, _FEWEST_STEPS_A_ROW)
        return step % interval == 0 or step in (1, total) or step in self.validation_steps

    def _add_row(self, trainer: pl.Trainer) -> dict[str, Any]:
        progress = self.progress
        steps = progress.steps_done - (progress.history[-1]["step"] if progress.history else 0)
        loss = float(trainer.strategy.reduce(self.loss_sum / steps))
        self.loss_sum.zero_()
        progress.seconds += time.perf_counter() - self.clock
        progress.first_loss = progress.first_loss or loss
        row = {
            "step": progress.steps_done,
            "epoch": progress.steps_done / self.steps_per_epoch,
            "seconds": progress.seconds,
            "loss": loss,
            "lr": float(self.rate),
        }
        progress.history.append(row)
        return row


def validation_columns(trainer: pl.Trainer) -> dict[str, Any]:
    """`val/dice/lv` becomes the history's `val_dice_lv`."""
    values = {
        name.replace("/", "_", 2): round(float(value), 6)
        for name, value in trainer.callback_metrics.items()
        if name.startswith("val/")
    }
    defined = {name: None if math.isnan(value) else value for name, value in values.items()}
    return defined | {"val_constant": int(values["val_constant"])}


def has_stalled(history: Sequence[Row], total_steps: int) -> bool:
    """For a good while, the loss has not fallen and no validation has found a useful output.

    A slow starter's loss still falls, and one too noisy to judge gets the benefit of the doubt.
    """
    since = history[-1]["step"] - max(_PATIENCE_SHARE * total_steps, _PATIENCE_STEPS)
    recent = [row for row in history if row["step"] >= since]
    if since < 0 or any("val_constant" in row and not is_useless(row) for row in recent):
        return False
    losses, half = np.array([row["loss"] for row in recent]), len(recent) // 2
    earlier, later = losses[:half], losses[-half:]
    standard_error = math.sqrt((earlier.var() + later.var()) / half)
    return bool(earlier.mean() - later.mean() + standard_error < _LEAST_PROGRESS * earlier.mean())


def is_useless(validated: Row) -> bool:
    """One label everywhere, or a saturated pattern that has as little to do with the anatomy."""
    dice = validated.get("val_mean_dice")
    return bool(validated["val_constant"]) or (dice is not None and dice < _USELESS_DICE)


def has_collapsed(history: Sequence[Row], constant: bool) -> bool:
    """Of a run that is over. A short one has only not learned yet, unless its loss has risen."""
    first, last = history[0], history[-1]
    # The losses of a few batches differ by more than this.
    has_risen = last["step"] >= 2 * _FEWEST_STEPS_A_ROW and last["loss"] > 1.25 * first["loss"]
    return constant and (last["step"] >= _PATIENCE_STEPS or has_risen)
