"""The processes that train a study's runs, forked from a server that has done the importing."""

import gc
import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING
from unittest.mock import patch

from segexp.allocator import keep_freed_memory
from segexp.errors import UserError
from segexp.specs.train import TrainSpec

if TYPE_CHECKING:
    from segexp.runs.job import Job

SECONDS_TO_SAVE = 30

# A process must have started neither CUDA nor a pool of threads when it forks.
_FORKABLE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OMP_NUM_THREADS": "1"}


def start_server(specs: Iterable[TrainSpec]) -> None:
    """Returns at once, so that the server imports while the study is being checked."""
    if sys.platform == "win32":
        raise UserError("Parallel studies need Linux or macOS. Use WSL, or hydra/launcher=basic.")
    modules = {name for spec in specs for name in _libraries(spec)}
    multiprocessing.set_forkserver_preload([*sorted(modules), "segexp.studies.launch.preload"])
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the study to answer
    try:
        with patch.dict(os.environ, _FORKABLE):
            forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, handler)


def _libraries(spec: TrainSpec) -> list[str]:
    needed = {
        "wandb": spec.logger.name == "wandb",
        "monai": spec.loss.name in ("focal", "hidy_dice") or spec.model.architecture != "unet",
        "timm": spec.model.encoder is not None,
    }
    return [name for name, used in needed.items() if used]


class Worker:
    """Takes jobs. For each it sends the steps done, and at last None, or a failure's message."""

    def __init__(self, environment: Mapping[str, str], threads: int) -> None:
        context = multiprocessing.get_context("forkserver")
        self.connection, theirs = context.Pipe()
        arguments = (theirs, {**os.environ, **environment}, threads)
        self.process = context.Process(target=_serve, args=arguments)
        self.process.start()
        theirs.close()
        self.runs = 0

    def give(self, job: "Job") -> None:
        self.runs += 1
        with suppress(ConnectionError):  # its death shows when it is next read
            self.connection.send(job)

    def dismiss(self) -> None:
        """Let it end by itself, which takes a while with CUDA."""
        self.connection.close()

    def close(self, patience_seconds: float = SECONDS_TO_SAVE) -> int | None:
        """Its exit code. Whatever it started goes with it."""
        self.dismiss()
        self.process.join(patience_seconds)
        self.process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid or 0, signal.SIGKILL)
        self.process.join()
        return self.process.exitcode


def _serve(connection: Connection, environment: Mapping[str, str], threads: int) -> None:
    import torch

    os.setsid()
    keep_freed_memory()
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS=str(threads))
    torch.set_num_threads(threads)
    threading.Thread(target=_end_with_the_study, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            failure = _attempt(connection.recv(), connection)
            if failure:
                return connection.send(failure)
            gc.collect()
            torch.cuda.empty_cache()  # the slot's next run may start before this process is gone
            connection.send(None)


def _attempt(job: "Job", connection: Connection) -> str | None:
    from segexp.runs.run import run

    def report(step: int, total: int, loss: float) -> None:
        with suppress(OSError):
            connection.send(step)
            print(f"Step {step}/{total}" + ("" if math.isnan(loss) else f", loss {loss:.4f}"))

    try:
        _log_to(job.folder.log)
        print(f"Started {time.ctime()}, process {os.getpid()}.")
        summary = run(job, report)
        print(f"{summary.status.capitalize()} {time.ctime()} ({summary.hardware}).")
    except Exception as error:
        expected = isinstance(error, UserError)
        message = str(error) if expected else f"{type(error).__name__}: {error}"
        with suppress(OSError):
            print(f"Error: {message}" if expected else traceback.format_exc())
        return message.strip().partition("\n")[0] or "It failed."
    return None


def _log_to(path: Path) -> None:
    """Descriptors, so that C libraries and other ranks write there too."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from error
    sys.stdout = sys.stderr
    logging.getLogger("segexp").setLevel(logging.INFO)
    logging.basicConfig(format="%(message)s")


def _end_with_the_study() -> None:
    if study := multiprocessing.parent_process():
        study.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE)
        os.killpg(0, signal.SIGKILL)
