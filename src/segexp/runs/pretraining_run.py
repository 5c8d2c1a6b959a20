"""One pretraining run from start to finish."""

import logging
from datetime import UTC, datetime
from functools import partial

from pydantic import BaseModel

from segexp.data.photos.datamodule import PhotoDataModule
from segexp.hardware import Hardware
from segexp.models.build import count_parameters
from segexp.records.checkpoint import read_checkpoint
from segexp.records.formats import FORMAT_VERSION, Parameters, Status, read_record, write_record
from segexp.records.tables import write_table
from segexp.reporting.plots.run import SYNTHETIC_NOTE, draw_accuracy
from segexp.runs.fitting import Training, fit, locked
from segexp.runs.pretrained import KeptEncoder, read_kept
from segexp.runs.pretraining import PretrainingJob
from segexp.runs.results import versions
from segexp.tracking.tracker import Tracker
from segexp.training.callbacks.monitor import Monitor, OnProgress
from segexp.training.classification import Classification

log = logging.getLogger(__name__)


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


def run(job: PretrainingJob, on_progress: OnProgress = lambda *_: None) -> PretrainingSummary:
    """Do whatever the run's folder still lacks."""
    folder, spec = job.folder, job.spec
    if folder.summary.exists():
        log.info("This run is already done.")
        return read_record(folder.summary, PretrainingSummary)
    hardware = Hardware.choose(spec.trainer.accelerator, spec.trainer.precision)
    training = Training(spec, folder, hardware, partial(train, job, hardware))
    training.follow()
    with locked(folder, spec):
        if folder.summary.exists():  # by the process that held the folder
            return read_record(folder.summary, PretrainingSummary)
        with _open_tracker(job) as tracker:
            training.lead(tracker, on_progress)
            summary = _write_results(job)
            tracked = {"status", "top1", "top5", "train_seconds", "loading_share"}
            tracker.summarise(summary.model_dump(include=tracked))
            tracker.log_images({"accuracy": folder.figures / "accuracy.png"})
            if spec.logger.checkpoint:
                tracker.log_checkpoint(folder.checkpoint)
    return summary


def train(
    job: PretrainingJob, hardware: Hardware, tracker: Tracker, on_progress: OnProgress
) -> None:
    data = PhotoDataModule(job)
    module = Classification(job, data, hardware)
    steps = [*job.epoch_ends, job.steps]
    monitor = Monitor(job.folder, tracker, module.evaluate, steps, on_progress, sharded=True)
    with data.cleanup:
        fit(module, data, job.folder, [monitor])


def _open_tracker(job: PretrainingJob) -> Tracker:
    local = {"output_dir": True, "axes": True, "data": {"root"}}
    config = job.spec.model_dump(mode="json", exclude=local)  # type: ignore[arg-type]
    config["data"] |= {"size": job.size, "synthetic": job.synthetic}
    return Tracker(job.spec.logger, job.folder.path, job.study, job.variant, config)


def _write_results(job: PretrainingJob) -> PretrainingSummary:
    folder = job.folder
    progress = read_checkpoint(folder.checkpoint)["segexp"]
    history, last = progress["history"], progress["history"][-1]
    encoders = {file.name: read_kept(file) for file in folder.kept_encoders()}
    validated = [row for row in history if "val_top1" in row]
    accuracy = [(0.0, one.top1, one.top5) for one in encoders.values() if one.epoch == 0]
    accuracy += [(row["epoch"], row["val_top1"], row["val_top5"]) for row in validated]
    write_table(folder.history, history)
    draw_accuracy(folder.figures, history, accuracy, SYNTHETIC_NOTE if job.synthetic else "")
    constant = progress["outcome"] == "finished" and last["val_constant"]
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
        images_per_second=progress["steps_done"] * job.spec.data.batch_size / progress["seconds"],
        loading_share=progress["loading_seconds"] / progress["seconds"],
        finished_at=datetime.now(UTC),
        versions=versions(),
        hardware=progress["hardware"],
    )
    write_record(folder.summary, summary)
    return summary
