"""Convolutions, normalisation and activations."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from segexp.errors import UserError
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


def convolutions(network: nn.Module) -> list[_ConvNd]:
    return [layer for layer in network.modules() if isinstance(layer, _ConvNd)]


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

    Writing out the equal channels takes longer than the filter, so with `as_views` they are views
    of a single one.
    """

    def __init__(self, replaced: nn.Conv2d, cell: float, as_views: bool = False) -> None:
        self.cell, self.as_views = cell, as_views
        channels, has_bias = replaced.in_channels, replaced.bias is not None
        super().__init__(channels, replaced.out_channels, 3, replaced.stride[0], 1, bias=has_bias)
        self.requires_grad_(False)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.cell)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        total = input[:, :1] * self.in_channels if _are_views(input) else input.sum(1, keepdim=True)
        # Shifted sums are several times faster than pooling or convolving one channel.
        padded = F.pad(total.float() * self.cell, (1, 1, 1, 1))
        rows = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
        box = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
        device = input.device.type
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        box = box[..., :: self.stride[0], :: self.stride[1]]
        box = box.to(torch.get_autocast_dtype(device) if autocast else input.dtype)
        views = box.expand(-1, self.out_channels, -1, -1)
        return views if self.as_views else written_out(views)


class OnceForEqualChannels(nn.Module):
    """Wraps a layer that treats all channels alike, so that views of one channel stay views."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        if not _are_views(x):
            return self.layer(x)
        return self.layer(x[:, :1].clone()).expand(-1, x.shape[1], -1, -1)


def written_out(x: Tensor) -> Tensor:
    """Channels that are views of one, in the layout that convolutions are fastest on."""
    return x.contiguous(memory_format=torch.channels_last) if _are_views(x) else x


def fixable_layers(encoder: nn.Module) -> dict[str, nn.Conv2d]:
    """The convolutions that `model.uniform_layers` counts, in order."""
    return {
        name: module
        for name, module in encoder.named_modules()
        if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3)
    }


def fix_uniform_layers(encoder: nn.Module, model: ModelSpec) -> None:
    convs = fixable_layers(encoder)
    if model.uniform_layers > len(convs):
        raise UserError(
            f"model.uniform_layers={model.uniform_layers}, but this encoder has only "
            f"{len(convs)} 3x3 convolutions."
        )
    # A norm learns a scale for each channel, so after it they differ.
    as_views = model.uniform_layers > 0 and model.norm == "none"
    for name, conv in list(convs.items())[: model.uniform_layers]:
        cells = 9 if model.uniform_weight == "literal" else 9 * conv.in_channels
        encoder.set_submodule(name, UniformConv2d(conv, 1 / cells, as_views))
    alike = (type(ACTIVATIONS[model.activation]()), nn.MaxPool2d, nn.AvgPool2d)
    for name, layer in list(encoder.named_modules()):
        if as_views and isinstance(layer, alike):
            encoder.set_submodule(name, OnceForEqualChannels(layer))


def _are_views(x: Tensor) -> bool:
    return x.stride(1) == 0
