"""The ways to carry out a study's runs. Imports no torch, so that a typo is answered at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from segexp.errors import UserError
from segexp.specs.sweep import LauncherSpec
from segexp.specs.train import TrainSpec
from segexp.studies.launch.attempt import attempt
from segexp.studies.launch.workers import start_server
from segexp.studies.tasks import Task

OnChange = Callable[[], None]


class Launcher:
    """Takes a study's runs in one round or in several."""

    def start(self, specs: Sequence[TrainSpec]) -> None:
        """Begin to get ready, and return at once."""

    def describe(self, specs: Sequence[TrainSpec]) -> str:
        """How these runs would be carried out."""
        raise NotImplementedError

    def run(self, tasks: Sequence[Task], on_change: OnChange) -> None:
        """Return when each queued task has finished or failed."""
        raise NotImplementedError


@dataclass(frozen=True)
class LocalLauncher(Launcher):
    """Each run in a process of its own, on a device that is free."""

    spec: LauncherSpec

    def start(self, specs: Sequence[TrainSpec]) -> None:
        start_server(specs)

    def describe(self, specs: Sequence[TrainSpec]) -> str:
        from segexp.studies.launch.slots import Slots

        return str(Slots.divide(self.spec, [spec.trainer for spec in specs]))

    def run(self, tasks: Sequence[Task], on_change: OnChange) -> None:
        from segexp.studies.launch.local import LocalQueue
        from segexp.studies.launch.slots import Slots

        specs = [task.job.spec for task in tasks]
        self.start(specs)
        slots = Slots.divide(self.spec, [spec.trainer for spec in specs])
        LocalQueue(tasks, slots, self.spec.runs_per_process).run(on_change)


class SerialLauncher(Launcher):
    """In this process, which also works on Windows and under a debugger."""

    def describe(self, specs: Sequence[TrainSpec]) -> str:
        return "one after another"

    def run(self, tasks: Sequence[Task], on_change: OnChange) -> None:
        for task in tasks:
            if task.state == "queued":
                self._run_one(task, on_change)
                on_change()

    def _run_one(self, task: Task, on_change: OnChange) -> None:
        def on_progress(step: int, total: int, loss: float) -> None:
            task.steps_done = step
            on_change()

        task.state = "running"
        if failure := attempt(task.job, on_progress):
            task.fail(failure)
        else:
            task.finish()


@dataclass(frozen=True)
class SlurmLauncher(Launcher):
    options: dict[str, Any]  # those of hydra-submitit-launcher

    def describe(self, specs: Sequence[TrainSpec]) -> str:
        return "as SLURM jobs"

    def run(self, tasks: Sequence[Task], on_change: OnChange) -> None:
        from segexp.studies.launch.job_arrays import run_on_slurm

        run_on_slurm([task for task in tasks if task.state == "queued"], self.options, on_change)


def choose_launcher(plugin: Any) -> Launcher:
    """For the plugin that `hydra/launcher=` made. Hydra loads those twice, defeating isinstance."""
    if hasattr(plugin, "local_options"):
        return LocalLauncher(LauncherSpec.parse(plugin.local_options))
    match type(plugin).__name__:
        case "BasicLauncher":
            return SerialLauncher()
        case "SlurmLauncher":
            return SlurmLauncher(plugin.params)
    raise UserError("A study runs with hydra/launcher=local, slurm or basic.")
