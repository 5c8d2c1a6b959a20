"""What the tasks that pretrain an encoder share: keeping it at chosen epochs, and the summary."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pydantic import BaseModel
from pytorch_lightning.loggers import Logger

from segexp.hardware import Hardware
from segexp.models.build import count_parameters
from segexp.records.checkpoint import read_checkpoint
from segexp.records.formats import FORMAT_VERSION, Parameters, Status, read_record, write_record
from segexp.records.tables import write_table
from segexp.runs.mirroring import mirror_results
from segexp.runs.repair import what_needs_repair
from segexp.runs.results import versions
from segexp.runs.tasks.base import Task
from segexp.runs.transfer.weights import KeptEncoder, keep_encoder, read_kept
from segexp.training.callbacks.monitor import validation_columns


class PretrainingSummary(BaseModel):
    """A pretraining run's `summary.json`. It is written last."""

    format_version: int = FORMAT_VERSION
    status: Status
    synthetic: bool
    classes: int | None = None  # these three are a classifier's, unless it diverged
    top1: float | None = None
    top5: float | None = None
    encoders: dict[str, KeptEncoder]  # by file name, earliest first
    parameters: Parameters
    steps: int
    train_seconds: float
    train_flops: float | None = None
    images_per_second: float
    loading_share: float | None = None  # of `train_seconds`, spent waiting for photographs
    finished_at: datetime
    versions: dict[str, str]
    hardware: str


class PretrainingTask(Task):
    @abstractmethod
    def encoder_facts(self, scores: Mapping[str, Any], images_seen: int) -> dict[str, Any]:
        """The task's own fields of `KeptEncoder`, given the history's validation columns."""

    @abstractmethod
    def summary_facts(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        """The task's own fields of the summary."""

    @abstractmethod
    def draw(self, checkpoint: dict[str, Any], summary: PretrainingSummary) -> dict[str, Path]:
        """Draw the figures, and return those that show no patient."""

    def validation_steps(self) -> Collection[int]:
        return {*self.job.epoch_ends, self.job.steps}

    def callbacks(self) -> list[pl.Callback]:
        return [KeepEncoders(self)]

    def finished_summary(self) -> PretrainingSummary | None:
        path = self.job.folder.summary
        whole = path.exists() and not what_needs_repair(self.job)
        return read_record(path, PretrainingSummary) if whole else None

    def write_results(self, hardware: Hardware, logger: Logger | None) -> PretrainingSummary:
        job, folder = self.job, self.job.folder
        checkpoint = read_checkpoint(folder.checkpoint)
        progress = checkpoint["segexp"]
        constant = progress["outcome"] == "finished" and progress["history"][-1].get("val_constant")
        summary = PretrainingSummary(
            status="collapsed" if constant else progress["outcome"],
            synthetic=job.synthetic,
            encoders={file.name: read_kept(file) for file in folder.kept_encoders()},
            parameters=Parameters(**count_parameters(job.build_network().encoder)),
            steps=progress["steps_done"],
            train_seconds=progress["seconds"],
            images_per_second=progress["steps_done"] * job.samples_per_step / progress["seconds"],
            finished_at=datetime.now(UTC),
            versions=versions(),
            hardware=progress["hardware"],
            **self.summary_facts(checkpoint),
        )
        write_table(folder.history, progress["history"])
        figures = self.draw(checkpoint, summary)
        write_record(folder.summary, summary)
        mirrored = {"status", "top1", "top5", "train_seconds", "train_flops", "loading_share"}
        values = summary.model_dump(include=mirrored, exclude_none=True)
        mirror_results(logger, folder, values, summary.steps, figures)
        return summary


class KeepEncoders(pl.Callback):
    """Writes the encoder of each chosen epoch, with the scores that it has just reached."""

    def __init__(self, task: PretrainingTask) -> None:
        self.task = task

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        job, step, scores = self.task.job, trainer.global_step, validation_columns(trainer)
        if not (trainer.is_global_zero and step in job.kept_files):
            return
        record = KeptEncoder(
            spec=job.spec.encoder_choices(),
            epoch=job.epoch_ends.get(step, round(step / job.steps_per_epoch, 4)),
            images_seen=step * job.samples_per_step,
            synthetic=job.synthetic,
            **self.task.encoder_facts(scores, step * job.samples_per_step),
        )
        keep_encoder(job.folder.encoders / job.kept_files[step], module.network.encoder, record)
