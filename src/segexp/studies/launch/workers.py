"""The processes that train a study's runs, forked from a server that has done the importing."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from segexp.allocator import keep_freed_memory
from segexp.errors import UserError
from segexp.files import file_error
from segexp.specs.train import TrainSpec
from segexp.studies.launch.attempt import logged_attempt

if TYPE_CHECKING:
    from segexp.runs.job import Job

SECONDS_TO_SAVE = 30


def start_server(specs: Iterable[TrainSpec]) -> None:
    """Returns at once, so that the server imports while the study is being checked."""
    if sys.platform == "win32":
        raise UserError("Parallel studies need Linux or macOS. Use WSL, or hydra/launcher=basic.")
    modules = {name for spec in specs for name in _libraries(spec)}
    multiprocessing.set_forkserver_preload(["segexp.studies.launch.preload", *sorted(modules)])
    forkserver.ensure_running()


def _libraries(spec: TrainSpec) -> list[str]:
    needed = {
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

    def give(self, job: Job) -> None:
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

    gc.freeze()  # or the collector walks, and so copies, all that the server imported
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


def _attempt(job: Job, connection: Connection) -> str | None:
    try:
        _log_to(job.folder.log)
    except UserError as error:
        return str(error)
    return logged_attempt(job, connection.send)


def _log_to(path: Path) -> None:
    """Descriptors, so that C libraries and other ranks write there too."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
    except OSError as error:
        raise file_error("write", path, error) from error
    sys.stdout = sys.stderr


def _end_with_the_study() -> None:
    if study := multiprocessing.parent_process():
        study.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE)
        os.killpg(0, signal.SIGKILL)
