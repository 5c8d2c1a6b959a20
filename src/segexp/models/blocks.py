"""Hidy's basic block, and the run of blocks that makes up a level."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from segexp.errors import UserError
from segexp.models.layers import PLANE, Level, refuse_2d_layers
from segexp.models.sampling import Downsampling, Upsampling
from segexp.models.skips import SKIPS, NoSkip, Skip
from segexp.plugins import construct, find_class, parameters_of
from segexp.specs.base import Part
from segexp.specs.geometry import Axes
from segexp.specs.network import ModelSpec, NetworkSpec


def build_part(part: Part, table: Mapping[str, type], base: type, level: Level, *sizes: Any) -> Any:
    stride = 1 if base is Skip else level.stride
    return _built(part, partial(find_class(part.name, table, base), *sizes), level, stride)


def _built(part: Part, make: partial[nn.Module], level: Level, stride: int | Axes) -> nn.Module:
    """A part is told about its level in whichever terms its signature has.

    Defaults of its own stand: a `kernel_size=7` may be the whole idea.
    """
    offered = {"level": level, "kernel_size": level.kernel, "stride": stride}
    parameters = dict(list(parameters_of(make.func).items())[len(make.args) :])
    told = {
        name: offered[name]
        for name, parameter in parameters.items()
        if name in offered and (parameter.default is parameter.empty or parameter.default is PLANE)
    }
    if "spatial_dims" in parameters:
        told["spatial_dims"] = level.spatial_dims
    module = construct(part.name, make, **told | part.options)
    if level.spatial_dims == 3 and not told.keys() & {"level", "spatial_dims"}:
        refuse_2d_layers(part.name, module, "`level` or `spatial_dims`")
    always_by_two = not told.keys() & {"level", "stride"}
    if isinstance(module, Downsampling | Upsampling) and always_by_two and 1 in level.stride:
        raise UserError(
            f"For these scans, {part.name} must scale the axes by {level.stride} at one level. "
            "Give it an argument `stride`, which says so for each."
        )
    return module


class PlainBlock(nn.Sequential):
    """`model.convs` times a convolution, a norm and an activation. Build your own block on it."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        model: ModelSpec | None = None,
        level: Level = PLANE,
    ) -> None:
        model = model or ModelSpec()
        layers = []
        for channels in (in_channels, *[out_channels] * (model.convs - 1)):
            layers += level.conv_norm_activation(model, channels, out_channels)
        super().__init__(*layers)


def _users_block(spec: NetworkSpec, level: Level, in_channels: int, out_channels: int) -> nn.Module:
    kind = find_class(spec.block.name, {"plain": PlainBlock}, nn.Module)
    parameters = parameters_of(kind)
    if {"in_channels", "out_channels"} <= parameters.keys():
        make = partial(kind, in_channels=in_channels, out_channels=out_channels)
    else:
        make = partial(kind, in_channels, out_channels)
    if "model" in parameters:
        make = partial(make, model=spec.model)
    return _built(spec.block, make, level, stride=1)


class Block(nn.Module):
    """A block with an optional skip around it. In the plain one it joins before the activation."""

    def __init__(
        self,
        spec: NetworkSpec,
        level: Level,
        in_channels: int,
        out_channels: int,
        skip_channels: int,
    ) -> None:
        super().__init__()
        model = spec.model
        if spec.block.name == "plain":
            *layers, activation = PlainBlock(in_channels, out_channels, model, level)
            self.branch: nn.Module = nn.Sequential(*layers)
        else:
            self.branch = _users_block(spec, level, in_channels, out_channels)
            activation = nn.Identity()
        self.skip = build_part(spec.skip, SKIPS, Skip, level, skip_channels, out_channels)
        scale = spec.skip.layer_scale
        self.scale = nn.Parameter(level.per_channel(out_channels, scale)) if scale else None
        self.stochastic_depth = spec.skip.stochastic_depth
        self.activation = activation
        self.dropout = level.layer("Dropout", model.dropout) if model.dropout else nn.Identity()

    def forward(self, x: Tensor, skipped: Tensor) -> Tensor:
        x = self.branch(x)
        if not isinstance(self.skip, NoSkip):
            if self.scale is not None:
                x = x * self.scale
            if self.stochastic_depth and self.training:
                per_sample = x.new_ones(len(x), *[1] * (x.ndim - 1))
                x = x * F.dropout(per_sample, self.stochastic_depth)
            x = x + self.skip(skipped)
        return self.dropout(self.activation(x))


class Blocks(nn.ModuleList):
    """A level's `model.width` blocks. The first one's skip may carry other than its input."""

    def __init__(
        self, spec: NetworkSpec, level: Level, in_channels: int, channels: int, skip_channels: int
    ) -> None:
        first = Block(spec, level, in_channels, channels, skip_channels)
        rest = [
            Block(spec, level, channels, channels, channels) for _ in range(spec.model.width - 1)
        ]
        super().__init__([first, *rest])

    def forward(self, x: Tensor, skipped: Tensor) -> Tensor:
        for block in self:
            x = skipped = block(x, skipped)
        return x
