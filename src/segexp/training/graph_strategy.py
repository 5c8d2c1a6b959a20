"""Lightning's training step as one CUDA graph, and whether a step can be one."""

import copy
import pickle
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks as stock
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from segexp.graphs import GraphedStep
from segexp.seeds import forked_generators
from segexp.training.module import TaskModule

# These only look on between steps, or change weights in place.
_REPLAYABLE_CALLBACKS = (
    *(stock.EarlyStopping, stock.LearningRateMonitor, stock.ModelCheckpoint, stock.Timer),
    stock.WeightAveraging,
)


class CudaGraphStrategy(SingleDeviceStrategy):
    """`training_step` replays the loss, the backward pass and the update. The rest is idle."""

    def on_train_start(self) -> None:
        super().on_train_start()
        for group in self.optimizers[0].param_groups:
            # A graph reads a tensor anew at each replay, and the schedule fills it.
            group["lr"] = torch.tensor(float(group["lr"]), device=self.root_device)
            if "capturable" in group:
                group["capturable"] = self.root_device.type == "cuda"
        self._replay = GraphedStep(self._whole_step, self.root_device)

    def training_step(self, batch: Any, *_: object, **__: object) -> Tensor:
        self._keys = list(batch) if isinstance(batch, Mapping) else None
        loss = self._replay(*(batch.values() if self._keys else batch))
        assert self.lightning_module
        self.lightning_module.log("train/loss", loss, batch_size=1)
        return loss

    def backward(self, closure_loss: Tensor, *_: object, **__: object) -> Tensor:
        return closure_loss

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *_: object, **__: object
    ) -> Any:
        return closure()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """As without a graph, so that the run can be resumed on any device."""
        state: dict[str, Any] = super().optimizer_state(optimizer)
        for group in state["param_groups"]:
            group["lr"] = float(group["lr"])
            if "capturable" in group:
                group["capturable"] = False
        return state

    def _whole_step(self, *parts: Tensor) -> Tensor:
        module, optimizer = self.lightning_module, self.optimizers[0]
        assert isinstance(module, TaskModule)
        optimizer.zero_grad()
        with self.precision_plugin.train_step_context():
            loss = module.batch_loss(
                dict(zip(self._keys, parts, strict=True)) if self._keys else parts
            )
        loss.backward()
        for callback in module.trainer.callbacks:  # type: ignore[attr-defined]
            callback.on_before_optimizer_step(module.trainer, module, optimizer)
        module.configure_gradient_clipping(optimizer, module.trainer.gradient_clip_val)
        optimizer.step()
        return loss.detach()


def unreplayable_callback(callbacks: Iterable[pl.Callback]) -> str | None:
    """A graph would miss whatever a callback changes in Python between steps."""
    for callback in callbacks:
        if not isinstance(callback, _REPLAYABLE_CALLBACKS):
            return f"the callback {type(callback).__name__} may change the step"
    return None


def unreplayable_code(part: nn.Module, step: Callable[[Any], Tensor]) -> str | None:
    """Why `step(part)` cannot be replayed, as far as a run on tensors without data shows."""
    with forked_generators(0):
        try:
            shapes_only = copy.deepcopy(part).to("meta").train()
            step(shapes_only).backward()  # the first call may set things up
            before = _host_state(shapes_only)
            step(shapes_only).backward()
        except Exception:
            return "reads values back from the device"
        return None if _host_state(shapes_only) == before else "keeps state or draws on the host"


def _host_state(module: nn.Module) -> bytes:
    numbers = [
        value
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, int | float)
    ]
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()  # noqa: NPY002
    return pickle.dumps((numbers, generators))
