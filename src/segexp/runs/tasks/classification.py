"""Pretraining an encoder by classifying photographs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from segexp.data.modules.photos import PhotoDataModule
from segexp.reporting.plots.run import SYNTHETIC_NOTE, draw_accuracy
from segexp.runs.tasks.pretraining import PretrainingSummary, PretrainingTask
from segexp.runs.transfer.pretraining import ClassificationJob
from segexp.training.classification import ClassificationModule


class ClassificationTask(PretrainingTask):
    job: ClassificationJob

    def build_module(self) -> ClassificationModule:
        spec = self.job.spec
        return ClassificationModule(self.job.build_network(), spec.optim, spec.label_smoothing)

    def build_data(self) -> PhotoDataModule:
        job = self.job
        return PhotoDataModule(job.photos, job.spec.data, job.size, job.spec.seed)

    def data_facts(self) -> dict[str, object]:
        return {"size": self.job.size, "synthetic": self.job.synthetic}

    def encoder_facts(self, scores: Mapping[str, Any], images_seen: int) -> dict[str, Any]:
        return {"top1": scores.get("val_top1"), "top5": scores.get("val_top5")}

    def summary_facts(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        progress, loading = checkpoint["segexp"], checkpoint[PhotoDataModule.__qualname__]
        return self.encoder_facts(progress["history"][-1], 0) | {
            "classes": len(self.job.photos.classes),
            "loading_share": loading["waited_seconds"] / progress["seconds"],
        }

    def draw(self, checkpoint: dict[str, Any], summary: PretrainingSummary) -> dict[str, Path]:
        history, figures = checkpoint["segexp"]["history"], self.job.folder.figures
        points: Any = [
            (0, one.top1, one.top5) for one in summary.encoders.values() if not one.epoch
        ]
        points += [(r["epoch"], r["val_top1"], r["val_top5"]) for r in history if "val_top1" in r]
        draw_accuracy(figures, history, points, SYNTHETIC_NOTE if self.job.synthetic else "")
        return {"accuracy": figures / "accuracy.png"}
