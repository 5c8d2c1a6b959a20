"""What a run tells its logger. Images and case names go only on request."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytorch_lightning.loggers import Logger

from segexp.records.folders import RunFolder
from segexp.records.formats import Summary
from segexp.records.tables import read_table
from segexp.runs.job import Job
from segexp.specs.train import JobSpec
from segexp.tracking.loggers import open_logger
from segexp.tracking.tracker import Tracker
from segexp.tracking.wandb_logger import PrivateWandbLogger

if TYPE_CHECKING:
    from segexp.reporting.report import Report


def run_logger(
    spec: JobSpec, folder: RunFolder, study: str, variant: str, **data: object
) -> AbstractContextManager[Logger | None]:
    """`data` adds what only the opened dataset knows to the config, such as `synthetic`."""
    config = spec.model_dump(mode="json") | {"study": study, "variant": variant}
    config["data"] |= data
    if "fold" in config["data"]:
        config["fold"] = config["data"]["fold"]
    return open_logger(spec.logger, folder.path, folder.study, study, variant, config)


def mirror_results(
    logger: Logger | None,
    folder: RunFolder,
    values: Mapping[str, Any],
    step: int,
    figures: Mapping[str, Path] | None = None,
) -> None:
    """Final values, and figures that show no patient."""
    if isinstance(logger, PrivateWandbLogger):
        logger.log_summary(values)
        if figures:
            logger.log_images(figures)
        if logger.spec.checkpoint:
            logger.log_checkpoint(folder.checkpoint)
    elif logger:
        logger.log_metrics({k: v for k, v in values.items() if isinstance(v, int | float)}, step)


def mirror_scores(logger: Logger | None, folder: RunFolder, summary: Summary) -> None:
    """A segmentation run's results."""
    costs = {"status", "train_flops", "train_seconds", "slices_per_second"}
    values = summary.model_dump(include=costs) | {"parameters": summary.parameters.trainable}
    for split, scores in summary.scores.items():
        values |= {f"final/{split}/{name}": v for name, v in scores if name.startswith("mean_")}
        values |= {f"final/{split}/dice/{name}": v["dice"] for name, v in scores.per_class.items()}
    mirror_results(logger, folder, values, summary.steps)
    if isinstance(logger, PrivateWandbLogger) and summary.scores:
        if logger.spec.images:
            ranks = ("worst", "median", "best")
            logger.log_images({f"overlays/{r}": folder.figures / f"{r}.png" for r in ranks})
        if logger.spec.cases:
            logger.log_table("cases", read_table(folder.cases))


def mirror_report(spec: JobSpec, study: Path, name: str, report: "Report") -> None:
    """A study's verdicts, as one more W&B run. `spec` is any of its runs'."""
    if spec.logger.name != "wandb" or report.verdicts.empty:
        return
    config = spec.model_dump(mode="json", include={"data": {"name", "root"}})
    with open_logger(spec.logger, report.page.parent, study, name, "verdicts", config) as logger:
        if isinstance(logger, PrivateWandbLogger):
            logger.log_table("verdicts", report.verdicts)
            logger.log_summary({"answer": report.answer})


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
