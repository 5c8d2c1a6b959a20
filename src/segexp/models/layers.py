"""Convolutions, normalisation, pooling and activations, for a level in 2D or 3D."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from segexp.errors import UserError
from segexp.specs.geometry import Axes, Geometry
from segexp.specs.network import Activation, ModelSpec, Norm

Convolution = _ConvNd

ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "leaky_relu": partial(nn.LeakyReLU, inplace=True),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
}


class Level(Geometry):
    """Makes the layers that suit one level of a network."""

    def layer(self, kind: str, *arguments: Any, **options: Any) -> Any:
        """`layer("MaxPool", ...)` is torch's `MaxPool2d(...)` or `MaxPool3d(...)`."""
        return getattr(nn, f"{kind}{self.spatial_dims}d")(*arguments, **options)

    def conv(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int | Axes | None = None,
        stride: int | Axes = 1,
        **options: Any,
    ) -> Convolution:
        """With the level's kernel by default. It divides the size by the stride."""
        kernel = self.per_axis(kernel or self.kernel)
        padding = tuple((side - 1) // 2 for side in kernel)
        return self.layer("Conv", in_channels, out_channels, kernel, stride, padding, **options)

    def norm(self, name: Norm, channels: int) -> nn.Module:
        return NORMS[name](self, channels)

    def conv_norm_activation(
        self,
        model: ModelSpec,
        in_channels: int,
        out_channels: int,
        kernel: Axes | None = None,
        stride: int | Axes = 1,
    ) -> list[nn.Module]:
        # A norm would cancel the bias and leave it without a gradient.
        conv = self.conv(in_channels, out_channels, kernel, stride, bias=model.norm == "none")
        return [conv, self.norm(model.norm, out_channels), ACTIVATIONS[model.activation]()]

    def per_channel(self, channels: int, value: float) -> Tensor:
        """Shaped to broadcast over a feature map."""
        return torch.full((channels, *self.per_axis(1)), value)


PLANE = Level()

NORMS: dict[Norm, Callable[[Level, int], nn.Module]] = {
    "batch": lambda level, channels: level.layer("BatchNorm", channels),
    "instance": lambda level, channels: level.layer("InstanceNorm", channels, affine=True),
    "group": lambda level, channels: nn.GroupNorm(math.gcd(8, channels), channels),
    "none": lambda level, channels: nn.Identity(),
}


def convolutions(network: nn.Module) -> list[Convolution]:
    return [layer for layer in network.modules() if isinstance(layer, Convolution)]


def is_image_filter(layer: nn.Module) -> TypeGuard[Convolution]:
    """A convolution in 2D or 3D. One in 1D, as in attention over channels, is not."""
    return isinstance(layer, Convolution) and len(layer.kernel_size) > 1


def refuse_2d_layers(name: str, module: nn.Module, argument: str) -> None:
    """For others' code that is to work in 3D, and has no way to know it."""
    for kind in (kind for layer in module.modules() for kind in type(layer).__mro__):
        if kind.__name__.endswith("2d") and kind.__module__.startswith("torch.nn"):
            raise UserError(
                f"{name} has a {kind.__name__}, so it cannot work in 3D. Give it an argument "
                f"{argument} to choose its layers by, or use data.spatial_dims=2."
            )


def channels_last(tensor: Tensor) -> torch.memory_format:
    """The layout in which convolutions are fastest, for maps or kernels with this many axes."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return formats.get(tensor.ndim, torch.contiguous_format)


def leading(x: Tensor, size: Sequence[int]) -> Tensor:
    """The first so many voxels along each axis of a feature map."""
    return x[tuple(slice(side) for side in (None, None, *size))]


def pad_channels(x: Tensor, before: int, after: int) -> Tensor:
    return F.pad(x, (*[0, 0] * (x.ndim - 2), before, after))
