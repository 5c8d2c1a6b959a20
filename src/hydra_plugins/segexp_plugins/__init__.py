"""Hydra takes plugins only from this namespace. Any Hydra program imports it: keep it light."""

from collections.abc import Sequence
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class StudySweeper(Sweeper):
    """Variants x folds x seeds, checked before the first run and reported after the last."""

    config: DictConfig
    hydra_context: HydraContext
    launcher: Launcher

    def __init__(self, files: Sequence[str], arguments: Sequence[str], dry_run: bool) -> None:
        self.files, self.dry_run = list(map(str, files)), dry_run
        self.arguments = list(arguments)

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.hydra_context, self.config = hydra_context, config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context, task_function, config
        )

    def sweep(self, arguments: list[str]) -> None:
        from segexp.cli.study import run_study

        run_study(self, [*arguments, *self.arguments])


class LocalLauncher(Launcher):
    """Each run in a process of its own, on a device that is free."""

    def __init__(self, **options: Any) -> None:
        self.local_options = options

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.hydra_context, self.config = hydra_context, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from segexp.cli.study import run_trials

        return run_trials(self, job_overrides)
