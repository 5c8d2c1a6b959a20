"""The callbacks that `callbacks=` names."""

from functools import partial

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor

from segexp.errors import UserError
from segexp.plugins import construct, find_class_or_function
from segexp.specs.train import CallbackSpec


def build_callbacks(spec: CallbackSpec, device: torch.device) -> list[pl.Callback]:
    """A function may give several."""
    if spec.name == "none":
        return []
    if spec.name == "ema":
        return [construct("ema", moving_average, device, **spec.options)]
    built = construct(spec.name, find_class_or_function(spec.name, pl.Callback), **spec.options)
    callbacks = list(built) if isinstance(built, list | tuple) else [built]
    if not all(isinstance(callback, pl.Callback) for callback in callbacks):
        raise UserError(f"{spec.name} must give a pytorch_lightning.Callback, or a list of them.")
    if any(isinstance(callback, StochasticWeightAveraging) for callback in callbacks):
        raise UserError(
            "StochasticWeightAveraging needs an epoch beyond the budget. Use callbacks=ema, or "
            "callbacks=pytorch_lightning.callbacks:WeightAveraging."
        )
    return callbacks


def moving_average(device: torch.device, decay: float = 0.99) -> WeightAveraging:
    if not 0 < decay < 1:
        raise UserError(f"callbacks.options.decay={decay} must lie between 0 and 1.")
    return WeightAveraging(device, multi_avg_fn=partial(_average, decay))


def _average(decay: float, averages: list[Tensor], weights: list[Tensor], count: Tensor) -> None:
    if not averages[0].is_floating_point():  # a batch norm's counter
        torch._foreach_copy_(averages, weights)
        return
    # The memory starts short, or a short run's average would stay near its first weights.
    steps = int(count)
    torch._foreach_lerp_(averages, weights, 1 - min(decay, (1 + steps) / (10 + steps)))
