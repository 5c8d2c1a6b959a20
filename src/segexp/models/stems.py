"""What happens to the image before the first block."""

from torch import nn

from segexp.models.layers import ACTIVATIONS, conv_norm
from segexp.specs.network import ModelSpec


class Stem(nn.Sequential):
    """Built as `Stem(in_channels, first_level_channels, model)`."""

    out_channels: int
    stride = 1


class NoStem(Stem):
    def __init__(self, in_channels: int, channels: int, model: ModelSpec) -> None:
        super().__init__()
        self.out_channels = in_channels


class ConvStem(Stem):
    kernel = 3

    def __init__(self, in_channels: int, channels: int, model: ModelSpec) -> None:
        layers = conv_norm(model, in_channels, channels, self.kernel, self.stride)
        super().__init__(*layers, ACTIVATIONS[model.activation]())
        self.out_channels = channels


class PatchStem(ConvStem):
    """Halves the resolution at once; the head then predicts 2x2 pixels from each position.

    Full-resolution levels have few channels, so they wait on memory and learn little per FLOP.
    """

    kernel = 4
    stride = 2


STEMS: dict[str, type[Stem]] = {"none": NoStem, "conv": ConvStem, "patch": PatchStem}
