"""What happens to the image before the first block."""

from torch import nn

from segexp.models.layers import PLANE, Level
from segexp.specs.geometry import Axes
from segexp.specs.network import ModelSpec


class Stem(nn.Sequential):
    """Built as `Stem(in_channels, first_level_channels, model)`."""

    out_channels: int
    stride: int | Axes = 1


class NoStem(Stem):
    def __init__(self, in_channels: int, channels: int, model: ModelSpec) -> None:
        super().__init__()
        self.out_channels = in_channels


class ConvStem(Stem):
    def __init__(
        self, in_channels: int, channels: int, model: ModelSpec, level: Level = PLANE
    ) -> None:
        super().__init__(*level.conv_norm_activation(model, in_channels, channels))
        self.out_channels = channels


class PatchStem(Stem):
    """Halves the resolution at once; the head then predicts 2x2 pixels from each position.

    Full-resolution levels have few channels, so they wait on memory and learn little per FLOP.
    """

    def __init__(
        self, in_channels: int, channels: int, model: ModelSpec, level: Level = PLANE
    ) -> None:
        stride = level.stride
        kernel = tuple(4 if by > 1 else side for by, side in zip(stride, level.kernel, strict=True))
        super().__init__(*level.conv_norm_activation(model, in_channels, channels, kernel, stride))
        self.out_channels, self.stride = channels, stride


STEMS: dict[str, type[Stem]] = {"none": NoStem, "conv": ConvStem, "patch": PatchStem}
