"""Hidy's basic block, and the run of blocks that makes up a level."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segexp.models.layers import ACTIVATIONS, conv_norm
from segexp.models.skips import SKIPS, NoSkip, Skip
from segexp.plugins import construct, find_class, parameters_of
from segexp.specs.base import Part
from segexp.specs.network import ModelSpec, NetworkSpec


def build_part(part: Part, table: Mapping[str, type], base: type, *arguments: object) -> Any:
    return construct(part.name, find_class(part.name, table, base), *arguments, **part.options)


class PlainBlock(nn.Sequential):
    """`model.convs` times a convolution, a norm and an activation. Build your own block on it."""

    def __init__(self, in_channels: int, out_channels: int, model: ModelSpec | None = None) -> None:
        model = model or ModelSpec()
        layers = []
        for channels in (in_channels, *[out_channels] * (model.convs - 1)):
            layers += [*conv_norm(model, channels, out_channels), ACTIVATIONS[model.activation]()]
        super().__init__(*layers)


def _users_block(spec: NetworkSpec, in_channels: int, out_channels: int) -> nn.Module:
    kind = find_class(spec.block.name, {"plain": PlainBlock}, nn.Module)
    parameters = parameters_of(kind)
    offered = {"spatial_dims": 2, "model": spec.model}
    options = {key: value for key, value in offered.items() if key in parameters}
    options |= spec.block.options
    if {"in_channels", "out_channels"} <= parameters.keys():
        options |= {"in_channels": in_channels, "out_channels": out_channels}
        return construct(spec.block.name, kind, **options)
    return construct(spec.block.name, kind, in_channels, out_channels, **options)


class Block(nn.Module):
    """A block with an optional skip around it. In the plain one it joins before the activation."""

    def __init__(
        self, spec: NetworkSpec, in_channels: int, out_channels: int, skip_channels: int
    ) -> None:
        super().__init__()
        model = spec.model
        if spec.block.name == "plain":
            *layers, activation = PlainBlock(in_channels, out_channels, model)
            self.branch: nn.Module = nn.Sequential(*layers)
        else:
            self.branch, activation = _users_block(spec, in_channels, out_channels), nn.Identity()
        self.skip = build_part(spec.skip, SKIPS, Skip, skip_channels, out_channels)
        scale = spec.skip.layer_scale
        self.scale = nn.Parameter(torch.full((out_channels, 1, 1), scale)) if scale else None
        self.stochastic_depth = spec.skip.stochastic_depth
        self.activation = activation
        self.dropout = nn.Dropout2d(model.dropout) if model.dropout else nn.Identity()

    def forward(self, x: Tensor, skipped: Tensor) -> Tensor:
        x = self.branch(x)
        if not isinstance(self.skip, NoSkip):
            if self.scale is not None:
                x = x * self.scale
            if self.stochastic_depth and self.training:
                x = x * F.dropout(x.new_ones(len(x), 1, 1, 1), self.stochastic_depth)
            x = x + self.skip(skipped)
        return self.dropout(self.activation(x))


class Blocks(nn.ModuleList):
    """A level's `model.width` blocks. The first one's skip may carry other than its input."""

    def __init__(
        self, spec: NetworkSpec, in_channels: int, channels: int, skip_channels: int
    ) -> None:
        first = Block(spec, in_channels, channels, skip_channels)
        rest = [Block(spec, channels, channels, channels) for _ in range(spec.model.width - 1)]
        super().__init__([first, *rest])

    def forward(self, x: Tensor, skipped: Tensor) -> Tensor:
        for block in self:
            x = skipped = block(x, skipped)
        return x
