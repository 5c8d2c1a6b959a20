"""What a study's command says about its queue, for `status` and `clean` in other terminals."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, Field

from segexp.files import file_lock, is_locked
from segexp.records.heartbeat import Heartbeat, beating, read_heartbeat
from segexp.studies.states import RunState

_FOLDER = ".commands"


class QueuedRun(BaseModel):
    state: str  # queued, running or failed
    place: str = ""
    slurm_job: str = ""
    error: str = ""


class Queue(Heartbeat):
    """One command's unfinished runs, by their folders within the study."""

    runs: dict[str, QueuedRun] = Field(default_factory=dict)


def study_lock(study: Path) -> Path:
    """Shared by all commands that run the study. `clean` needs it for itself."""
    return study / _FOLDER / "in-use"


@contextmanager
def announcing(study: Path) -> Iterator[Callable[[Sequence[RunState]], None]]:
    """Mark the study as live. Yields a function to call whenever its runs may have changed."""
    path, queue = study / _FOLDER / f"{secrets.token_hex(6)}.json", Queue()

    def announce(states: Sequence[RunState]) -> None:
        runs = dict(queue.runs)
        for run in states:
            name = run.job.folder.path.relative_to(study).as_posix()
            if run.state in ("queued", "running", "failed"):
                runs[name] = QueuedRun.model_validate(run, from_attributes=True)
            else:
                runs.pop(name, None)
        if runs != queue.runs:
            queue.runs = runs
            queue.write(path)

    with file_lock(study_lock(study), shared=True), file_lock(path.with_suffix(".lock")):
        try:
            with beating(queue, path):
                yield announce
        finally:
            path.with_suffix(".lock").unlink(missing_ok=True)
            if not queue.runs:
                path.unlink(missing_ok=True)


def read_queues(study: Path) -> list[tuple[Queue, bool]]:
    """Each command's queue and whether the command is alive. The live come last, in order."""
    found = []
    for path in (study / _FOLDER).glob("[!.]*.json"):
        try:
            touched = path.stat().st_mtime
        except OSError:  # its command has just ended
            continue
        if queue := read_heartbeat(path, Queue):
            is_alive = is_locked(path.with_suffix(".lock")) or queue.beats_elsewhere(path)
            found.append((is_alive, touched, queue))
    return [(queue, is_alive) for is_alive, _, queue in sorted(found, key=lambda one: one[:2])]
