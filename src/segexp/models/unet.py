"""The one U-Net, described by Hidy's attributes."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from segexp.errors import UserError
from segexp.models.blocks import Blocks, build_part
from segexp.models.encoders import build_encoder
from segexp.models.init import initialise
from segexp.models.laterals import LATERALS, Lateral, NoLateral
from segexp.models.layers import Level, pad_channels
from segexp.models.network import Network, normalises_per_image
from segexp.models.sampling import UPSAMPLINGS, Upsampling
from segexp.models.skips import pad_or_cut_channels
from segexp.specs.data import Plan
from segexp.specs.geometry import Axes, suit
from segexp.specs.network import NetworkSpec


class DecoderLevel(nn.Module):
    def __init__(
        self,
        spec: NetworkSpec,
        level: Level,
        below_channels: int,
        lateral_channels: int | None,
        channels: int,
    ) -> None:
        super().__init__()
        self.up = build_part(
            spec.upsampling, UPSAMPLINGS, Upsampling, level, below_channels, channels
        )
        self.lateral = (
            build_part(spec.lateral, LATERALS, Lateral, level, channels, lateral_channels)
            if lateral_channels
            else NoLateral(channels, 0)
        )
        self.blocks = Blocks(spec, level, self.lateral.out_channels, channels, channels)
        self.skip_carries_lateral = spec.skip.decoder == "both"

    def forward(self, below: Tensor, lateral: Tensor | None) -> Tensor:
        skipped = below = self.up(below)
        if self.skip_carries_lateral and lateral is not None:
            skipped = below + pad_or_cut_channels(lateral, below.shape[1])
        return self.blocks(self.lateral(below, lateral), skipped)


class Head(nn.Module):
    """Logits for a block of `scale` voxels at each position."""

    def __init__(
        self, level: Level, channels: int, classes: int, scale: Axes, sigmoid: bool
    ) -> None:
        super().__init__()
        self.scale, self.sigmoid = scale, sigmoid
        self.conv = level.conv(channels, (classes - sigmoid) * math.prod(scale), 1)

    def forward(self, x: Tensor) -> Tensor:
        logits = _channels_to_space(self.conv(x), self.scale)
        # A softmax against a background logit of zero is the sigmoid.
        return pad_channels(logits, 1, 0) if self.sigmoid else logits


def _channels_to_space(x: Tensor, scale: Axes) -> Tensor:
    if len(scale) == 2:
        return F.pixel_shuffle(x, scale[0])
    size = [side * by for side, by in zip(x.shape[2:], scale, strict=True)]
    # Two copies, within rows and then of whole rows, take a third of the time of one.
    rows = x.movedim(1, -1).unflatten(-1, (-1, *scale)).movedim(3, -2)
    rows = rows.flatten(3).view(rows.shape)  # unlike contiguous(), it copies the gradient too
    return rows.permute(0, 3, 1, 4, 2, 5, 6, 7).reshape(x.shape[0], -1, *size)


class Rescale(nn.Module):
    """Takes each input channel to the intensities that a pretrained encoder knows."""

    scale: Tensor
    shift: Tensor

    def __init__(self, level: Level, channels: int) -> None:
        super().__init__()
        self.scale = nn.Buffer(level.per_channel(channels, 1.0))
        self.shift = nn.Buffer(level.per_channel(channels, 0.0))

    def forward(self, images: Tensor) -> Tensor:
        return images * self.scale + self.shift


class UNet(Network):
    """A U-Net in 2D or 3D. `classes` counts the background.

    Describe it by a spec, or by keywords named as on the command line:

        UNet(in_channels=1, classes=4, depth=4, channels=16, skip="repeat", init="orthogonal")

    In 3D, `anisotropy` (the slice gap over the pixel size) and `patch_size` decide along which
    axes each level convolves and pools.
    """

    def __init__(
        self,
        in_channels: int = 1,
        classes: int = 2,
        spec: NetworkSpec | None = None,
        *,
        spatial_dims: int = 2,
        anisotropy: float = 1.0,
        patch_size: Sequence[int] | None = None,
        seed: int = 0,
        **choices: Any,
    ) -> None:
        super().__init__()
        if spec and choices:
            raise UserError("Describe a UNet by a spec or by keywords, not both.")
        spec = spec or NetworkSpec.from_keywords(choices)
        if choices and spec.init.weights:
            raise UserError("UNet reads no weights. Use init=pretrained with segexp.fit or train.")
        model = spec.model
        if model.architecture != "unet":
            raise UserError(f"{model.architecture} is another network, and not this U-Net.")
        self.spec, self.in_channels, self.classes = spec, in_channels, classes
        self.image = image = _input_level(spec, spatial_dims, anisotropy, patch_size)
        self.rescale = Rescale(image, in_channels) if spec.init.weights else nn.Identity()
        self.encoder = encoder = build_encoder(spec, in_channels, image)
        self.stride = encoder.geometry[-1].scale

        level_count = len(encoder.geometry) - 1
        if model.encoder and isinstance(model.channels, tuple) and level_count != model.depth:
            raise UserError(
                f"{model.encoder} needs {level_count} decoder levels. Give model.channels as one "
                "number."
            )
        laterals = dict(zip(encoder.taps, encoder.channels, strict=True))
        channels = [*model.decoder_channels(level_count), encoder.channels[-1]]
        self.decoder = nn.ModuleList(
            DecoderLevel(spec, level, channels[place + 1], laterals.get(place), channels[place])
            for place, level in reversed(list(enumerate(encoder.geometry[:-1])))
        )

        sigmoid = model.output == "sigmoid"
        self.head = Head(image, channels[0], classes, encoder.geometry[0].scale, sigmoid)
        self.coarse_heads = nn.ModuleList(
            Head(image, count, classes, image.per_axis(1), sigmoid)
            for count in channels[1:][: model.deep_supervision]
        )
        initialise(self, spec.init.scheme, seed)
        if not spec.has_plugins:
            # Resizing to a fixed size makes the scale depend on the field of view.
            self.sees_whole_image = normalises_per_image(self) or encoder.fixed_size is not None
        self.frozen_encoder = spec.init.freeze
        if self.frozen_encoder:
            encoder.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen_encoder:
            self.encoder.eval()  # or its batch norms would still change
        return self

    def set_logit_biases(self, biases: Tensor) -> None:
        for head in (self.head, *self.coarse_heads):
            head.get_parameter("conv.bias").copy_(
                biases[int(head.sigmoid) :].repeat_interleave(math.prod(head.scale))
            )

    def fit_to(self, plan: Plan) -> None:
        needed = plan.in_channels, len(plan.classes) + 1
        if needed != (self.in_channels, self.classes):
            raise UserError("These data need UNet(in_channels={}, classes={}).".format(*needed))
        # A checkpoint is built again from its plan, so the two must agree.
        if not suit([self.image, *self.encoder.geometry], plan):
            raise UserError(
                f"These data need UNet(spatial_dims={plan.spatial_dims}, "
                f"anisotropy={plan.anisotropy}, patch_size={plan.patch_size})."
            )
        if self.spec.has_plugins and "channels_last" not in vars(self):
            self.choose_memory_format(plan)

    def logit_layers(self) -> list[nn.Module]:
        return [self.head, *self.coarse_heads]

    def heads(self, images: Tensor) -> list[Tensor]:
        features = self.encoder(self.rescale(images))
        laterals = dict(zip(self.encoder.taps, features, strict=True))
        maps = [features[-1]]
        for place, level in zip(reversed(range(len(self.decoder))), self.decoder, strict=True):
            maps.insert(0, level(maps[0], laterals.get(place)))
        heads = self.logit_layers() if self.training else [self.head]
        return [head(x) for head, x in zip(heads, maps, strict=False)]


def _input_level(
    spec: NetworkSpec, spatial_dims: int, anisotropy: float, patch_size: Sequence[int] | None
) -> Level:
    if spatial_dims not in (2, 3) or (patch_size and len(patch_size) != spatial_dims):
        raise UserError("spatial_dims is 2 or 3, and a patch_size has that many sides.")
    if spatial_dims == 2 and spec.model.flat_levels:
        raise UserError("model.flat_levels has no effect in 2D. Leave it out, or use model=unet3d.")
    sides = tuple(patch_size) if patch_size else None
    return Level(spatial_dims, anisotropy, sides, spec.model.flat_levels)
