"""Watching a run: its curves, and whether it has diverged or collapsed."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytorch_lightning as pl

from segexp.records.folders import RunFolder
from segexp.records.tables import write_table
from segexp.tracking.tracker import Tracker
from segexp.training.module import StepModule

_HISTORY_ROWS = 100
_FEWEST_STEPS_A_ROW = 10
_BLOW_UP = 20  # a loss this many times the first one has diverged, finite or not
_PATIENCE_SHARE, _PATIENCE_STEPS = 0.25, 200
_LEAST_PROGRESS = 0.01  # from the first half of those steps to the second
_USELESS_DICE = 0.05

Row = Mapping[str, Any]
# Called with the steps done, the steps in all, and the latest loss.
OnProgress = Callable[[int, int, float], None]
# Gives history columns. A true `val_constant` says that the output ignores the input.
Validate = Callable[[], dict[str, Any]]


class Monitor(pl.Callback):
    """Keeps the history, and sets the run's outcome when it is over."""

    def __init__(
        self,
        folder: RunFolder,
        tracker: Tracker,
        validate: Validate,
        validation_steps: Sequence[int],
        on_progress: OnProgress,
        *,
        sharded: bool = False,  # every rank takes part in `validate`, and not the first alone
    ) -> None:
        self.folder, self.tracker, self.on_progress = folder, tracker, on_progress
        self.validate, self.validation_steps = validate, set(validation_steps)
        self.sharded = sharded

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        if module.progress.steps_done == 0 and 0 in self.validation_steps:
            self._validated(trainer, module)
        self.clock = time.perf_counter()
        self.on_progress(module.progress.steps_done, module.total_steps, math.nan)

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: object) -> None:
        progress, total = module.progress, module.total_steps
        step = progress.steps_done
        interval = max(total // _HISTORY_ROWS, _FEWEST_STEPS_A_ROW)
        if step % interval and step not in (1, total) and step not in self.validation_steps:
            return
        row = self._row(trainer, module)
        progress.first_loss = progress.first_loss or row["loss"]
        progress.history.append(row)
        if not row["loss"] <= _BLOW_UP * max(progress.first_loss, 1):
            progress.outcome = "diverged"
        else:
            stalled = module.spec.trainer.stop_collapsed and has_stalled(progress.history, total)
            if stalled or step in self.validation_steps:
                row |= trainer.strategy.broadcast(self._validated(trainer, module))
            if stalled and is_useless(row):
                progress.outcome = "collapsed"
        if step == total and not progress.outcome:
            finite = all(weight.isfinite().all() for weight in module.network.state_dict().values())
            progress.outcome = "finished" if finite else "diverged"
        trainer.should_stop = progress.outcome is not None
        if trainer.is_global_zero:
            self.tracker.log({_tracked_name(column): value for column, value in row.items()})
            self.on_progress(step, total, row["loss"])
            if step in self.validation_steps or progress.outcome:
                write_table(self.folder.history, progress.history)
        self.clock = time.perf_counter()

    def _row(self, trainer: pl.Trainer, module: StepModule) -> dict[str, Any]:
        progress = module.progress
        steps = progress.steps_done - (progress.history[-1]["step"] if progress.history else 0)
        loss = float(trainer.strategy.reduce(module.loss_sum / steps))
        module.loss_sum.zero_()
        progress.seconds += time.perf_counter() - self.clock
        return {
            "step": progress.steps_done,
            "epoch": progress.steps_done / module.steps_per_epoch,
            "seconds": progress.seconds,
            "loss": loss,
            "lr": module.rate,
        }

    def _validated(self, trainer: pl.Trainer, module: StepModule) -> dict[str, Any]:
        if not (trainer.is_global_zero or self.sharded):
            return {}
        modes = {layer: layer.training for layer in module.network.modules()}
        module.network.eval()
        columns = self.validate()
        for layer, training in modes.items():
            layer.training = training
        return columns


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


def _tracked_name(column: str) -> str:
    if column in ("loss", "lr"):
        return f"train/{column}"
    if column.startswith("val_dice_"):
        return f"val/dice/{column.removeprefix('val_dice_')}"
    return f"val/{column.removeprefix('val_')}" if column.startswith("val_") else column
