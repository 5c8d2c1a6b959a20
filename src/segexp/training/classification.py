"""The LightningModule that trains an encoder to classify photographs."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import MaxMetric, MinMetric
from torchmetrics.classification import MulticlassAccuracy

from segexp.models.layers import convolutions
from segexp.models.pretraining.classifier import Classifier
from segexp.models.pretraining.transfer import GREY_MEAN, GREY_STD
from segexp.training.module import Optim, OuterLayers, TaskModule


class ClassificationModule(TaskModule):
    """A batch is uint8 images (batch, rows, columns, 3), and their classes."""

    def __init__(self, network: Classifier, optim: Optim, label_smoothing: float = 0.0) -> None:
        super().__init__(optim)
        self.network = network.to(memory_format=torch.channels_last)
        self.label_smoothing, classes = label_smoothing, network.head.out_features
        self.top1, self.top5 = (
            MulticlassAccuracy(classes, min(k, classes), "micro", validate_args=False)
            for k in (1, 5)
        )
        self.lowest, self.highest = MinMetric(), MaxMetric()

    def forward(self, images: Tensor) -> Tensor:
        # One mean and spread for all colours, so that a grey slice later stands in exactly.
        return self.network((images.permute(0, 3, 1, 2) / 255 - GREY_MEAN) / GREY_STD).float()

    def batch_loss(self, batch: Sequence[Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self(images), labels, label_smoothing=self.label_smoothing)

    def outer_layers(self) -> OuterLayers:
        return convolutions(self.network)[:1], [self.network.head]

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> None:
        images, labels = batch
        logits = self(images)
        for accuracy in (self.top1, self.top5):
            accuracy.update(logits, labels)
        for extreme in (self.lowest, self.highest):
            extreme.update(logits.argmax(1).float())

    def on_validation_epoch_end(self) -> None:
        self.log("val/top1", self.top1.compute())
        self.log("val/top5", self.top5.compute())
        self.log("val/constant", (self.lowest.compute() == self.highest.compute()).float())
        for metric in (self.top1, self.top5, self.lowest, self.highest):
            metric.reset()
