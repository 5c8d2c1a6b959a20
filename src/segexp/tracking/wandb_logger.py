"""W&B as a Lightning logger. The run folder is the record, so a failure here stops nothing."""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytorch_lightning.loggers import Logger

from segexp.specs.logger import LoggerSpec
from segexp.tracking.privacy import PrivacyFilter

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

log = logging.getLogger(__name__)

Histogram = tuple["np.ndarray", "np.ndarray"]  # its counts, and its bins' edges

_SECONDS_TO_UPLOAD, _SECONDS_AFTER_A_FAILURE = 600, 10
_QUIET = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}


class PrivateWandbLogger(Logger):
    """Passes what `privacy` allows to a `sender` process, and never waits for it until `close`.

    Lightning calls `finalize` when `fit` ends. The scores come later, so that does nothing.
    """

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
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "segexp.tracking.sender"],
            stdin=subprocess.PIPE,
            env=os.environ | _QUIET | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for training to answer
        )
        self._writer = ThreadPoolExecutor(1)  # a full pipe must not hold up training
        self._send("start", start)

    @property
    def name(self) -> str:
        return "wandb"

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Not sent: a module's or a DataModule's hold paths, and the config says the rest."""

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

    def log_table(self, name: str, table: "pd.DataFrame") -> None:
        plain = self.privacy.table(table).to_dict("split", index=False)
        self._send("tables", {name: plain})

    def log_checkpoint(self, path: Path) -> None:
        self._send("checkpoint", {"path": str(path.absolute())})

    def close(self, *, failed: bool = False) -> None:
        self._send("finish", {"exit_code": int(failed)})
        try:
            self._process.wait(_SECONDS_AFTER_A_FAILURE if failed else _SECONDS_TO_UPLOAD)
        except subprocess.TimeoutExpired:
            log.warning(
                "W&B has not finished. To upload the rest: wandb sync --include-online %s",
                self.folder / "wandb",
            )
        finally:
            self._process.kill()
            self._process.wait()
            self._writer.shutdown()
            assert self._process.stdin
            with suppress(OSError):
                self._process.stdin.close()

    def _send(self, kind: str, values: Mapping[str, Any]) -> None:
        self._writer.submit(self._write, pickle.dumps((kind, values)))

    def _write(self, message: bytes) -> None:
        assert self._process.stdin
        with suppress(OSError):  # the sender has died, and has said why
            self._process.stdin.write(message)
            self._process.stdin.flush()


def _mode_in_this_process() -> str | None:
    """What a program may have told `wandb.setup`, which the sender does not inherit."""
    setup = sys.modules.get("wandb.sdk.wandb_setup")
    settings = setup.singleton().settings_if_loaded if setup else None
    return settings.mode if settings else None
