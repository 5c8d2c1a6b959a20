"""Optimisers and learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from segexp.errors import UserError
from segexp.models.layers import convolutions
from segexp.plugins import construct, find_class, is_plugin, parameters_of
from segexp.specs.train import OptimSpec
from segexp.training.muon import Muon

_MOMENTUM = 0.9
_MUON_MOMENTUM = 0.85  # its usual 0.95 remembers too long for a run of a few hundred steps
# Heads, gains and biases are far larger than kernel weights, and lag behind Muon at its own rate.
_BESIDE_MUON = 4
# Each maps the share of the decay that has passed to a share of the peak rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda passed: 1.0,
    "linear": lambda passed: 1 - passed,
    "poly": lambda passed: (1 - passed) ** 0.9,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
}


def learning_rate(spec: OptimSpec, step: int, total_steps: int) -> float:
    warmup_steps = spec.warmup * total_steps
    if step + 1 < warmup_steps:
        return spec.lr * (step + 1) / warmup_steps
    start = max(warmup_steps, spec.hold * total_steps)
    passed = max(step - start, 0) / max(total_steps - start, 1)
    return spec.lr * SCHEDULES[spec.schedule](min(passed, 1))


def build_schedule(optimizer: Optimizer, spec: OptimSpec, total_steps: int) -> LambdaLR:
    return LambdaLR(optimizer, lambda step: learning_rate(spec, step, total_steps) / spec.lr)


def build_optimizer(
    spec: OptimSpec,
    module: nn.Module,
    input_layers: Sequence[nn.Module] = (),
    logit_layers: Sequence[nn.Module] = (),
    lr_scales: Mapping[nn.Module, float] | None = None,
) -> Optimizer:
    """Muon leaves the layers that read the image or write the logits to AdamW.

    `lr_scales` gives parts of the module a multiple of the rate.
    """
    hidden, quick = set(), set()
    if spec.name == "muon":
        hidden = _full_kernels(module) - _weights_of([*input_layers, *logit_layers])
        quick = _weights_of(logit_layers) | {p for p in module.parameters() if p.ndim == 1}
    scales = {p: scale for part, scale in (lr_scales or {}).items() for p in part.parameters()}
    kernels = {layer.weight for layer in convolutions(module)}
    members = defaultdict(list)
    for weight in module.parameters():
        if weight.requires_grad:
            decays = spec.name in ("sgd", "adam") or weight.ndim == 2 or weight in kernels
            scale = scales.get(weight, 1.0) * (_BESIDE_MUON if weight in quick else 1)
            members[weight in hidden, decays, scale].append(weight)
    groups = [
        {"params": weights, "lr": spec.lr * scale, "weight_decay": spec.weight_decay * decays}
        | ({"orthogonal": orthogonal} if spec.name == "muon" else {})
        for (orthogonal, decays, scale), weights in members.items()
    ]
    if is_plugin(spec.name):
        return _foreign_optimizer(spec, groups)
    usual = _MUON_MOMENTUM if spec.name == "muon" else _MOMENTUM
    momentum = usual if spec.momentum is None else spec.momentum
    if spec.name == "muon":
        return Muon(groups, spec.lr, momentum)
    if spec.name == "sgd":
        return torch.optim.SGD(groups, spec.lr, momentum, fused=True)
    kind = torch.optim.Adam if spec.name == "adam" else torch.optim.AdamW
    return kind(groups, spec.lr, (momentum, 0.999), fused=True)


def _foreign_optimizer(spec: OptimSpec, groups: list[dict[str, Any]]) -> Optimizer:
    """The recipe's weight decay is applied here: as an L2 penalty it would be far too strong."""
    kind = find_class(spec.name, {}, Optimizer)
    if "lr" in spec.options:
        raise UserError("Give the rate as optim.lr, which the schedule and tuning act on.")
    own_decay = "weight_decay" in spec.options
    for group in groups:
        group["kernel_decay"] = group.pop("weight_decay") * (not own_decay)
    options = {"weight_decay": 0.0} if "weight_decay" in parameters_of(kind) else {}
    optimizer = construct(spec.name, kind, groups, lr=spec.lr, **options | spec.options)
    optimizer.register_step_post_hook(_decay_kernels)
    return optimizer


@torch.no_grad()
def _decay_kernels(optimizer: Optimizer, *_: object) -> None:
    for group in optimizer.param_groups:
        if group["kernel_decay"]:
            torch._foreach_mul_(group["params"], 1 - group["lr"] * group["kernel_decay"])


def _full_kernels(module: nn.Module) -> set[Tensor]:
    """All but the depthwise ones."""
    kernels = [layer.weight for layer in convolutions(module)]
    return {kernel for kernel in kernels if min(kernel.shape[:2]) > 1}


def _weights_of(layers: Iterable[nn.Module]) -> set[Tensor]:
    return {weight for layer in layers for weight in layer.parameters()}
