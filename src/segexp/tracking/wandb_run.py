"""A run's record in W&B. The run folder is the real one, so a failure here stops nothing."""

import logging
import pickle
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segexp.specs.logger import LoggerSpec
from segexp.specs.train import TrainSpec
from segexp.tracking.channels import open_channel
from segexp.tracking.privacy import PrivacyFilter

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from segexp.reporting.report import Report

log = logging.getLogger(__name__)

Histogram = tuple["np.ndarray", "np.ndarray"]  # its counts, and its bins' edges

FAILED = "W&B failed, and the run goes on: %s"
_SECONDS_TO_UPLOAD, _SECONDS_AFTER_A_FAILURE = 600, 10


class PrivateRun:
    """Passes what `privacy` allows to a `sender` process, and never waits for it until `close`."""

    def __init__(
        self,
        spec: LoggerSpec,
        folder: Path,
        privacy: PrivacyFilter,
        group: str,
        name: str,
        config: Mapping[str, Any],
    ) -> None:
        self.spec, self.folder, self.privacy = spec, folder, privacy
        offline = spec.offline or _mode_in_this_process() in ("offline", "dryrun", "disabled")
        start = {
            "folder": folder.absolute(),
            "account": {"project": spec.project, "entity": spec.entity, "offline": offline},
            "group": privacy.name(group),
            "name": privacy.name(name),
            "config": privacy.config(config),
        }
        self._channel = open_channel()
        self._writer = ThreadPoolExecutor(1)  # a full pipe must not hold up training
        self._send("start", start)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        numbers = {key: float(value) for key, value in metrics.items()}
        self._send("metrics", numbers if step is None else numbers | {"step": step})

    def log_histograms(self, histograms: Mapping[str, Histogram], step: int) -> None:
        lists = {key: [part.tolist() for part in parts] for key, parts in histograms.items()}
        self._send("histograms", lists | {"step": step})

    def log_summary(self, values: Mapping[str, Any]) -> None:
        public = {k: v for k, v in values.items() if self.privacy.allows(str(v))}
        self._send("summary", public)

    def log_images(self, paths: Mapping[str, Path]) -> None:
        self._send("images", {key: path.absolute() for key, path in paths.items()})

    def log_table(self, name: str, table: pd.DataFrame) -> None:
        plain = self.privacy.table(table).to_dict("split", index=False)
        self._send("tables", {name: plain})

    def log_checkpoint(self, path: Path) -> None:
        self._send("checkpoint", {"path": str(path.absolute())})

    def close(self, *, failed: bool = False) -> None:
        self._send("finish", {"exit_code": int(failed)})
        try:
            self._channel.wait(_SECONDS_AFTER_A_FAILURE if failed else _SECONDS_TO_UPLOAD)
        except TimeoutError:
            log.warning(
                "W&B has not finished. To upload the rest: wandb sync --include-online %s",
                self.folder / "wandb",
            )
        finally:
            self._channel.close()
            self._writer.shutdown()

    def _send(self, kind: str, values: Mapping[str, Any]) -> None:
        self._writer.submit(self._write, pickle.dumps((kind, values)))

    def _write(self, message: bytes) -> None:
        with suppress(OSError, ValueError):  # the sender has died and said why, or was given up on
            self._channel.write(message)


def mirror_report(
    spec: TrainSpec, study: Path, name: str, report: Report, others: Sequence[TrainSpec] = ()
) -> None:
    """A study's verdicts, as one more W&B run. `others` are for the other datasets in it."""
    if spec.logger.name != "wandb" or report.verdicts.empty:
        return
    privacy = PrivacyFilter(study, [one.data.model_dump() for one in (spec, *others)])
    try:
        with closing(
            PrivateRun(spec.logger, study / "report", privacy, name, "verdicts", {})
        ) as run:
            run.log_table("verdicts", report.verdicts)
            run.log_summary({"answer": report.answer})
    except OSError as error:
        log.warning(FAILED, error)


def _mode_in_this_process() -> str | None:
    """What a program may have told `wandb.setup`, which the sender does not inherit."""
    setup = sys.modules.get("wandb.sdk.wandb_setup")
    settings = setup.singleton().settings_if_loaded if setup else None
    return settings.mode if settings else None
