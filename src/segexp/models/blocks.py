"""Hidy's basic block, and the run of blocks that makes up a level."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segexp.errors import UserError
from segexp.models.layers import ACTIVATIONS, conv_norm
from segexp.models.skips import SKIPS, NoSkip, Skip
from segexp.plugins import find_class
from segexp.specs.network import NetworkSpec, Part


def build_part(part: Part, table: Mapping[str, type], base: type, *arguments: object) -> Any:
    try:
        return find_class(part.name, table, base)(*arguments, **part.options)
    except TypeError as error:
        raise UserError(f"Cannot build {base.__name__.lower()} {part.name}: {error}") from error


class Block(nn.Module):
    """Convolutions with an optional skip around them, added before the last activation."""

    def __init__(
        self, spec: NetworkSpec, in_channels: int, out_channels: int, skip_channels: int
    ) -> None:
        super().__init__()
        model = spec.model
        layers = conv_norm(model, in_channels, out_channels)
        for _ in range(model.convs - 1):
            layers.append(ACTIVATIONS[model.activation]())
            layers += conv_norm(model, out_channels, out_channels)
        self.branch = nn.Sequential(*layers)
        self.skip = build_part(spec.skip, SKIPS, Skip, skip_channels, out_channels)
        scale = spec.skip.layer_scale
        self.scale = nn.Parameter(torch.full((out_channels, 1, 1), scale)) if scale else None
        self.stochastic_depth = spec.skip.stochastic_depth
        self.activation = ACTIVATIONS[model.activation]()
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
