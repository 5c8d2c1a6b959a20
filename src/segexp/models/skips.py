"""Skip connections around a block. Each takes the block's input to its output's channels."""

import math

from torch import Tensor, nn

from segexp.models.layers import PLANE, Level, pad_channels


class Skip(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = out_channels


class NoSkip(Skip):
    """Marks a plain block; it is never called."""


class ZeroPad(Skip):
    def forward(self, x: Tensor) -> Tensor:
        return pad_or_cut_channels(x, self.out_channels)


class Repeat(Skip):
    def forward(self, x: Tensor) -> Tensor:
        copies = math.ceil(self.out_channels / self.in_channels)
        return x.repeat(1, copies, *[1] * (x.ndim - 2))[:, : self.out_channels]


class Projection(Skip):
    def __init__(self, in_channels: int, out_channels: int, level: Level = PLANE) -> None:
        super().__init__(in_channels, out_channels)
        self.conv = level.conv(in_channels, out_channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)


def pad_or_cut_channels(x: Tensor, channels: int) -> Tensor:
    missing = channels - x.shape[1]
    return pad_channels(x, 0, missing) if missing > 0 else x[:, :channels]


SKIPS: dict[str, type[Skip]] = {
    "none": NoSkip,
    "zero_pad": ZeroPad,
    "repeat": Repeat,
    "projection": Projection,
}
