"""What training and inference ask of any segmentation network."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segexp.models.layers import channels_last, convolutions, leading
from segexp.models.shallow_maps import guarding_shallow_maps
from segexp.seeds import forked_generators
from segexp.specs.data import Plan
from segexp.specs.geometry import Axes

_STRIP_LENGTH = 2048  # pixels; far more than the receptive field of convolutions alone


class Network(nn.Module):
    """Takes images (batch, channels, *size) of any size to logits (batch, classes, *size)."""

    stride: Axes  # `heads` needs sizes that are multiples of this
    in_channels: int
    classes: int  # the background included
    description: dict[str, Any] | None = None  # the spec and plan that it was built from
    channels_last = True  # the layout in which convolutions are fastest
    # True if the output depends on the whole field of view, which must then be as in training.
    # None, for others' code, leaves `needs_sliding_window` to find that out.
    sees_whole_image: bool | None = None

    def heads(self, images: Tensor) -> list[Tensor]:
        """Full-size logits and then, while training, any coarser ones to supervise."""
        raise NotImplementedError

    def input_layers(self) -> list[nn.Module]:
        """The layers that read the image."""
        return [*convolutions(self)[:1]]

    def logit_layers(self) -> list[nn.Module]:
        """The layers that write logits."""
        raise NotImplementedError

    def set_logit_biases(self, biases: Tensor) -> None:
        """One for each class. The background's is 0."""
        raise NotImplementedError

    def fit_to(self, plan: Plan) -> None:
        """Refuse data that the network does not fit, or adapt to them."""

    def forward(self, images: Tensor) -> Tensor:
        return self.outputs(images)[0]

    def outputs(self, images: Tensor) -> list[Tensor]:
        if not self.channels_last:
            images = images.contiguous()
        size = images.shape[2:]
        with guarding_shallow_maps(images):
            if all(by == 1 for by in self.stride):
                return self.heads(images)
            padded = self.padded(size)
            margins = [more - side for more, side in zip(padded, size, strict=True)]
            heads = self.heads(F.pad(images, [n for end in margins[::-1] for n in (0, end)]))
        return [_cropped(logits, padded, size) for logits in heads]

    def padded(self, size: Sequence[int]) -> Axes:
        return tuple((side + by - 1) // by * by for side, by in zip(size, self.stride, strict=True))

    def memory_format(self, tensor: Tensor) -> torch.memory_format:
        return channels_last(tensor) if self.channels_last else torch.contiguous_format

    def place(self, device: torch.device | str) -> Self:
        self.to(device)
        for weight in self.parameters():
            if weight.ndim > 3:
                weight.data = weight.data.to(memory_format=self.memory_format(weight))
        return self

    def choose_memory_format(self, plan: Plan) -> None:
        """Channels last, unless others' code calls `view` on a feature map."""
        device = next(self.parameters()).device
        self.channels_last = True
        try:
            self.place(device).try_on(torch.zeros(2, plan.in_channels, *plan.patch_size))
        except Exception:
            self.channels_last = False
            self.place(device)

    def needs_sliding_window(self) -> bool:
        if len(self.stride) == 3:  # a whole scan's feature maps may not fit in memory
            return True
        if self.sees_whole_image is None:
            self.sees_whole_image = self._reaches_across_a_strip()
        return self.sees_whole_image

    def try_on(self, images: Tensor) -> Tensor:
        """Logits from a pass that leaves no trace: no statistics move, and no generator."""
        modes = {layer: layer.training for layer in self.modules()}
        device = next(self.parameters()).device
        try:
            with torch.no_grad(), forked_generators(0, device):
                return self.eval()(images.to(device))
        finally:
            for layer, training in modes.items():
                layer.training = training

    def _reaches_across_a_strip(self) -> bool:
        """Global pooling, attention and norms of one image all carry a NaN to the far end."""
        strip = torch.zeros(1, self.in_channels, max(2 * self.stride[0], 32), _STRIP_LENGTH)
        strip[..., :16] = torch.nan
        try:
            return bool(self.try_on(strip)[..., -1].isnan().any())
        except Exception:  # it takes only some sizes
            return True


def _cropped(logits: Tensor, padded: Axes, size: Sequence[int]) -> Tensor:
    """Without the padding, at whatever resolution the logits have."""
    sides = zip(size, padded, logits.shape[2:], strict=True)
    return leading(logits, [side // (whole // own) for side, whole, own in sides])


def normalises_per_image(network: nn.Module) -> bool:
    norms = nn.InstanceNorm2d | nn.InstanceNorm3d | nn.GroupNorm
    return any(isinstance(layer, norms) for layer in network.modules())
