"""What training and inference ask of any segmentation network."""

import torch.nn.functional as F
from torch import Tensor, nn


class Network(nn.Module):
    """Takes images (batch, channels, H, W) of any size to logits (batch, classes, H, W)."""

    stride: int  # `heads` needs sizes that are multiples of this

    def heads(self, images: Tensor) -> list[Tensor]:
        """Full-size logits and then, while training, any coarser ones to supervise."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.outputs(images)[0]

    def outputs(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[-2:]
        padded = F.pad(images, (0, self._padding(width), 0, self._padding(height)))
        return [
            logits[..., : height // scale, : width // scale]
            for logits in self.heads(padded)
            for scale in [padded.shape[-1] // logits.shape[-1]]
        ]

    @property
    def normalises_per_image(self) -> bool:
        """If so, outputs depend on the whole field of view, and must see it as in training."""
        return any(isinstance(m, nn.InstanceNorm2d | nn.GroupNorm) for m in self.modules())

    def _padding(self, size: int) -> int:
        return (size + self.stride - 1) // self.stride * self.stride - size
