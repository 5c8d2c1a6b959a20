"""Optimisers and learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from segexp.specs.train import JobSpec, OptimSpec
from segexp.training.muon import Muon

# Each maps the share of the decay that has passed to a share of the peak rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda passed: 1.0,
    "linear": lambda passed: 1 - passed,
    "poly": lambda passed: (1 - passed) ** 0.9,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
}
_MUON_MOMENTUM = 0.95


def learning_rate(spec: OptimSpec, step: int, total_steps: int) -> float:
    warmup_steps = spec.warmup * total_steps
    if step + 1 < warmup_steps:
        return spec.lr * (step + 1) / warmup_steps
    start = max(warmup_steps, spec.hold * total_steps)
    return spec.lr * SCHEDULES[spec.schedule](max(step - start, 0) / max(total_steps - start, 1))


def build_optimisers(spec: JobSpec, network: nn.Module) -> list[Optimizer]:
    """Rates are tensors, which a captured CUDA graph can read anew at each replay."""
    optim = spec.optim
    device = next(network.parameters()).device
    hidden_kernels = _hidden_kernels(network) if optim.name == "muon" else set()
    members = defaultdict(list)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            decays = optim.name in ("sgd", "adam") or parameter.ndim in (2, 4)
            scale = spec.init.encoder_lr_scale if name.startswith("encoder.") else 1.0
            members[name in hidden_kernels, optim.weight_decay * decays, scale].append(parameter)
    groups: dict[bool, list[dict[str, Any]]] = defaultdict(list)
    for (for_muon, decay, scale), parameters in members.items():
        rate = torch.zeros((), device=device)
        groups[for_muon].append(
            {"params": parameters, "lr": rate, "lr_scale": scale, "weight_decay": decay}
        )

    if optim.name == "sgd":
        return [torch.optim.SGD(groups[False], momentum=optim.momentum, fused=True)]
    kind = torch.optim.Adam if optim.name == "adam" else torch.optim.AdamW
    betas = (optim.momentum, 0.99 if optim.name == "muon" else 0.999)
    adam = kind(groups[False], betas=betas, fused=True, capturable=device.type == "cuda")
    return [adam, Muon(groups[True], _MUON_MOMENTUM)] if groups[True] else [adam]


def _hidden_kernels(network: nn.Module) -> set[str]:
    """Not those that read the image or write the logits, nor depthwise ones."""
    kernels = [
        name
        for name, parameter in network.named_parameters()
        if parameter.ndim == 4 and min(parameter.shape[:2]) > 1
    ]
    first = next(name for name, parameter in network.named_parameters() if parameter.ndim == 4)
    return {name for name in kernels if name != first and "head" not in name}
