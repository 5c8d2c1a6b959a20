"""The LightningModule that learns to restore hidden squares or cubes of a scan."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from segexp.models.layers import PLANE, leading
from segexp.models.network import Network
from segexp.seeds import forked_generators
from segexp.specs.geometry import Geometry
from segexp.specs.pretrain import MaskSpec
from segexp.training.module import Optim, OuterLayers, TaskModule


class MaskedModule(TaskModule):
    """A batch is a dict with `image`. The network has an output for each of its channels."""

    def __init__(
        self, network: Network, optim: Optim, mask: MaskSpec, image: Geometry = PLANE
    ) -> None:
        super().__init__(optim)
        self.network, self.mask = network.place("cpu"), mask
        slices = max(round(mask.block / image.anisotropy), 1)  # a cube in millimetres
        self.block = (slices, mask.block, mask.block)[-image.spatial_dims :]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The restored images, and where they were hidden. All channels share one mask."""
        size = images.shape[2:]
        blocks = (math.ceil(side / block) for side, block in zip(size, self.block, strict=True))
        chosen = torch.rand(len(images), 1, *blocks, device=images.device) < self.mask.share
        hidden = leading(F.interpolate(chosen.float(), scale_factor=self.block), size)
        return self.network(images * (1 - hidden)).float(), hidden

    def batch_loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        images = batch["image"]
        return _error(images, *self(images))

    def outer_layers(self) -> OuterLayers:
        return self.network.input_layers(), self.network.logit_layers()

    def validation_step(self, batch: Mapping[str, Tensor], batch_idx: int = 0) -> None:
        images = batch["image"]
        same_blocks = forked_generators(batch_idx, self.device)  # at every epoch
        with same_blocks, _recounting_statistics(self.network, batch_idx):
            restored, hidden = self(images)
        scores = {
            "val/error": _error(images, restored, hidden),
            "val/constant": (restored.std() < 1e-6).float(),
        }
        self.log_dict(scores, batch_size=len(images), sync_dist=True)


@contextmanager
def _recounting_statistics(network: nn.Module, batch_idx: int) -> Iterator[None]:
    """Batch norms use this batch's statistics, and keep their mean over the batches so far.

    Early in training their running ones lag far behind the weights, which would spoil both the
    error and the encoder that is kept. These patches are from training scans, so nothing leaks.
    """
    momenta = {norm: norm.momentum for norm in network.modules() if isinstance(norm, _BatchNorm)}
    for norm in momenta:
        norm.train().momentum = 1 / (batch_idx + 1)
    yield
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum


def _error(images: Tensor, restored: Tensor, hidden: Tensor) -> Tensor:
    """The mean square over hidden pixels."""
    return ((restored - images).square() * hidden).mean() / hidden.mean().clamp(min=1e-6)
