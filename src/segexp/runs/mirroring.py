"""What a segmentation run tells W&B. Images and case names go only on request."""

from typing import Any

from segexp.records.formats import Summary
from segexp.records.tables import read_table
from segexp.runs.job import Job
from segexp.tracking.tracker import Tracker

# Paths and patterns can hold the names of patients and of people.
_LOCAL: dict[str, Any] = {
    "output_dir": True,
    "axes": True,
    "data": {"root", "patient_pattern", "split", "options"},
    "init": {"weights"},
}


def open_tracker(job: Job) -> Tracker:
    spec = job.spec
    config = spec.model_dump(mode="json", exclude=_LOCAL)
    config["data"] |= {"split": job.dataset.split.name, "synthetic": job.dataset.plan.synthetic}
    config |= {"study": job.study, "variant": job.variant, "fold": spec.data.fold}
    config |= {f"axis_{axis.replace('.', '_')}": value for axis, value in spec.axes.items()}
    return Tracker(spec.logger, job.folder.path, job.study, job.variant, config)


def track_results(tracker: Tracker, job: Job, summary: Summary) -> None:
    costs = {"status", "train_flops", "train_seconds", "slices_per_second"}
    values = summary.model_dump(include=costs) | {"parameters": summary.parameters.trainable}
    for split, scores in summary.scores.items():
        values |= {f"final/{split}/{name}": v for name, v in scores if name.startswith("mean_")}
        values |= {f"final/{split}/dice/{name}": v["dice"] for name, v in scores.per_class.items()}
    tracker.summarise(values)
    folder, wanted = job.folder, job.spec.logger
    if wanted.images and summary.scores:
        ranks = ("worst", "median", "best")
        tracker.log_images({f"overlays/{rank}": folder.figures / f"{rank}.png" for rank in ranks})
    if wanted.cases and summary.scores:
        tracker.log_table("cases", read_table(folder.cases))
    if wanted.checkpoint:
        tracker.log_checkpoint(folder.checkpoint)
