"""The processes that train a study's runs, forked from a server that has done the importing."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import count
from multiprocessing import forkserver
from multiprocessing.connection import Connection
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
    """Takes jobs, `streams` at a time. With each one's ticket it sends the steps done, and at last
    None, or a failure's message."""

    def __init__(self, environment: Mapping[str, str], threads: int, streams: int = 1) -> None:
        context = multiprocessing.get_context("forkserver")
        self.connection, theirs = context.Pipe()
        arguments = (theirs, {**os.environ, **environment}, threads, streams)
        self.process = context.Process(target=_serve, args=arguments)
        self.process.start()
        theirs.close()
        self._tickets = count()

    def give(self, job: Job) -> int:
        ticket = next(self._tickets)
        with suppress(ConnectionError):  # its death shows when it is next read
            self.connection.send((ticket, job))
        return ticket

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


def _serve(
    connection: Connection, environment: Mapping[str, str], threads: int, streams: int
) -> None:
    import torch

    gc.freeze()  # or the collector walks, and so copies, all that the server imported
    os.setsid()
    keep_freed_memory()
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS=str(threads))
    torch.set_num_threads(threads)
    sys.stdout = sys.stderr
    threading.Thread(target=_end_with_the_study, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        if streams > 1:
            _serve_in_lanes(connection, streams)
        while True:
            _carry_out(connection, *connection.recv())


def _serve_in_lanes(connection: Connection, streams: int) -> None:
    from segexp import lanes

    def stop(number: int, frame: object) -> None:
        if not lanes.stopping.is_set():
            lanes.stopping.set()
            raise SystemExit(128 + number)  # which waits for the lanes to save

    def die_of(outcome: Future[None]) -> None:
        """Without a run's last message, the study would wait for ever."""
        if outcome.exception() and not lanes.stopping.is_set():
            os._exit(1)

    signal.signal(signal.SIGTERM, stop)
    with ThreadPoolExecutor(streams) as threads:
        while True:
            ticket, job = connection.recv()
            outcome = threads.submit(_carry_out, connection, ticket, job, lanes.lane)
            outcome.add_done_callback(die_of)


def _carry_out(
    connection: Connection,
    ticket: int,
    job: Job,
    turns: Callable[[Callable[[], None]], AbstractContextManager] = nullcontext,
) -> None:
    import torch

    def write_to_its_log() -> None:
        """Descriptors, so that C libraries and other ranks write there too."""
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)

    try:
        job.folder.path.mkdir(parents=True, exist_ok=True)
        log = job.folder.log.open("ab")
    except OSError as error:
        return connection.send((ticket, str(file_error("write", job.folder.log, error))))
    with log, turns(write_to_its_log):
        write_to_its_log()
        failure = logged_attempt(job, lambda step: connection.send((ticket, step)))
        gc.collect()  # a graph must not be freed while the next one is captured
        if not failure:
            torch.cuda.empty_cache()  # the slot's next run may start before this process is gone
        return connection.send((ticket, failure))


def _end_with_the_study() -> None:
    if study := multiprocessing.parent_process():
        study.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE)
        os.killpg(0, signal.SIGKILL)
