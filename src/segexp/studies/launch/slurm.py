"""Running a study as SLURM job arrays, through submitit."""

import os
import pickle
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit

from segexp.allocator import keep_freed_memory
from segexp.errors import UserError
from segexp.records.tables import read_table
from segexp.runs.results import is_done
from segexp.specs.train import TrainerSpec
from segexp.studies.launch.attempt import logged_attempt, report_failure
from segexp.studies.launch.cluster import has_gpus, job_states
from segexp.studies.states import RunState

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 2, 30
# submitit knows these on any cluster, and wants `slurm_` before the rest.
_COMMON_OPTIONS = (
    *("name", "timeout_min", "nodes", "tasks_per_node", "cpus_per_task", "gpus_per_node"),
    *("mem_gb", "stderr_to_stdout"),
)
_GPU_OPTIONS = ("gpus", "gpus_per_node", "gpus_per_task", "gres")


@dataclass(frozen=True)
class _OnANode(submitit.helpers.Checkpointable):
    """Checkpointable means requeued as it is. The run resumes from its own folder."""

    python_path: list[str]

    def __call__(self, pickled_job: bytes) -> str | None:
        sys.path[:] = self.python_path  # first, as the job may hold the user's own classes
        keep_freed_memory()
        try:
            job = pickle.loads(pickled_job)
        except Exception as error:
            return report_failure(error)
        return logged_attempt(job)


def run_on_slurm(
    runs: Sequence[RunState], options: Mapping[str, Any], on_change: Callable[[], None]
) -> None:
    arrays: dict[tuple[Path, int, int, str], list[RunState]] = defaultdict(list)
    for run in runs:
        trainer = run.job.spec.trainer
        shape = trainer.num_nodes, trainer.devices, trainer.accelerator
        arrays[run.job.folder.study, *shape].append(run)
    jobs: dict[RunState, submitit.Job] = {}
    try:
        for array in arrays.values():
            for run, job in zip(array, _submit(array, options), strict=True):
                jobs[run], run.slurm_job = job, job.job_id
        pause: float = _FIRST_POLL_SECONDS
        while jobs:
            _poll(jobs)
            on_change()
            time.sleep(pause * bool(jobs))
            pause = min(1.05 * pause, _LONGEST_POLL_SECONDS)
    except KeyboardInterrupt, UserError:
        if jobs:
            subprocess.run(["scancel", *(job.job_id for job in jobs.values())], check=False)
        raise


def resources(trainer: TrainerSpec, options: Mapping[str, Any]) -> dict[str, int]:
    """One task for each rank, and a GPU for each task where the partition has GPUs."""
    extra = options["additional_parameters"]
    given = dict(options) | {name.replace("-", "_"): value for name, value in extra.items()}
    available = has_gpus(os.environ.get("SBATCH_PARTITION") or given["partition"])
    wanted = available if trainer.accelerator == "auto" else trainer.accelerator == "gpu"
    needed = {"nodes": trainer.num_nodes, "tasks_per_node": trainer.devices}
    if wanted and not any(map(given.get, _GPU_OPTIONS)):
        needed["gpus_per_node"] = trainer.devices
    return needed


def _submit(runs: Sequence[RunState], options: Mapping[str, Any]) -> list[submitit.Job]:
    first = runs[0].job
    options = dict(options) | resources(first.spec.trainer, options)
    del options["submitit_folder"]
    options["srun_args"] = ["--kill-on-bad-exit"]  # or the other ranks wait for a dead one
    executor = submitit.AutoExecutor(
        first.folder.study / ".slurm" / "%j",
        cluster="slurm",
        slurm_max_num_timeout=options.pop("max_num_timeout"),
    )
    executor.update_parameters(
        **{name if name in _COMMON_OPTIONS else f"slurm_{name}": v for name, v in options.items()}
    )
    try:
        return executor.map_array(_OnANode(sys.path), [pickle.dumps(run.job) for run in runs])
    except RuntimeError as error:
        raise UserError(f"SLURM refused the study: {' '.join(str(error).split())}") from None


def _poll(jobs: dict[RunState, submitit.Job]) -> None:
    """Settle and remove the jobs that have left the queue.

    submitit's own waiting hangs on a cluster that keeps no accounts.
    """
    try:
        states = job_states()
    except UserError:  # a busy controller; the jobs go on
        return
    for run, job in list(jobs.items()):
        run.place, run.log = f"job {job.job_id}", job.paths.stdout
        if job.job_id in states:
            state, reason = states[job.job_id]
            run.state = "queued" if state == "PENDING" else "running"
            run.place += f": {reason}" * (reason != "None")
            with suppress(UserError):
                run.steps_done = int(read_table(run.job.folder.history)["step"].max())
        else:
            if is_done(run.job):
                run.finish()
            else:
                run.fail(_failure(job.task(0)))
            del jobs[run]


def _failure(leader: submitit.Job) -> str:
    answered = leader.paths.result_pickle.exists() and not leader.exception()
    message = leader.result() if answered else None
    return message or "It was cancelled, ran out of time or memory, or could not start."
