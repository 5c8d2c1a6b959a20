"""Convolutions, normalisation and activations."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segexp.specs.network import Activation, ModelSpec, Norm

ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "leaky_relu": partial(nn.LeakyReLU, inplace=True),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}

NORMS: dict[Norm, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm2d,
    "instance": partial(nn.InstanceNorm2d, affine=True),
    "group": lambda channels: nn.GroupNorm(math.gcd(8, channels), channels),
    "none": nn.Identity,
}


def conv_norm(
    model: ModelSpec, in_channels: int, out_channels: int, kernel: int = 3, stride: int = 1
) -> list[nn.Module]:
    padding = (kernel - 1) // 2
    # A norm would cancel the bias and leave it without a gradient.
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, bias=model.norm == "none")
    return [conv, NORMS[model.norm](out_channels)]


class UniformConv2d(nn.Conv2d):
    """A fixed 3x3 convolution with one value in every cell, and a zero bias.

    Every output channel is then the same box filter of the sum of the input channels, which is
    how it is computed. The dense weight is kept for parameter counts and analysis.
    """

    def __init__(self, replaced: nn.Conv2d, cell: float) -> None:
        self.cell = cell
        has_bias = replaced.bias is not None
        super().__init__(replaced.in_channels, replaced.out_channels, 3, padding=1, bias=has_bias)
        self.requires_grad_(False)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.cell)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        box = F.avg_pool2d(input.sum(1, keepdim=True), 3, stride=1, padding=1) * (9 * self.cell)
        channels = box.expand(-1, self.out_channels, -1, -1)
        return channels.contiguous(memory_format=torch.channels_last)
