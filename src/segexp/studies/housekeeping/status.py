"""Where a study and each of its runs stand, from the files alone."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from segexp.errors import UserError
from segexp.files import is_locked
from segexp.records.answer import ANSWER_FILE, Answer
from segexp.records.folders import RunFolder, name_of_folder
from segexp.records.formats import SplitScores, Status, Summary, read_record
from segexp.records.heartbeat import PROGRESS_FILE, RunProgress, is_running, read_progress
from segexp.reporting.study import read_study
from segexp.studies.activity import QueuedRun, read_queues
from segexp.studies.housekeeping.disk import all_run_folders, last_written
from segexp.studies.launch.cluster import job_states

State = Literal["running", "queued", "failed", "stopped", "not started", "done"]

_SLURM_PATIENCE_SECONDS = 0.5


class _Outcome(BaseModel):
    """What the summaries of all tasks have in common."""

    status: Status
    steps: int
    train_seconds: float
    scores: dict[str, SplitScores] = {}


@dataclass(frozen=True)
class RunStatus:
    name: str  # its folder within the study, without the key
    state: State
    detail: str = ""
    step: int | None = None
    total_steps: int | None = None
    seconds_left: float | None = None
    seconds_in_all: float | None = None  # of training, as measured or expected
    dice: float | None = None
    is_final: bool = False  # repeating the command would change nothing

    @property
    def is_tuning(self) -> bool:
        return self.name.startswith("tuning/")


@dataclass(frozen=True)
class StudyStatus:
    path: Path
    runs: list[RunStatus]
    answer: str
    last_activity: float  # in seconds since the epoch
    uncounted: int  # run folders that are superseded, or outside the sweep

    @property
    def seconds_left(self) -> float | None:
        """Of training, if the queue goes on as many at a time as now."""
        left = [run.seconds_left or 0 for run in self.runs if run.state == "running"]
        queued = [run for run in self.runs if run.state == "queued"]
        waiting = [self._expected_seconds(run) for run in queued]
        if not left or None in waiting or not (any(left) or waiting):
            return None
        return max(*left, (sum(left) + sum(filter(None, waiting))) / len(left))

    def _expected_seconds(self, run: RunStatus) -> float | None:
        return self._typical_seconds.get(run.name.rpartition("/")[0]) or (
            self._typical_seconds.get("tuning" if run.is_tuning else "")
        )

    @cached_property
    def _typical_seconds(self) -> dict[str, float]:
        """By variant, and over all tuning runs and all others."""
        groups: dict[str, list[float]] = {}
        for run in self.runs:
            if run.seconds_in_all:
                for group in (run.name.rpartition("/")[0], "tuning" if run.is_tuning else ""):
                    groups.setdefault(group, []).append(run.seconds_in_all)
        return {group: fmean(seconds) for group, seconds in groups.items()}


def study_status(path: Path, cluster: Cluster) -> StudyStatus:
    on_disk = all_run_folders(path)
    # Asked before and after the summaries are read, so that a run that ends between is not dead.
    was_running = set(filter(is_running, on_disk))
    queued = {
        RunFolder(path / name): (run, is_alive)
        for queue, is_alive in read_queues(path)
        for name, run in queue.runs.items()
    }
    study = read_study(path)
    summaries = {run.folder: run.summary for run in study.runs}
    damage = {RunFolder(path / run.folder): run.damage for run in study.pending}
    live = was_running | {folder for folder, (_, is_alive) in queued.items() if is_alive}
    uncounted = {RunFolder(path / run.folder) for run in study.absent} - damage.keys() - live
    folders = {*summaries, *damage, *live, *on_disk} - uncounted

    def status_of(folder: RunFolder) -> RunStatus:
        name = name_of_folder(folder.path.relative_to(path).as_posix()).rpartition("-")[0]
        entry, is_commanded = queued.get(folder, (None, False))
        progress = None if folder in summaries and folder not in live else read_progress(folder)
        is_alive = folder in was_running or (progress is not None and is_running(folder))
        if is_alive and not _left_the_cluster(folder, progress, cluster):
            return _running(name, progress, entry.place if entry and is_commanded else "")
        outcome = summaries.get(folder) or (None if damage.get(folder) else _outcome(folder))
        if outcome and not (entry and is_commanded):
            return _done(name, outcome)
        if entry and (waiting := _waiting(name, entry, is_commanded, outcome, cluster)):
            return waiting
        if outcome and not (entry and entry.error):
            return _done(name, outcome)
        return _dead(name, folder, progress, entry, damage.get(folder, ""))

    runs = sorted(map(status_of, folders), key=lambda run: (run.is_tuning, run.name))
    records = [file for f in on_disk for file in (f.summary, f.config, f.path / PROGRESS_FILE)]
    last_activity = last_written(path / "study.json", *records) or last_written(path)
    return StudyStatus(path, runs, _answer(path, summaries), last_activity, len(uncounted))


class Cluster:
    """SLURM's queue, asked once and only if a run is on it."""

    @cached_property
    def jobs(self) -> dict[str, tuple[str, str]] | None:
        try:
            return job_states(_SLURM_PATIENCE_SECONDS)
        except UserError:
            return None


def _left_the_cluster(folder: RunFolder, progress: RunProgress | None, cluster: Cluster) -> bool:
    """A killed job's last heartbeat stays fresh for minutes, and SLURM knows sooner."""
    if not (progress and progress.slurm_job) or is_locked(folder.lock):
        return False
    return cluster.jobs is not None and progress.slurm_job not in cluster.jobs


def _running(name: str, progress: RunProgress | None, place: str) -> RunStatus:
    if not (progress and progress.total_steps) or progress.ended:
        return RunStatus(name, "running", place)
    step, total, pace = progress.step, progress.total_steps, progress.seconds_per_step
    place = place or (progress.slurm_job and f"job {progress.slurm_job}")
    if pace is None:
        return RunStatus(name, "running", place, step, total)
    left = max((total - step) * pace - (time.time() - progress.step_time), 0)
    detail = ", ".join(filter(None, ["scoring" * (step == total), place]))
    return RunStatus(name, "running", detail, step, total, left, total * pace)


def _waiting(
    name: str,
    entry: QueuedRun,
    is_commanded: bool,
    outcome: Summary | _Outcome | None,
    cluster: Cluster,
) -> RunStatus | None:
    """A run that holds no lock yet, and that a live command or SLURM is about to start."""
    if entry.state == "failed":
        return None
    if entry.slurm_job:
        job = f"job {entry.slurm_job}"
        if cluster.jobs is None:
            return RunStatus(name, "queued", f"{job}, as last seen: SLURM does not answer here")
        state, reason = cluster.jobs.get(entry.slurm_job, ("", ""))
        if state == "PENDING":
            return RunStatus(name, "queued", job + f": {reason}" * (reason != "None"))
        is_starting = state in ("CONFIGURING", "RUNNING") and not outcome
        return RunStatus(name, "running", f"starting, {job}") if is_starting else None
    if is_commanded and entry.state == "queued":
        return RunStatus(name, "queued")
    if is_commanded and not outcome:
        return RunStatus(name, "running", f"starting, {entry.place}")
    return None


def _done(name: str, outcome: Summary | _Outcome) -> RunStatus:
    scores = outcome.scores.get("val") or outcome.scores.get("test")
    return RunStatus(
        name,
        "done" if outcome.status == "finished" else "failed",
        "" if outcome.status == "finished" else outcome.status,
        outcome.steps,
        seconds_in_all=outcome.train_seconds if outcome.status == "finished" else None,
        dice=scores.mean_dice if scores else None,
        is_final=True,
    )


def _dead(
    name: str, folder: RunFolder, progress: RunProgress | None, entry: QueuedRun | None, damage: str
) -> RunStatus:
    steps = (progress.step, progress.total_steps) if progress and progress.total_steps else ()
    if progress and progress.interrupted:
        return RunStatus(name, "stopped", "interrupted", *steps)
    if error := damage or (entry and entry.error) or (progress and progress.error):
        return RunStatus(name, "failed", error, *steps)
    if progress or folder.config.exists():
        return RunStatus(name, "failed", "its process is gone", *steps)
    if entry and entry.slurm_job:
        return RunStatus(
            name, "failed", f"job {entry.slurm_job} left the queue before the run began"
        )
    return RunStatus(name, "not started")


def _outcome(folder: RunFolder) -> _Outcome | None:
    with suppress(UserError):
        return read_record(folder.summary, _Outcome)
    return None


def _answer(study: Path, summaries: Mapping[RunFolder, Summary]) -> str:
    """The last report's. Statistics take too long to be worked out here."""
    record = study / "report" / ANSWER_FILE
    with suppress(UserError):
        answer = read_record(record, Answer).answer
        newest = last_written(study / "study.json", *(folder.summary for folder in summaries))
        is_stale = newest > last_written(record)
        return answer + " (Runs have changed since this report.)" * is_stale
    variants = {summary.variant for summary in summaries.values()}
    if len(variants) > 1:
        return "No answer yet: `segexp report` gives it."
    scores = [summary.scores.get("val") for summary in summaries.values()]
    dice = [one.mean_dice for one in scores if one and one.mean_dice is not None]
    return f"Validation Dice {fmean(dice):.3f}, with nothing to compare." if dice else ""
