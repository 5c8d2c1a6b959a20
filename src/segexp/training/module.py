"""What the LightningModules of all tasks share: the step, the optimiser and its schedule."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from segexp.records.formats import FORMAT_VERSION
from segexp.specs.presets import Choice, choose
from segexp.specs.train import OptimSpec
from segexp.training.optim import build_optimizer, build_schedule

Optim = Choice | OptimSpec | Callable[[Iterable[nn.Parameter]], Optimizer]
OuterLayers = tuple[Sequence[nn.Module], Sequence[nn.Module]]


class TaskModule(pl.LightningModule):
    """Subclasses give `batch_loss`, which a CUDA graph can capture, and `outer_layers`."""

    def __init__(self, optim: Optim) -> None:
        super().__init__()
        self.optim = optim if callable(optim) else choose(OptimSpec, "optim", optim)
        self._usual_momenta: dict[_BatchNorm, float | None] = {}

    def batch_loss(self, batch: Any) -> Tensor:
        raise NotImplementedError

    def outer_layers(self) -> OuterLayers:
        """Those that read the image, and those that write the logits."""
        raise NotImplementedError

    def lr_scales(self) -> Mapping[nn.Module, float]:
        """Parts that learn at a multiple of the rate."""
        return {}

    def on_train_start(self) -> None:
        """A new batch norm takes its statistics from the first batch. Otherwise its starting
        variance of 1 outweighs that of faint images for a hundred steps."""
        for norm in self.modules():
            variance = getattr(norm, "running_var", None)
            if isinstance(norm, _BatchNorm) and variance is not None and variance.eq(1).all():
                self._usual_momenta.setdefault(norm, norm.momentum)
                norm.momentum = 1

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        while self._usual_momenta:
            norm, momentum = self._usual_momenta.popitem()
            norm.momentum = momentum

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        loss = self.batch_loss(batch)
        # A value for the bar is read at each step, which waits for the GPU, even with no bar.
        self.log("train/loss", loss, prog_bar=self.trainer.progress_bar_callback is not None)
        return loss

    def build_optimizer(self) -> Optimizer:
        if callable(self.optim):
            return self.optim(self.parameters())
        return build_optimizer(self.optim, self, *self.outer_layers(), self.lr_scales())

    def configure_optimizers(self) -> Any:
        optimizer, steps = self.build_optimizer(), self.trainer.estimated_stepping_batches
        if callable(self.optim) or not 0 < steps < math.inf:
            return optimizer
        schedule = build_schedule(optimizer, self.optim, int(steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Lightning refuses to clip for fused optimisers, though only fp16's scaler is a reason."""
        if getattr(self.trainer.precision_plugin, "scaler", None):
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif gradient_clip_val and gradient_clip_algorithm == "value":
            self.trainer.precision_plugin.clip_grad_by_value(optimizer, gradient_clip_val)
        elif gradient_clip_val:
            self.trainer.precision_plugin.clip_grad_by_norm(optimizer, gradient_clip_val)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault("segexp", {})["format_version"] = FORMAT_VERSION
