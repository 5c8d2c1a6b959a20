"""Moving between levels. `level` is the finer of the two, whose `stride` says which axes change."""

from torch import nn

from segexp.models.layers import PLANE, Level


class Downsampling(nn.Sequential):
    """Halves the size. Built as `Downsampling(in_channels, next_level_channels)`."""

    out_channels: int


class MaxPool(Downsampling):
    def __init__(self, in_channels: int, level_channels: int, level: Level = PLANE) -> None:
        super().__init__(level.layer("MaxPool", level.stride))
        self.out_channels = in_channels


class AvgPool(Downsampling):
    def __init__(self, in_channels: int, level_channels: int, level: Level = PLANE) -> None:
        super().__init__(level.layer("AvgPool", level.stride))
        self.out_channels = in_channels


class ChannelConv(Downsampling):
    def __init__(self, in_channels: int, level_channels: int, level: Level = PLANE) -> None:
        super().__init__(level.conv(in_channels, level_channels, level.stride, level.stride))
        self.out_channels = level_channels


class StridedConv(ChannelConv):
    def __init__(self, in_channels: int, level_channels: int, level: Level = PLANE) -> None:
        super().__init__(in_channels, in_channels, level)


class Upsampling(nn.Sequential):
    """Doubles the size. Built as `Upsampling(in_channels, out_channels)`."""


class Transposed(Upsampling):
    def __init__(self, in_channels: int, out_channels: int, level: Level = PLANE) -> None:
        stride = level.stride
        super().__init__(level.layer("ConvTranspose", in_channels, out_channels, stride, stride))


class Nearest(Upsampling):
    mode = "nearest"

    def __init__(self, in_channels: int, out_channels: int, level: Level = PLANE) -> None:
        mode = "trilinear" if (self.mode, level.spatial_dims) == ("bilinear", 3) else self.mode
        # The two commute, and the convolution costs a fraction as much first.
        super().__init__(
            level.conv(in_channels, out_channels, 1),
            nn.Upsample(scale_factor=level.stride, mode=mode),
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
