"""The ways to carry out a study's runs. Imports no torch, so that a typo is answered at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from segexp.errors import UserError
from segexp.specs.sweep import LauncherSpec
from segexp.specs.train import TrainSpec
from segexp.studies.launch.attempt import attempt
from segexp.studies.launch.workers import start_server
from segexp.studies.states import RunState

OnChange = Callable[[], None]


class Launcher:
    """Takes a study's runs in one round or in several."""

    def start(self, specs: Sequence[TrainSpec]) -> None:
        """Begin to get ready, and return at once."""

    def describe(self, specs: Sequence[TrainSpec]) -> str:
        """How these runs would be carried out."""
        raise NotImplementedError

    def run(self, runs: Sequence[RunState], on_change: OnChange) -> None:
        """Return when each queued run has finished or failed."""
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

    def run(self, runs: Sequence[RunState], on_change: OnChange) -> None:
        from segexp.studies.launch.local import LocalQueue
        from segexp.studies.launch.slots import Slots

        specs = [run.job.spec for run in runs]
        self.start(specs)
        slots = Slots.divide(self.spec, [spec.trainer for spec in specs])
        LocalQueue(runs, slots, self.spec.runs_per_process).run(on_change)


class SerialLauncher(Launcher):
    """In this process, which also works on Windows and under a debugger."""

    def describe(self, specs: Sequence[TrainSpec]) -> str:
        return "one after another"

    def run(self, runs: Sequence[RunState], on_change: OnChange) -> None:
        for run in runs:
            if run.state == "queued":
                self._run_one(run, on_change)
                on_change()

    def _run_one(self, run: RunState, on_change: OnChange) -> None:
        def on_progress(step: int, total: int, loss: float) -> None:
            run.steps_done = step
            on_change()

        run.state = "running"
        if failure := attempt(run.job, on_progress):
            run.fail(failure)
        else:
            run.finish()


@dataclass(frozen=True)
class SlurmLauncher(Launcher):
    options: dict[str, Any]  # those of hydra-submitit-launcher

    def describe(self, specs: Sequence[TrainSpec]) -> str:
        return "as SLURM jobs"

    def run(self, runs: Sequence[RunState], on_change: OnChange) -> None:
        from segexp.studies.launch.slurm import run_on_slurm

        run_on_slurm([run for run in runs if run.state == "queued"], self.options, on_change)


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
