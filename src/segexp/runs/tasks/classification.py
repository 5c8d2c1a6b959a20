"""Pretraining an encoder by classifying photographs."""

from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

import pytorch_lightning as pl
from pydantic import BaseModel
from pytorch_lightning.loggers import Logger

from segexp.data.modules.photos import PhotoDataModule
from segexp.hardware import Hardware
from segexp.models.build import count_parameters
from segexp.records.checkpoint import read_checkpoint
from segexp.records.formats import FORMAT_VERSION, Parameters, Status, read_record, write_record
from segexp.records.tables import write_table
from segexp.reporting.plots.run import SYNTHETIC_NOTE, draw_accuracy
from segexp.runs.mirroring import mirror_results
from segexp.runs.pretrained import KeptEncoder, keep_encoder, read_kept
from segexp.runs.pretraining import PretrainingJob
from segexp.runs.repair import what_needs_repair
from segexp.runs.results import versions
from segexp.runs.tasks.base import Task
from segexp.training.callbacks.monitor import validation_columns
from segexp.training.classification import ClassificationModule


class PretrainingSummary(BaseModel):
    """A pretraining run's `summary.json`. It is written last."""

    format_version: int = FORMAT_VERSION
    status: Status
    synthetic: bool
    classes: int
    top1: float | None  # None if the run diverged
    top5: float | None
    encoders: dict[str, KeptEncoder]  # by file name, earliest first
    parameters: Parameters
    steps: int
    train_seconds: float
    images_per_second: float
    loading_share: float  # of `train_seconds`, spent waiting for images
    finished_at: datetime
    versions: dict[str, str]
    hardware: str


class ClassificationTask(Task):
    job: PretrainingJob

    def build_module(self) -> ClassificationModule:
        spec = self.job.spec
        return ClassificationModule(self.job.build_network(), spec.optim, spec.label_smoothing)

    def build_data(self) -> PhotoDataModule:
        job = self.job
        return PhotoDataModule(job.photos, job.spec.data, job.size, job.spec.seed)

    def validation_steps(self) -> Collection[int]:
        return {*self.job.epoch_ends, self.job.steps}

    def callbacks(self) -> list[pl.Callback]:
        return [KeepEncoders(self.job)]

    def data_facts(self) -> dict[str, object]:
        return {"size": self.job.size, "synthetic": self.job.synthetic}

    def finished_summary(self) -> PretrainingSummary | None:
        path = self.job.folder.summary
        whole = path.exists() and not what_needs_repair(self.job)
        return read_record(path, PretrainingSummary) if whole else None

    def write_results(self, hardware: Hardware, logger: Logger | None) -> PretrainingSummary:
        folder, summary = self.job.folder, _write_results(self.job)
        mirrored = {"status", "top1", "top5", "train_seconds", "loading_share"}
        figures = {"accuracy": folder.figures / "accuracy.png"}
        mirror_results(logger, folder, summary.model_dump(include=mirrored), summary.steps, figures)
        return summary


class KeepEncoders(pl.Callback):
    """Writes the encoder of each chosen epoch, with the accuracy that it has just reached."""

    def __init__(self, job: PretrainingJob) -> None:
        self.job = job

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        job, step, scores = self.job, trainer.global_step, validation_columns(trainer)
        if not (trainer.is_global_zero and step in job.kept_files):
            return
        record = KeptEncoder(
            spec=job.spec.encoder_choices(),
            epoch=job.epoch_ends.get(step, round(step / job.steps_per_epoch, 4)),
            images_seen=step * job.samples_per_step,
            top1=scores["val_top1"],
            top5=scores["val_top5"],
            synthetic=job.synthetic,
        )
        keep_encoder(job.folder.encoders / job.kept_files[step], module.network.encoder, record)


def _write_results(job: PretrainingJob) -> PretrainingSummary:
    folder = job.folder
    checkpoint = read_checkpoint(folder.checkpoint)
    progress, loading = checkpoint["segexp"], checkpoint[PhotoDataModule.__qualname__]
    history, last = progress["history"], progress["history"][-1]
    encoders = {file.name: read_kept(file) for file in folder.kept_encoders()}
    validated = [row for row in history if "val_top1" in row]
    accuracy = [(0.0, one.top1, one.top5) for one in encoders.values() if one.epoch == 0]
    accuracy += [(row["epoch"], row["val_top1"], row["val_top5"]) for row in validated]
    write_table(folder.history, history)
    draw_accuracy(folder.figures, history, accuracy, SYNTHETIC_NOTE if job.synthetic else "")
    constant = progress["outcome"] == "finished" and last.get("val_constant")
    summary = PretrainingSummary(
        status="collapsed" if constant else progress["outcome"],
        synthetic=job.synthetic,
        classes=len(job.photos.classes),
        top1=last.get("val_top1"),
        top5=last.get("val_top5"),
        encoders=encoders,
        parameters=Parameters(**count_parameters(job.build_network().encoder)),
        steps=progress["steps_done"],
        train_seconds=progress["seconds"],
        images_per_second=progress["steps_done"] * job.samples_per_step / progress["seconds"],
        loading_share=loading["waited_seconds"] / progress["seconds"],
        finished_at=datetime.now(UTC),
        versions=versions(),
        hardware=progress["hardware"],
    )
    write_record(folder.summary, summary)
    return summary
