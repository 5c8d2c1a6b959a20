"""Pretraining's LightningModule."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import MaxMetric, MinMetric
from torchmetrics.classification import MulticlassAccuracy

from segexp.data.photos.datamodule import PhotoDataModule
from segexp.hardware import Hardware
from segexp.models.pretraining.classifier import Classifier
from segexp.models.pretraining.transfer import GREY_MEAN, GREY_STD
from segexp.runs.pretrained import KeptEncoder, keep_encoder
from segexp.runs.pretraining import PretrainingJob
from segexp.training.module import StepModule


class Classification(StepModule):
    network: Classifier

    def __init__(self, job: PretrainingJob, data: PhotoDataModule, hardware: Hardware) -> None:
        super().__init__(job.build_network(), job.spec, job.steps, job.steps_per_epoch, hardware)
        self.job, self.data = job, data

    def batch_loss(self, *batch: Tensor) -> Tensor:
        images, labels = batch
        smoothing = self.job.spec.label_smoothing
        return F.cross_entropy(self._logits(images), labels, label_smoothing=smoothing)

    def evaluate(self) -> dict[str, Any]:
        """Accuracy on all validation images, shared out among the ranks. Keeps chosen epochs."""
        classes = len(self.job.photos.classes)
        accuracies = [
            MulticlassAccuracy(classes, min(k, classes), "micro", validate_args=False)
            for k in (1, 5)
        ]
        extremes = [MinMetric(), MaxMetric()]
        for metric in (*accuracies, *extremes):
            metric.to(self.device)
        with torch.no_grad():
            for batch in self.data.validation_batches():
                images, labels = (part.to(self.device, non_blocking=True) for part in batch)
                logits = self._logits(images)
                for accuracy in accuracies:
                    accuracy.update(logits, labels)
                for extreme in extremes:
                    extreme.update(logits.argmax(1).float())
        top1, top5, lowest, highest = (
            round(float(metric.compute()), 6) for metric in (*accuracies, *extremes)
        )
        if self.global_rank == 0 and self.progress.steps_done in self.job.kept_files:
            self._keep(top1, top5)
        return {"val_top1": top1, "val_top5": top5, "val_constant": int(lowest == highest)}

    def checkpoint_record(self) -> dict[str, Any]:
        return super().checkpoint_record() | {"loading_seconds": self.data.waited_seconds}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.data.waited_seconds = checkpoint["segexp"]["loading_seconds"]

    def _logits(self, images: Tensor) -> Tensor:
        # One mean and spread for all colours, so that a grey slice later stands in exactly.
        inputs = (images.permute(0, 3, 1, 2) / 255 - GREY_MEAN) / GREY_STD
        with self.hardware.autocast():
            return self.network(inputs).float()

    def _keep(self, top1: float, top5: float) -> None:
        job, step = self.job, self.progress.steps_done
        record = KeptEncoder(
            spec=job.spec.encoder_choices(),
            epoch=job.epoch_ends.get(step, round(step / job.steps_per_epoch, 4)),
            images_seen=step * job.spec.data.batch_size,
            top1=top1,
            top5=top5,
            synthetic=job.synthetic,
        )
        keep_encoder(job.folder.encoders / job.kept_files[step], self.network.encoder, record)
