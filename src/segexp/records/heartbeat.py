"""Signs of life: how far a run has got, and whether the process behind a record still exists.

On one machine the process's lock tells, at once and exactly. Some clusters' locks do not reach
other nodes, so the process also keeps touching its record.
"""

import os
import platform
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from segexp.errors import UserError
from segexp.files import digest, is_locked, replacing
from segexp.records.folders import RunFolder

PROGRESS_FILE = ".progress.json"

_BEAT_SECONDS = 20
_SILENCE_SECONDS = 150  # NFS may show a modification time that is a minute old
_LEAST_SECONDS_BETWEEN_WRITES = 1


def this_machine() -> str:
    return digest(platform.node())[:8]


class Heartbeat(BaseModel):
    """A record that its process touches until it ends. Losing one loses no result."""

    machine: str = Field(default_factory=this_machine)
    ended: bool = False

    def write(self, path: Path) -> None:
        with suppress(UserError), replacing(path, durable=False) as scratch:
            scratch.write_text(self.model_dump_json(), encoding="utf-8")

    def beats_elsewhere(self, path: Path) -> bool:
        if self.ended or self.machine == this_machine():
            return False
        with suppress(OSError):
            return time.time() - path.stat().st_mtime < _SILENCE_SECONDS
        return False


def read_heartbeat[Beat: Heartbeat](path: Path, kind: type[Beat]) -> Beat | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except OSError, ValidationError:
        return None


@contextmanager
def beating(record: Heartbeat, path: Path, *, says_ended: bool = True) -> Iterator[None]:
    """Write `record` and keep touching it. With `says_ended`, write it again at the end."""
    stop = threading.Event()

    def touch() -> None:
        while not stop.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    record.write(path)
    threading.Thread(target=touch, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        stop.set()
        record.ended = True
        if says_ended and path.exists():  # a folder that was deleted meanwhile stays deleted
            record.write(path)


def _slurm_job() -> str:
    """As `squeue` names it."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID", "")


class RunProgress(Heartbeat):
    slurm_job: str = Field(default_factory=_slurm_job)
    step: int = 0
    total_steps: int | None = None
    seconds_per_step: float | None = None
    step_time: float = 0  # when it reached `step`, in seconds since the epoch
    error: str = ""
    interrupted: bool = False


def read_progress(folder: RunFolder) -> RunProgress | None:
    return read_heartbeat(folder.path / PROGRESS_FILE, RunProgress)


def is_running(folder: RunFolder) -> bool:
    if is_locked(folder.lock):
        return True
    progress = read_progress(folder)
    return bool(progress and progress.beats_elsewhere(folder.path / PROGRESS_FILE))


@contextmanager
def recording_progress(folder: RunFolder) -> Iterator[Callable[[int, int], None]]:
    """For the holder of the folder's lock. Yields a function of the steps done and in all."""
    path, progress = folder.path / PROGRESS_FILE, RunProgress()
    first: tuple[int, float] | None = None

    def advance(step: int, total_steps: int) -> None:
        nonlocal first
        now = time.time()
        if first and step > first[0]:
            progress.seconds_per_step = (now - first[1]) / (step - first[0])
        if first is None or step <= 1:  # the first step also pays for warming up
            first = step, now
        progress.step, progress.total_steps = step, total_steps
        if step == total_steps or now - progress.step_time >= _LEAST_SECONDS_BETWEEN_WRITES:
            progress.step_time = now
            progress.write(path)

    with beating(progress, path):
        try:
            yield advance
        except KeyboardInterrupt, SystemExit:
            progress.interrupted = True
            raise
        except Exception as error:
            progress.error = str(error).strip().partition("\n")[0] or type(error).__name__
            raise
