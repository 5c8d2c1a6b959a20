"""One run from start to finish: train, score, and write the folder."""

import logging
from functools import partial
from typing import Any

from segexp.evaluation.scorecard import Scorecard
from segexp.evaluation.scoring import read_scan
from segexp.hardware import Hardware
from segexp.inference.segmenter import Member, Segmenter
from segexp.metrics.summary import summarize
from segexp.records.formats import Summary
from segexp.runs.fitting import Training, fit, locked
from segexp.runs.job import Job
from segexp.runs.mirroring import open_tracker, track_results
from segexp.runs.results import is_done, write_results
from segexp.tracking.tracker import Tracker
from segexp.training.callbacks.gradients import GradientRecorder
from segexp.training.callbacks.monitor import Monitor, OnProgress
from segexp.training.segmentation import Segmentation, SliceDataModule

log = logging.getLogger(__name__)


def run(job: Job, on_progress: OnProgress = lambda *_: None) -> Summary:
    """Do whatever the run's folder still lacks."""
    if is_done(job):
        log.info("This run is already done.")
        if job.spec.trainer.record_gradients and not job.folder.gradients.exists():
            log.warning("It recorded no gradients. To train it again, give another output_dir.")
        return job.folder.read_summary()
    hardware = Hardware.choose(job.spec.trainer.accelerator, job.spec.trainer.precision)
    training = Training(job.spec, job.folder, hardware, partial(train, job, hardware))
    training.follow()
    with locked(job.folder, job.spec):
        if is_done(job):  # by the process that held the folder
            return job.folder.read_summary()
        with open_tracker(job) as tracker:
            training.lead(tracker, on_progress)
            summary = write_results(job, hardware)
            track_results(tracker, job, summary)
    return summary


def train(job: Job, hardware: Hardware, tracker: Tracker, on_progress: OnProgress) -> None:
    data = SliceDataModule(job)
    module = Segmentation(job, data, hardware)
    member = Member(module.network, job.dataset.plan, job.spec)
    scoring = job.spec.scoring.model_copy(update={"flips": False})
    segmenter = Segmenter([member], hardware, scoring)
    count = job.spec.trainer.validations
    steps = [max(round(job.steps * (point + 1) / count), 1) for point in range(count)]
    monitor = Monitor(job.folder, tracker, lambda: _validate(job, segmenter), steps, on_progress)
    shape = (member.plan.in_channels, *member.plan.patch_size)
    recorder = GradientRecorder(job.folder.gradients, tracker, shape)
    callbacks = [monitor, recorder] if job.spec.trainer.record_gradients else [monitor]
    fit(module, data, job.folder, callbacks)


def _validate(job: Job, segmenter: Segmenter) -> dict[str, Any]:
    """Dice on a few cases, for the learning curve."""
    plan = segmenter.plan
    card = Scorecard("val", dict(enumerate(plan.class_names, start=1)))
    for case in job.watched_cases:
        scan = read_scan(job.dataset, case, plan)
        card.add(case, segmenter.predict_volume(scan.image), scan.truth, spacing_mm=None)
    columns: dict[str, Any] = {"val_constant": int(card.constant)}
    if job.dataset.cases("val"):
        scores = summarize(card.rows)
        columns["val_mean_dice"] = scores.mean_dice
        columns |= {f"val_dice_{name}": one["dice"] for name, one in scores.per_class.items()}
    return columns
