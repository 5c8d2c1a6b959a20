"""Moving between levels."""

from torch import nn


class Downsampling(nn.Sequential):
    """Halves the size. Built as `Downsampling(in_channels, next_level_channels)`."""

    out_channels: int


class MaxPool(Downsampling):
    def __init__(self, in_channels: int, level_channels: int) -> None:
        super().__init__(nn.MaxPool2d(2))
        self.out_channels = in_channels


class AvgPool(Downsampling):
    def __init__(self, in_channels: int, level_channels: int) -> None:
        super().__init__(nn.AvgPool2d(2))
        self.out_channels = in_channels


class ChannelConv(Downsampling):
    def __init__(self, in_channels: int, level_channels: int) -> None:
        super().__init__(nn.Conv2d(in_channels, level_channels, 2, stride=2))
        self.out_channels = level_channels


class StridedConv(ChannelConv):
    def __init__(self, in_channels: int, level_channels: int) -> None:
        super().__init__(in_channels, in_channels)


class Upsampling(nn.Sequential):
    """Doubles the size. Built as `Upsampling(in_channels, out_channels)`."""


class Transposed(Upsampling):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(nn.ConvTranspose2d(in_channels, out_channels, 2, stride=2))


class Nearest(Upsampling):
    mode = "nearest"

    def __init__(self, in_channels: int, out_channels: int) -> None:
        # The two commute, and the convolution costs a quarter as much first.
        super().__init__(
            nn.Conv2d(in_channels, out_channels, 1), nn.Upsample(scale_factor=2, mode=self.mode)
        )


class Bilinear(Nearest):
    mode = "bilinear"


DOWNSAMPLINGS: dict[str, type[Downsampling]] = {
    "maxpool": MaxPool,
    "avgpool": AvgPool,
    "conv": StridedConv,
    "conv_channel": ChannelConv,
}
UPSAMPLINGS: dict[str, type[Upsampling]] = {
    "transposed": Transposed,
    "bilinear": Bilinear,
    "nearest": Nearest,
}
