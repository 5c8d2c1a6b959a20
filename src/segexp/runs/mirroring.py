"""What a run tells its logger. Images and case names go only on request."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger

from segexp.records.folders import RunFolder
from segexp.records.formats import Summary
from segexp.records.tables import read_table
from segexp.specs.train import JobSpec
from segexp.tracking.loggers import open_logger
from segexp.tracking.privacy import PrivacyFilter
from segexp.tracking.wandb_logger import PrivateWandbLogger

_CURVES = {
    "loss": "train/loss",
    "lr": "train/lr",
    "val_mean_dice": "val/mean_dice",
    "epoch": "epoch",
    "seconds": "seconds",
}


def run_logger(
    spec: JobSpec, folder: RunFolder, study: str, variant: str, **data: object
) -> AbstractContextManager[Logger | None]:
    """`data` adds what only the opened dataset knows to the config, such as `synthetic`."""
    config = spec.model_dump(mode="json")
    config.update(study=study, variant=variant)
    config["data"] |= data
    if "fold" in config["data"]:
        config["fold"] = config["data"]["fold"]
    privacy = PrivacyFilter(folder.study, [config["data"]])
    return open_logger(spec.logger, folder.path, privacy, study, variant, config)


def mirror_history(logger: Logger, history: Sequence[Mapping[str, Any]]) -> None:
    """The main curves of a run that this logger did not watch."""
    for row in history:
        values = {name: row[key] for key, name in _CURVES.items() if row.get(key) is not None}
        logger.log_metrics(values, row["step"])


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
