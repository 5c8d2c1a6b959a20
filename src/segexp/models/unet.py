"""The one U-Net, described by Hidy's attributes."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segexp.errors import UserError
from segexp.models.blocks import Blocks, build_part
from segexp.models.encoders import build_encoder
from segexp.models.init import initialise
from segexp.models.laterals import LATERALS, Lateral, NoLateral
from segexp.models.network import Network, normalises_per_image
from segexp.models.sampling import UPSAMPLINGS, Upsampling
from segexp.models.skips import pad_or_cut_channels
from segexp.specs.data import Plan
from segexp.specs.network import NetworkSpec


class DecoderLevel(nn.Module):
    def __init__(
        self, spec: NetworkSpec, below_channels: int, lateral_channels: int | None, channels: int
    ) -> None:
        super().__init__()
        self.up = build_part(spec.upsampling, UPSAMPLINGS, Upsampling, below_channels, channels)
        self.lateral = (
            build_part(spec.lateral, LATERALS, Lateral, channels, lateral_channels)
            if lateral_channels
            else NoLateral(channels, 0)
        )
        self.blocks = Blocks(spec, self.lateral.out_channels, channels, channels)
        self.skip_carries_lateral = spec.skip.decoder == "both"

    def forward(self, below: Tensor, lateral: Tensor | None) -> Tensor:
        skipped = below = self.up(below)
        if self.skip_carries_lateral and lateral is not None:
            skipped = below + pad_or_cut_channels(lateral, below.shape[1])
        return self.blocks(self.lateral(below, lateral), skipped)


class Head(nn.Module):
    """Logits for `scale` x `scale` pixels at each position."""

    def __init__(self, channels: int, classes: int, scale: int, sigmoid: bool) -> None:
        super().__init__()
        self.scale, self.sigmoid = scale, sigmoid
        self.conv = nn.Conv2d(channels, (classes - sigmoid) * scale**2, 1)

    def forward(self, x: Tensor) -> Tensor:
        logits = F.pixel_shuffle(self.conv(x), self.scale)
        # A softmax against a background logit of zero is the sigmoid.
        return F.pad(logits, (0, 0, 0, 0, 1, 0)) if self.sigmoid else logits


class Rescale(nn.Module):
    """Takes each input channel to the intensities that a pretrained encoder knows."""

    scale: Tensor
    shift: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.ones(channels, 1, 1))
        self.shift = nn.Buffer(torch.zeros(channels, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return images * self.scale + self.shift


class UNet(Network):
    """A 2D U-Net. `classes` counts the background.

    Describe it by a spec, or by keywords named as on the command line:

        UNet(in_channels=1, classes=4, depth=4, channels=16, skip="repeat", init="orthogonal")
    """

    def __init__(
        self,
        in_channels: int = 1,
        classes: int = 2,
        spec: NetworkSpec | None = None,
        *,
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
        self.rescale = Rescale(in_channels) if spec.init.weights else nn.Identity()
        self.encoder = encoder = build_encoder(spec, in_channels)
        self.stride = encoder.strides[-1]

        level_count = (self.stride // encoder.decoder_stride).bit_length() - 1
        self.decoder_strides = [self.stride >> level for level in range(1, level_count + 1)]
        if model.encoder and isinstance(model.channels, tuple) and level_count != model.depth:
            raise UserError(
                f"{model.encoder} needs {level_count} decoder levels. Give model.channels as one "
                "number."
            )
        lateral_channels = dict(zip(encoder.strides, encoder.channels, strict=True))
        channels = [encoder.channels[-1], *reversed(model.channels_of(level_count))]
        self.decoder = nn.ModuleList(
            DecoderLevel(spec, channels[level], lateral_channels.get(stride), channels[level + 1])
            for level, stride in enumerate(self.decoder_strides)
        )

        sigmoid = model.output == "sigmoid"
        self.head = Head(channels[-1], classes, encoder.decoder_stride, sigmoid)
        self.coarse_heads = nn.ModuleList(
            Head(count, classes, 1, sigmoid) for count in channels[-2::-1][: model.deep_supervision]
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
                biases[int(head.sigmoid) :].repeat_interleave(head.scale**2)
            )

    def fit_to(self, plan: Plan) -> None:
        needed = plan.in_channels, len(plan.classes) + 1
        if needed != (self.in_channels, self.classes):
            raise UserError("These data need UNet(in_channels={}, classes={}).".format(*needed))
        if self.spec.has_plugins and "memory_format" not in vars(self):
            self.choose_memory_format(plan)

    def logit_layers(self) -> list[nn.Module]:
        return [self.head, *self.coarse_heads]

    def heads(self, images: Tensor) -> list[Tensor]:
        features = self.encoder(self.rescale(images))
        laterals = dict(zip(self.encoder.strides, features, strict=True))
        maps = [features[-1]]
        for stride, level in zip(self.decoder_strides, self.decoder, strict=True):
            maps.insert(0, level(maps[0], laterals.get(stride)))
        heads = self.logit_layers() if self.training else [self.head]
        return [head(x) for head, x in zip(heads, maps, strict=False)]
