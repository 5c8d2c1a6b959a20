"""Gradient flow per layer and level, and the callback that records it during training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from segexp.models.anatomy import Layer, trace_layers
from segexp.records.tables import read_table, write_table
from segexp.tracking.loggers import log_histograms

NEAR_ZERO = 1e-6
# Of log10 |gradient|. The first and last bins also hold all that lies beyond them.
BIN_EDGES = np.arange(-12, 2.1, 0.25)
_RECORDINGS = 25


@dataclass(frozen=True)
class Flow:
    """Sums over kernel weights, so that the flows of batches or layers add up."""

    count: int
    near_zero: int
    gradient_squares: float
    weight_squares: float
    histogram: np.ndarray

    @staticmethod
    def of(weight: Tensor, gradient: Tensor) -> Flow:
        sizes = gradient.abs()
        exponents = sizes.log10().nan_to_num_(math.inf).clamp_(BIN_EDGES[0], BIN_EDGES[-1])
        counts = exponents.histc(len(BIN_EDGES) - 1, BIN_EDGES[0], BIN_EDGES[-1])
        return Flow(
            sizes.numel(),
            int((sizes < NEAR_ZERO).sum()),
            float(sizes.double().square().sum()),
            float(weight.detach().square().sum()),
            counts.long().cpu().numpy(),
        )

    def __add__(self, other: Flow) -> Flow:
        return Flow(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    @property
    def ratio(self) -> float:
        """The gradient's norm over the weights'."""
        squares = self.gradient_squares / self.weight_squares if self.weight_squares else math.nan
        return math.sqrt(squares)

    def measures(self) -> dict[str, float]:
        return {
            "gradient_rms": math.sqrt(self.gradient_squares / self.count),
            "weight_rms": math.sqrt(self.weight_squares / self.count),
            "gradient_to_weight": self.ratio,
            "near_zero_share": self.near_zero / self.count,
        }


def by_level(flows: Mapping[Layer, Flow]) -> dict[int, Flow]:
    levels: dict[int, Flow] = {}
    for layer, flow in flows.items():
        levels[layer.level] = levels[layer.level] + flow if layer.level in levels else flow
    return dict(sorted(levels.items()))


def layer_record(layer: Layer) -> dict[str, Any]:
    return {"layer": layer.label, "name": layer.name, "level": layer.level, "side": layer.side}


class GradientRecorder(pl.Callback):
    """Writes a row per layer and recorded step, and mirrors them to the logger."""

    def __init__(self, path: Path, image_shape: Sequence[int]) -> None:
        self.path, self.image_shape = path, image_shape

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        if not trainer.is_global_zero:
            return
        layers = trace_layers(module.network, torch.zeros(1, *self.image_shape).to(module.device))
        self.layers = [layer for layer in layers if layer.module.weight.requires_grad]
        self.weights = [layer.module.weight for layer in self.layers]
        self.kept = [torch.zeros_like(weight) for weight in self.weights]
        earlier = read_table(self.path).to_dict("records") if self.path.exists() else []
        self.rows = [row for row in earlier if row["step"] <= trainer.global_step]
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: object) -> None:
        step, total = trainer.global_step, trainer.max_steps
        due = step in (1, total) or step % math.ceil(total / _RECORDINGS) == 0
        if not (trainer.is_global_zero and step > self.step and (due or trainer.should_stop)):
            return
        self.step = step
        recorded = zip(self.layers, self.weights, self.kept, strict=True)
        flows = {layer: Flow.of(weight, kept) for layer, weight, kept in recorded}
        self.rows += [{"step": step} | layer_record(k) | v.measures() for k, v in flows.items()]
        write_table(self.path, self.rows)
        parts = {layer.label: flow for layer, flow in flows.items()}
        histograms = {f"gradients/log10/{k}": (v.histogram, BIN_EDGES) for k, v in parts.items()}
        parts |= {f"level_{level}": flow for level, flow in by_level(flows).items()}
        values = {
            f"gradients/{name}/{part}": flow.measures()[name]
            for part, flow in parts.items()
            for name in ("gradient_to_weight", "near_zero_share")
        }
        if trainer.logger:
            trainer.logger.log_metrics(values, step)
        log_histograms(trainer.logger, histograms, step)

    def on_before_optimizer_step(self, trainer: pl.Trainer, *_: object) -> None:
        """Only a copy, as a captured CUDA graph repeats this at every step and cannot wait."""
        if trainer.is_global_zero:
            for kept, weight in zip(self.kept, self.weights, strict=True):
                if weight.grad is not None:
                    kept.copy_(weight.grad)
