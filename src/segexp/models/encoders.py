"""The way down: an image in, a feature map per level out."""

from torch import Tensor, nn

from segexp.models.blocks import Blocks, build_part
from segexp.models.layers import fix_uniform_layers, written_out
from segexp.models.sampling import DOWNSAMPLINGS, Downsampling
from segexp.models.stems import STEMS, Stem
from segexp.specs.network import NetworkSpec


class Encoder(nn.Module):
    """`forward` gives one map per entry of `channels` and `strides`, finest first."""

    channels: tuple[int, ...]
    strides: tuple[int, ...]
    decoder_stride: int  # where the decoder stops and the head takes over


class EncoderLevel(nn.Module):
    def __init__(self, spec: NetworkSpec, entry: Stem | Downsampling, channels: int) -> None:
        super().__init__()
        self.entry = entry
        self.blocks = Blocks(spec, entry.out_channels, channels, entry.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        return self.blocks(x, x)


class UNetEncoder(Encoder):
    def __init__(self, spec: NetworkSpec, in_channels: int) -> None:
        super().__init__()
        self.channels = spec.model.level_channels
        stem = build_part(spec.stem, STEMS, Stem, in_channels, self.channels[0], spec.model)
        self.levels = nn.ModuleList([EncoderLevel(spec, stem, self.channels[0])])
        for above, channels in zip(self.channels, self.channels[1:], strict=False):
            down = build_part(spec.downsampling, DOWNSAMPLINGS, Downsampling, above, channels)
            self.levels.append(EncoderLevel(spec, down, channels))
        self.strides = tuple(stem.stride * 2**level for level in range(len(self.channels)))
        self.decoder_stride = stem.stride
        fix_uniform_layers(self, spec.model)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [written_out(x := level(x)) for level in self.levels]


def build_encoder(spec: NetworkSpec, in_channels: int) -> Encoder:
    return UNetEncoder(spec, in_channels)
