"""What researchers bring."""

import random
from typing import TYPE_CHECKING

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn

from segexp.models.sampling import Downsampling, MaxPool, Upsampling

if TYPE_CHECKING:
    from segexp.specs.network import ModelSpec


class Annotated(nn.Conv2d):
    def __init__(self, in_channels: int, out_channels: int, model: ModelSpec):
        super().__init__(in_channels, out_channels, 2 * model.convs + 1, padding="same")


class Plain(nn.Module):
    """Takes sizes that are multiples of 32."""

    def __init__(self, in_channels, out_channels, width=6):
        super().__init__()
        self.out = nn.Conv2d(2 * width, out_channels, 1)
        self.first = nn.Conv2d(in_channels, width, 3, padding=1)
        self.low = nn.Conv2d(width, width, 3, padding=1)
        nn.init.constant_(self.first.bias, 0.25)

    def features(self, images):
        top = self.first(images).relu()
        low = self.low(F.avg_pool2d(top, 32))
        return torch.cat([top, F.interpolate(low, scale_factor=32.0)], 1)

    def forward(self, images):
        return self.out(self.features(images))


class SeveralOutputs(Plain):
    def forward(self, images):
        features = self.features(images)
        logits = self.out(features)
        return F.avg_pool2d(logits, 2), logits, features, features.mean()


class Halved(Plain):
    def forward(self, images):
        return {"out": F.avg_pool2d(super().forward(images), 2)}


class UnusedParameters(Plain):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)
        self.spare = nn.Conv2d(5, 5, 3)


class ReadsValues(Plain):
    def forward(self, images):
        return super().forward(images / max(images.abs().max().item(), 1))


class DrawsOnTheHost(Plain):
    def forward(self, images):
        return super().forward(images * (random.uniform(0.9, 1.1) if self.training else 1))


class UsesView(Plain):
    def forward(self, images):
        features = self.features(images)
        return self.out(features.view(len(images), -1).view(features.shape))


class OneSize(Plain):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels)
        self.position = nn.Parameter(torch.zeros(64, 64))

    def forward(self, images):
        return super().forward(images + self.position)


def one_output(in_channels, out_channels):
    return nn.Conv2d(in_channels, 1, 1)


class Excited(nn.Module):
    def __init__(self, in_channels, out_channels, gain=1.0):
        super().__init__()
        self.conv, self.gain = nn.Conv2d(in_channels, out_channels, 3, padding=1), gain

    def forward(self, x):
        x = self.conv(x).relu()
        return x * (self.gain * x.mean((2, 3), keepdim=True)).sigmoid()


class Shrinks(nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 3)


def by_index(logits, labels):
    return -(logits.log_softmax(1) * F.one_hot(labels, logits.shape[1]).movedim(-1, 1)).mean()


def upside_down(logits, targets):
    return -F.cross_entropy(logits, targets)


def shifted(images, targets, most=4):
    pixels = random.randint(1, most)
    return images.roll(pixels, -1), targets.roll(pixels, -1)


def images_only(images):
    return images


class Counts(pl.Callback):
    def __init__(self):
        self.steps = 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps += 1

    def on_train_end(self, trainer, module):
        module.network.head.conv.bias.data.fill_(self.steps)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


class EndsInSoftmax(Plain):
    def forward(self, images):
        return super().forward(images).softmax(1)


class GroupsByView(nn.Conv2d):
    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 3, padding=1)

    def forward(self, x):
        x = super().forward(x)
        return x.view(2 * len(x), -1).relu().view(x.shape)


class Blurs(nn.Sequential):
    def __init__(self, in_channels, out_channels):
        blur, fade_in = (
            nn.Conv2d(in_channels, in_channels, 1),
            nn.Conv2d(in_channels, out_channels, 1),
        )
        nn.init.constant_(blur.weight.requires_grad_(False), 0.5)
        nn.init.zeros_(fade_in.weight)
        super().__init__(blur, fade_in)


class AnyLevel(nn.Sequential):
    def __init__(self, in_channels, out_channels, level):
        super().__init__(level.conv(in_channels, out_channels), level.norm("batch", out_channels))


class BigKernel(nn.Sequential):
    def __init__(self, in_channels, out_channels, spatial_dims, kernel_size=5):
        kind = nn.Conv3d if spatial_dims == 3 else nn.Conv2d
        super().__init__(kind(in_channels, out_channels, kernel_size, padding="same"))


class EveryOther(Downsampling):
    def __init__(self, in_channels, level_channels, stride):
        super().__init__()
        self.out_channels, self.steps = in_channels, [slice(None, None, by) for by in stride]

    def forward(self, x):
        return x[(..., *self.steps)]


class AllAxes(Upsampling):
    def __init__(self, in_channels, out_channels):
        super().__init__(nn.ConvTranspose3d(in_channels, out_channels, 2, stride=2))


class OwnLevel(MaxPool):
    """Written for 2D, with a `level` that means something else."""

    def __init__(self, in_channels, level_channels, level=1):
        super().__init__(in_channels, level_channels)
        assert level == 1


def dice_of_probabilities(probabilities, targets):
    return 1 - 2 * (probabilities * targets).sum() / (probabilities.sum() + targets.sum())
