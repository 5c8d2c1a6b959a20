"""The way down: an image in, a feature map per level out."""

import math
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from segexp.errors import UserError
from segexp.models.blocks import Blocks, build_part
from segexp.models.layers import PLANE, Level
from segexp.models.sampling import DOWNSAMPLINGS, Downsampling
from segexp.models.stems import STEMS, Stem
from segexp.models.timm_models import create_features
from segexp.models.uniform import fix_uniform_layers, written_out
from segexp.specs.network import NetworkSpec


class Encoder(nn.Module):
    """`forward` gives one map per entry of `channels` and `taps`, finest first."""

    geometry: list[Level]  # from where the decoder stops, down to the bottom
    taps: tuple[int, ...]  # each map's place in that list
    channels: tuple[int, ...]
    fixed_size: tuple[int, int] | None = None  # if set, every image is resized to it


class EncoderLevel(nn.Module):
    def __init__(
        self, spec: NetworkSpec, level: Level, entry: Stem | Downsampling, channels: int
    ) -> None:
        super().__init__()
        self.entry = entry
        self.blocks = Blocks(spec, level, entry.out_channels, channels, entry.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        return self.blocks(x, x)


class UNetEncoder(Encoder):
    def __init__(self, spec: NetworkSpec, in_channels: int, image: Level) -> None:
        super().__init__()
        self.channels = channels = spec.model.level_channels
        stem = build_part(spec.stem, STEMS, Stem, image, in_channels, channels[0], spec.model)
        self.geometry = image.shrunk(stem.stride).levels(len(channels))
        self.taps = tuple(range(len(channels)))
        self.levels = nn.ModuleList([EncoderLevel(spec, self.geometry[0], stem, channels[0])])
        for (above, level), sizes in zip(pairwise(self.geometry), pairwise(channels), strict=True):
            down = build_part(spec.downsampling, DOWNSAMPLINGS, Downsampling, above, *sizes)
            self.levels.append(EncoderLevel(spec, level, down, sizes[1]))
        fix_uniform_layers(self, spec.model)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [written_out(x := level(x)) for level in self.levels]


class TimmEncoder(Encoder):
    """A decoder level whose stride has no map, such as a ResNet's last, gets no lateral signal."""

    def __init__(self, name: str, in_channels: int) -> None:
        super().__init__()
        self.features = features = create_features(name, in_channels)
        if features.pretrained_cfg.get("fixed_input_size"):
            self.fixed_size = features.pretrained_cfg["input_size"][1:]
        self.channels_last = getattr(features, "output_fmt", None) == "NHWC"
        # Of several maps with one stride, as in a vision transformer, the deepest.
        reductions, channels = features.feature_info.reduction(), features.feature_info.channels()
        self.picked = {2 ** round(math.log2(r)): index for index, r in enumerate(reductions)}
        self.taps = tuple(stride.bit_length() - 1 for stride in self.picked)
        self.geometry = PLANE.levels(self.taps[-1] + 1)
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


def build_encoder(spec: NetworkSpec, in_channels: int, image: Level = PLANE) -> Encoder:
    if not spec.model.encoder:
        return UNetEncoder(spec, in_channels, image)
    if image.spatial_dims == 3:
        raise UserError(
            f"timm's {spec.model.encoder} is a 2D encoder. To let it see more than one slice, use "
            "data.spatial_dims=2 with data.context."
        )
    return TimmEncoder(spec.model.encoder, in_channels)
