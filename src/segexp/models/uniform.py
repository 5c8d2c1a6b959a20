"""Charmchi's fixed uniform filters, computed as the box filters that they are."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segexp.errors import UserError
from segexp.models.layers import ACTIVATIONS, Convolution, channels_last
from segexp.specs.network import ModelSpec

_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.MaxPool3d, nn.AvgPool3d)


class UniformConv(Convolution):
    """A fixed convolution with one value in every cell, and a zero bias.

    Every output channel is then the same box filter of the sum of the input channels, which is
    how it is computed. The dense weight is kept for parameter counts and analysis.

    Writing out the equal channels takes longer than the filter, so with `as_views` they are views
    of a single one.
    """

    def __init__(self, replaced: Convolution, cell: float, as_views: bool = False) -> None:
        self.cell, self.as_views = cell, as_views
        kernel = replaced.kernel_size
        super().__init__(
            replaced.in_channels,
            replaced.out_channels,
            kernel,
            replaced.stride,
            padding=tuple(side // 2 for side in kernel),
            dilation=(1,) * len(kernel),
            transposed=False,
            output_padding=(0,) * len(kernel),
            groups=1,
            bias=replaced.bias is not None,
            padding_mode="zeros",
        )
        self.requires_grad_(False)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.cell)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        total = input[:, :1] * self.in_channels if _are_views(input) else input.sum(1, keepdim=True)
        device = input.device.type
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        box = box_sums(total.float() * self.cell, self)
        box = box.to(torch.get_autocast_dtype(device) if autocast else input.dtype)
        views = box.expand(-1, self.out_channels, *box.shape[2:])
        return views if self.as_views else written_out(views)


def box_sums(x: Tensor, conv: Convolution) -> Tensor:
    """Over each of the convolution's windows. Shifting is several times faster than pooling."""
    x = F.pad(x, [side // 2 for side in reversed(conv.kernel_size) for _ in range(2)])
    for axis, side in enumerate(conv.kernel_size, start=2):
        first, *rest = (x.narrow(axis, start, x.shape[axis] - side + 1) for start in range(side))
        x = sum(rest, first)
    return x[tuple(slice(None, None, step) for step in (1, 1, *conv.stride))]


class OnceForEqualChannels(nn.Module):
    """Wraps a layer that treats all channels alike, so that views of one channel stay views."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        if not _are_views(x):
            return self.layer(x)
        one = self.layer(x[:, :1].clone())
        return one.expand(-1, x.shape[1], *one.shape[2:])


def written_out(x: Tensor) -> Tensor:
    """Channels that are views of one, in the layout that convolutions are fastest on."""
    return x.contiguous(memory_format=channels_last(x)) if _are_views(x) else x


def fixable_layers(encoder: nn.Module) -> dict[str, Convolution]:
    """The convolutions that `model.uniform_layers` counts, in order."""
    return {
        name: module
        for name, module in encoder.named_modules()
        if isinstance(module, Convolution)
        and module.kernel_size in ((3, 3), (1, 3, 3), (3, 3, 3))
        and not module.transposed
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
        channels = 1 if model.uniform_weight == "literal" else conv.in_channels
        cells = math.prod(conv.kernel_size) * channels
        encoder.set_submodule(name, UniformConv(conv, 1 / cells, as_views))
    alike = (type(ACTIVATIONS[model.activation]()), *_POOLS)
    for name, layer in list(encoder.named_modules()):
        if as_views and isinstance(layer, alike):
            encoder.set_submodule(name, OnceForEqualChannels(layer))


def _are_views(x: Tensor) -> bool:
    return x.stride(1) == 0
