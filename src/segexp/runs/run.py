"""One run of any task, from start to finish: lock the folder, train, score and write."""

import logging
from functools import partial
from typing import Any

import yaml
from pytorch_lightning.loggers.logger import DummyLogger

from segexp.files import file_lock, write_text
from segexp.hardware import Hardware
from segexp.records.checkpoint import read_checkpoint
from segexp.records.damage import checkpoint_damage
from segexp.records.folders import RunFolder
from segexp.records.heartbeat import recording_progress
from segexp.runs.fitting import fit
from segexp.runs.job import Job
from segexp.runs.mirroring import mirror_history, run_logger
from segexp.runs.ranks import Rank, as_rank_zero
from segexp.runs.repair import repair
from segexp.runs.tasks.base import Task
from segexp.runs.tasks.classification import ClassificationTask
from segexp.runs.tasks.masked import MaskedTask
from segexp.runs.tasks.segmentation import SegmentationTask
from segexp.runs.transfer.pretraining import ClassificationJob, MaskedJob, PretrainingJob
from segexp.specs.train import JobSpec
from segexp.training.callbacks.monitor import OnProgress

log = logging.getLogger(__name__)

_TASKS: dict[type, type[Task]] = {
    Job: SegmentationTask,
    ClassificationJob: ClassificationTask,
    MaskedJob: MaskedTask,
}


def run(job: Job | PretrainingJob, on_progress: OnProgress | None = None) -> Any:
    """Do whatever the run's folder still lacks, and return its summary."""
    task, spec, folder = _TASKS[type(job)](job), job.spec, job.folder
    if summary := task.finished_summary():
        log.info("This run is already done.")
        folder.make_newest()
        return summary
    hardware = Hardware.choose(spec.trainer.accelerator, spec.trainer.precision)
    rank = Rank.of_this_process(spec.trainer, hardware.device.type == "cuda", folder.path)
    follow = partial(fit, task, hardware, DummyLogger())
    if rank.number and not _is_trained(folder):  # SLURM has started each rank
        with rank.joined():
            follow()
    waiting = f"Another process is working in {folder.path}. Waiting for it."
    with file_lock(folder.lock, waiting_message=waiting):
        if summary := task.finished_summary():  # by the process that held the lock
            return summary
        repair(job)
        is_new = not folder.config.exists()
        begin(folder, spec)
        with (
            recording_progress(folder) as advance,
            run_logger(spec, folder, job.study, job.variant, **task.data_facts()) as logger,
        ):

            def report(step: int, total: int, loss: float) -> None:
                advance(step, total)
                if on_progress:
                    on_progress(step, total, loss)

            if not _is_trained(folder):
                if start := task.starting_point():
                    log.info("%s", start)
                with as_rank_zero(rank, follow):
                    fit(task, hardware, logger or DummyLogger(), report)
            elif logger and is_new:  # another study trained it
                mirror_history(logger, read_checkpoint(folder.checkpoint)["segexp"]["history"])
            return task.write_results(hardware, logger)


def begin(folder: RunFolder, spec: JobSpec) -> None:
    """Clear away what a killed process left half written, and say what the folder is for."""
    for leftover in folder.path.rglob(".partial-*"):
        leftover.unlink()
    config = yaml.safe_dump(spec.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    write_text(folder.config, config)


def _is_trained(folder: RunFolder) -> bool:
    whole = folder.checkpoint.exists() and not checkpoint_damage(folder.checkpoint)
    return whole and bool(read_checkpoint(folder.checkpoint)["segexp"]["outcome"])
