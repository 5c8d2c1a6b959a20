"""The way down: an image in, a feature map per level out."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from segexp.models.blocks import Blocks, build_part
from segexp.models.layers import fix_uniform_layers, written_out
from segexp.models.sampling import DOWNSAMPLINGS, Downsampling
from segexp.models.stems import STEMS, Stem
from segexp.models.timm_models import create_features
from segexp.specs.network import NetworkSpec


class Encoder(nn.Module):
    """`forward` gives one map per entry of `channels` and `strides`, finest first."""

    channels: tuple[int, ...]
    strides: tuple[int, ...]
    decoder_stride: int  # where the decoder stops and the head takes over
    fixed_size: tuple[int, int] | None = None  # if set, every image is resized to it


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


class TimmEncoder(Encoder):
    """A decoder level whose stride has no map, such as a ResNet's last, gets no lateral signal."""

    decoder_stride = 1

    def __init__(self, name: str, in_channels: int) -> None:
        super().__init__()
        self.features = features = create_features(name, in_channels)
        if features.pretrained_cfg.get("fixed_input_size"):
            self.fixed_size = features.pretrained_cfg["input_size"][1:]
        self.channels_last = getattr(features, "output_fmt", None) == "NHWC"
        # Of several maps with one stride, as in a vision transformer, the deepest.
        reductions, channels = features.feature_info.reduction(), features.feature_info.channels()
        self.picked = {2 ** round(math.log2(r)): index for index, r in enumerate(reductions)}
        self.strides = tuple(self.picked)
        self.channels = tuple(channels[index] for index in self.picked.values())

    def forward(self, x: Tensor) -> list[Tensor]:
        height, width = x.shape[-2:]
        maps = self.features(_resized(x, self.fixed_size) if self.fixed_size else x)
        if self.channels_last:
            maps = [one.permute(0, 3, 1, 2) for one in maps]
        return [
            _resized(maps[index], ((height + stride - 1) // stride, (width + stride - 1) // stride))
            for stride, index in self.picked.items()
        ]


def _resized(x: Tensor, size: tuple[int, int]) -> Tensor:
    return x if x.shape[-2:] == tuple(size) else F.interpolate(x, size, mode="bilinear")


def build_encoder(spec: NetworkSpec, in_channels: int) -> Encoder:
    if spec.model.encoder:
        return TimmEncoder(spec.model.encoder, in_channels)
    return UNetEncoder(spec, in_channels)
