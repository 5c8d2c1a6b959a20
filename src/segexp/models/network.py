"""What training and inference ask of any segmentation network."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segexp.models.layers import convolutions
from segexp.seeds import forked_generators
from segexp.specs.data import Plan

_STRIP_LENGTH = 2048  # pixels; far more than the receptive field of convolutions alone


class Network(nn.Module):
    """Takes images (batch, channels, H, W) of any size to logits (batch, classes, H, W)."""

    stride: int  # `heads` needs sizes that are multiples of this
    in_channels: int
    classes: int  # the background included
    description: dict[str, Any] | None = None  # the spec and plan that it was built from
    memory_format = torch.channels_last  # in which convolutions are fastest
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
        if self.memory_format == torch.contiguous_format:
            images = images.contiguous()
        if self.stride == 1:
            return self.heads(images)
        height, width = images.shape[-2:]
        padded = F.pad(images, (0, self._padding(width), 0, self._padding(height)))
        return [
            logits[..., : height // scale, : width // scale]
            for logits in self.heads(padded)
            for scale in [padded.shape[-1] // logits.shape[-1]]
        ]

    def place(self, device: torch.device | str) -> Self:
        self.to(device)
        for weight in self.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=self.memory_format)
        return self

    def choose_memory_format(self, plan: Plan) -> None:
        """Channels last, unless others' code calls `view` on a feature map."""
        device = next(self.parameters()).device
        self.memory_format = torch.channels_last
        try:
            self.place(device).try_on(torch.zeros(2, plan.in_channels, *plan.patch_size))
        except Exception:
            self.memory_format = torch.contiguous_format
            self.place(device)

    def needs_sliding_window(self) -> bool:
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
        strip = torch.zeros(1, self.in_channels, max(2 * self.stride, 32), _STRIP_LENGTH)
        strip[..., :16] = torch.nan
        try:
            return bool(self.try_on(strip)[..., -1].isnan().any())
        except Exception:  # it takes only some sizes
            return True

    def _padding(self, size: int) -> int:
        return (size + self.stride - 1) // self.stride * self.stride - size


def normalises_per_image(network: nn.Module) -> bool:
    return any(isinstance(m, nn.InstanceNorm2d | nn.GroupNorm) for m in network.modules())
