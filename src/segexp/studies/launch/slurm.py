"""Running a study through another of Hydra's launchers: SLURM's above all."""

import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from unittest.mock import patch

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher

from segexp.errors import UserError
from segexp.records.tables import read_table
from segexp.runs.results import is_done
from segexp.specs.train import TrainerSpec
from segexp.studies.states import RunState as Task

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 2, 30
_GPU_OPTIONS = ("gpus_per_node", "gpus_per_task", "gres")

Queued = Mapping[Task, Sequence[str]]  # each with its overrides


def run_with(launcher: Launcher, queued: Queued, on_change: Callable[[], None]) -> None:
    if type(launcher).__name__ == "SlurmLauncher":
        _run_on_slurm(launcher, queued, on_change)
    else:
        for task, outcome in zip(queued, launcher.launch(list(queued.values()), 0), strict=True):
            _settle(task, outcome)
        on_change()


def _run_on_slurm(launcher: Any, queued: Queued, on_change: Callable[[], None]) -> None:
    arrays: dict[tuple[int, int, str], dict[Task, Sequence[str]]] = defaultdict(dict)
    for task, overrides in queued.items():
        trainer = task.job.spec.trainer
        arrays[trainer.num_nodes, trainer.devices, trainer.accelerator][task] = overrides
    launcher.params["submitit_folder"] = f"{launcher.config.hydra.sweep.dir}/.slurm/%j"
    asked = dict(launcher.params)
    jobs: dict[Task, Any] = {}
    try:
        for array in arrays.values():
            launcher.params = asked | _resources(next(iter(array)).job.spec.trainer, asked)
            jobs |= dict(zip(array, _submit(launcher, list(array.values())), strict=True))
        pause: float = _FIRST_POLL_SECONDS
        while jobs:
            _poll(jobs)
            on_change()
            time.sleep(pause * bool(jobs))
            pause = min(1.05 * pause, _LONGEST_POLL_SECONDS)
    except KeyboardInterrupt:
        subprocess.run(["scancel", *(job.job_id for job in jobs.values())], check=False)
        raise


def _resources(trainer: TrainerSpec, asked: Mapping[str, Any]) -> dict[str, int]:
    """One task for each rank, and a GPU for each task where the cluster has GPUs."""
    resources = {"nodes": trainer.num_nodes, "tasks_per_node": trainer.devices}
    has_gpus = "gpu" in _ask("sinfo", "--noheader", "--format=%G")
    wanted = has_gpus if trainer.accelerator == "auto" else trainer.accelerator == "gpu"
    if wanted and not any(asked[option] for option in _GPU_OPTIONS):
        resources["gpus_per_node"] = trainer.devices
    return resources


def _submit(launcher: Launcher, overrides: Sequence[Sequence[str]]) -> Sequence[Any]:
    """submitit's jobs. Left to wait for them, the launcher gives up at the first that is killed,
    or hangs on a cluster that keeps no accounts."""
    import submitit

    try:
        with patch.object(submitit.Job, "results", lambda job: [job]):
            return launcher.launch(overrides, 0)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"SLURM refused the study: {' '.join(str(error).split())}") from None


def _poll(jobs: dict[Task, Any]) -> None:
    """Settle and remove the jobs that have left the queue."""
    try:
        listing = _ask("squeue", "--me", "--array", "--noheader", "--format=%i %T %r")
    except UserError:  # a busy controller; the jobs go on
        return
    states = {
        name: rest for name, *rest in (line.split(maxsplit=2) for line in listing.splitlines())
    }
    for task, job in list(jobs.items()):
        task.place, task.log = f"job {job.job_id}", job.paths.stdout
        if job.job_id in states:
            state, reason = states[job.job_id]
            task.state = "queued" if state == "PENDING" else "running"
            task.place += f": {reason}" * (reason != "None")
            with suppress(UserError):
                task.steps_done = int(read_table(task.job.folder.history)["step"].max())
        else:
            leader = job.task(0)
            answered = leader.paths.result_pickle.exists()
            _settle(task, leader._get_outcome_and_result()[1] if answered else None)
            del jobs[task]


def _settle(task: Task, outcome: object) -> None:
    if is_done(task.job):
        task.finish()
    elif not isinstance(outcome, JobReturn):
        task.fail("It was cancelled, ran out of time or memory, or could not start.")
    elif outcome.status == JobStatus.FAILED:
        task.fail(str(outcome._return_value).strip().partition("\n")[0] or "It raised an error.")
    else:
        task.fail("It wrote another folder: code, config or data changed while it waited.")


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except FileNotFoundError:
        raise UserError(f"{command[0]} is not installed. Run this on a SLURM login node.") from None
    except subprocess.CalledProcessError as error:
        raise UserError(f"SLURM does not answer: {' '.join(error.stderr.split())}") from None
