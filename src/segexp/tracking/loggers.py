"""The Lightning logger that `logger=` names."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger

from segexp.errors import import_extra
from segexp.specs.logger import LoggerSpec
from segexp.tracking.privacy import PrivacyFilter
from segexp.tracking.wandb_logger import PrivateWandbLogger
from segexp.tracking.wandb_run import FAILED, Histogram

log = logging.getLogger(__name__)


@contextmanager
def open_logger(
    spec: LoggerSpec,
    folder: Path,
    privacy: PrivacyFilter,
    group: str,
    name: str,
    config: Mapping[str, Any],
) -> Iterator[Logger | None]:
    """A logger that writes in `folder`. It stays open after `fit`, until the block ends."""
    logger: Logger | None = None
    if spec.name == "csv":
        logger = CSVLogger(folder, name="csv")  # a resumed run adds a version
    elif spec.name == "tensorboard":
        import_extra("tensorboard", "tensorboard")
        logger = TensorBoardLogger(folder, "tensorboard", version="", default_hp_metric=False)
    elif spec.name == "wandb":
        try:
            logger = PrivateWandbLogger(spec, folder, privacy, group, name, config)
        except OSError as error:
            log.warning(FAILED, error)
    failed = True
    try:
        yield logger
        failed = False
    finally:
        if isinstance(logger, PrivateWandbLogger):
            logger.close(failed=failed)
        elif logger:
            logger.finalize("failed" if failed else "success")


def log_histograms(logger: Logger | None, histograms: Mapping[str, Histogram], step: int) -> None:
    """To the loggers that can show them."""
    if isinstance(logger, PrivateWandbLogger):
        logger.log_histograms(histograms, step)
    elif isinstance(logger, TensorBoardLogger):
        for key, (counts, edges) in histograms.items():
            middles = (edges[:-1] + edges[1:]) / 2
            logger.experiment.add_histogram_raw(
                key,
                min=edges[0],
                max=edges[-1],
                num=counts.sum(),
                sum=counts @ middles,
                sum_squares=counts @ middles**2,
                bucket_limits=edges[1:].tolist(),
                bucket_counts=counts.tolist(),
                global_step=step,
            )
