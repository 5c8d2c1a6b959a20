"""Mirroring a run to W&B. The run folder is the record, so a failure here stops nothing."""

import logging
import netrc
import os
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from segexp.files import write_text
from segexp.specs.logger import LoggerSpec

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

# Everything that would send more than config, curves and scores: the terminal's text, paths,
# the command line, code and machine details.
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "silent": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def has_key() -> bool:
    if os.environ.get("WANDB_API_KEY"):
        return True
    host = urlsplit(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc
    with suppress(OSError, netrc.NetrcParseError):
        return host in netrc.netrc(os.environ.get("NETRC")).hosts  # where `wandb login` puts it
    return False


def choose_mode(spec: LoggerSpec) -> str:
    asked = os.environ.get("WANDB_MODE")
    if spec.name == "none" or asked == "disabled":
        return "disabled"
    return (
        "offline" if spec.offline or asked in ("offline", "dryrun") or not has_key() else "online"
    )


class Tracker:
    """Calls run in order on a thread of their own, so that training never waits for W&B."""

    def __init__(
        self, spec: LoggerSpec, folder: Path, group: str, name: str, config: Mapping[str, Any]
    ) -> None:
        self.spec, self.mode = spec, choose_mode(spec)
        self._worker = ThreadPoolExecutor(1)
        self._run: Any = None
        if self.mode != "disabled":
            self._worker.submit(self._guarded, self._start, folder, group, name, dict(config))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        self._later(lambda run: run.finish(exit_code=int(failure is not None)))
        self._worker.shutdown()

    def log(self, values: Mapping[str, Any], histograms: Mapping[str, Any] | None = None) -> None:
        """Each histogram is its counts and its bins' edges."""

        def send(run: Any) -> None:
            pairs = (histograms or {}).items()
            run.log({**values, **{k: self._wandb.Histogram(np_histogram=v) for k, v in pairs}})

        self._later(send)

    def summarise(self, values: Mapping[str, Any]) -> None:
        self._later(lambda run: run.summary.update(dict(values)))

    def log_images(self, paths: Mapping[str, Path]) -> None:
        self._later(lambda run: run.log({k: self._wandb.Image(str(p)) for k, p in paths.items()}))

    def log_table(self, name: str, table: "pd.DataFrame") -> None:
        self._later(lambda run: run.log({name: self._wandb.Table(dataframe=table)}))

    def log_checkpoint(self, path: Path) -> None:
        self._later(lambda run: run.log_artifact(str(path), f"checkpoint-{run.id}", "model"))

    def _start(self, folder: Path, group: str, name: str, config: dict[str, Any]) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        self._wandb = wandb
        id_file = folder / "wandb" / "run-id"
        if not id_file.exists():
            write_text(id_file, secrets.token_hex(6))
        self._run = wandb.init(
            project=self.spec.project or "segexp",
            entity=self.spec.entity,
            dir=folder.absolute(),  # W&B's own process keeps the working folder it started in
            id=id_file.read_text(),
            resume="allow" if self.mode == "online" else None,
            group=group,
            name=name,
            config=config,
            reinit="create_new",
            settings=wandb.Settings(mode=self.mode, **_PRIVATE),
        )
        # A resumed run repeats the steps since its checkpoint, which W&B's own counter refuses.
        self._run.define_metric("*", step_metric="step")

    def _later(self, call: Callable[[Any], object]) -> None:
        self._worker.submit(self._guarded, lambda: self._run and call(self._run))

    def _guarded(self, call: Callable[..., object], *arguments: object) -> None:
        try:
            call(*arguments)
        except Exception as error:
            log.warning("W&B failed, and the run goes on without that record: %s", error)
