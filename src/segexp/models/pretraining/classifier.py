"""A U-Net's encoder as an image classifier, for pretraining."""

from torch import Tensor, nn

from segexp.models.encoders import build_encoder
from segexp.models.init import initialise, seeded
from segexp.specs.network import NetworkSpec


class Classifier(nn.Module):
    """Takes RGB images (batch, 3, H, W) to logits (batch, classes)."""

    def __init__(self, spec: NetworkSpec, classes: int, seed: int) -> None:
        super().__init__()
        with seeded(seed, "construction"):
            self.encoder = build_encoder(spec, 3)
            self.head = nn.Linear(self.encoder.channels[-1], classes)
        initialise(self, spec.init.scheme, seed)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images)[-1].mean((2, 3)))
