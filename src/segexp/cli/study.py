"""`train -m`: what the sweeper and the launcher do once Hydra has handed over."""

import logging
import shlex
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig, open_dict

from segexp.cli.board import live_board, print_dry_run, print_ending
from segexp.cli.compose import explaining_mistakes
from segexp.cli.display import console
from segexp.cli.training import CRASHED_RUN, FAILED_RUN, TYPED, Unfinished
from segexp.errors import UserError
from segexp.specs.naming import plain_values, with_names
from segexp.specs.sweep import LauncherSpec
from segexp.specs.train import TrainSpec
from segexp.studies.cells import Cell, compose_cells
from segexp.studies.grid import expand
from segexp.studies.launch.workers import start_server
from segexp.studies.tasks import Task

if TYPE_CHECKING:
    from hydra_plugins.segexp_plugins import LocalLauncher, StudySweeper
    from segexp.runs.job import Job


def run_study(sweeper: "StudySweeper", arguments: Sequence[str]) -> None:
    grid = expand(sweeper.files, arguments)
    cells = compose_cells(grid, partial(_compose, sweeper))
    specs, launcher = [cell.spec for cell in cells], sweeper.launcher
    # Hydra loads a plugin's module twice, which defeats isinstance.
    options = getattr(launcher, "local_options", None)
    local = LauncherSpec.parse(options) if options else None
    if local and not sweeper.dry_run:
        start_server(specs)
    from segexp.studies.launch.slots import Slots
    from segexp.studies.planning import Planner, record_study

    slots = local and Slots.divide(local, [spec.trainer for spec in specs])
    planner = Planner()
    jobs = planner.jobs(specs)
    tasks = _tasks(jobs)
    done = sum(task.state != "queued" for task in tasks)
    console().print(
        f"Study {jobs[0].folder.study}. Variants: {len(grid.variants)}. Runs: {len(tasks)}"
        + f", {done} done already" * bool(done)
        + (f"; {slots}." if slots else ".")
    )
    if sweeper.dry_run:
        return _dry_run(tasks, local or LauncherSpec())
    command = shlex.join(["segexp", "train", *TYPED.get()])
    record_study(grid, jobs, planner, command)
    if local:
        _run_locally(tasks, local)
    else:
        _run_elsewhere(tasks, cells, launcher, sweeper.config)
    print_ending(tasks)
    record_study(grid, jobs, planner, command)  # another command may have written it meanwhile
    _report(tasks, is_new=done < len(tasks))
    states = {task.state for task in tasks}
    if states != {"finished"}:
        raise Unfinished(CRASHED_RUN if "failed" in states else FAILED_RUN)
    return None


def run_trials(launcher: "LocalLauncher", trials: Sequence[Sequence[str]]) -> list[JobReturn]:
    """For other sweepers, such as Optuna's. Each trial returns its validation Dice."""
    configs = [_compose(launcher, list(overrides)) for overrides in trials]
    for config in configs:
        config.study = config.study or f"{config.data.name}-search"
    specs = [
        TrainSpec.parse(with_names(plain_values(config), overrides))
        for config, overrides in zip(configs, trials, strict=True)
    ]
    start_server(specs)
    from segexp.studies.planning import Planner

    tasks = _tasks(list(map(Planner().job, specs)))
    _point_hydra_at_the_study(launcher.config, tasks)
    _run_locally(tasks, LauncherSpec.parse(launcher.local_options))
    # From here on a sweeper's log is worth showing: it names the best trial.
    sweeper_log = logging.getLogger("hydra_plugins")
    sweeper_log.parent = logging.getLogger("segexp")
    sweeper_log.setLevel(logging.INFO)
    return [
        JobReturn(
            overrides,
            config,
            working_dir=str(task.job.folder.path),
            status=JobStatus.FAILED if task.error else JobStatus.COMPLETED,
            _return_value=UserError(task.error) if task.error else task.dice or 0.0,
        )
        for overrides, config, task in zip(trials, configs, tasks, strict=True)
    ]


def _compose(plugin: "StudySweeper | LocalLauncher", overrides: list[str]) -> DictConfig:
    with explaining_mistakes():
        config = plugin.hydra_context.config_loader.load_sweep_config(plugin.config, overrides)
    HydraConfig.instance().set_config(config)  # for values such as ${hydra:runtime.cwd}
    with open_dict(config):
        del config["hydra"]
    return config


def _tasks(jobs: Sequence["Job"]) -> list[Task]:
    from segexp.runs.results import is_done

    tasks = list(map(Task, jobs))
    for task in tasks:
        if is_done(task.job):
            task.finish()
    return tasks


def _run_locally(tasks: Sequence[Task], spec: LauncherSpec) -> None:
    from segexp.studies.launch.local import LocalQueue
    from segexp.studies.launch.slots import Slots

    slots = Slots.divide(spec, [task.job.spec.trainer for task in tasks])
    _fill_caches(tasks)
    with _stopping_on_sigterm(), live_board(tasks) as refresh:
        LocalQueue(tasks, slots, spec.runs_per_process).run(refresh)


def _run_elsewhere(
    tasks: Sequence[Task], cells: Sequence[Cell], launcher: Launcher, config: DictConfig
) -> None:
    from segexp.studies.launch.slurm import run_with

    queued = {t: c.overrides for t, c in zip(tasks, cells, strict=True) if t.state == "queued"}
    _point_hydra_at_the_study(config, tasks)
    _fill_caches(tasks)
    with _stopping_on_sigterm(), live_board(tasks) as refresh:
        if queued:
            run_with(launcher, queued, refresh)


def _point_hydra_at_the_study(config: DictConfig, tasks: Sequence[Task]) -> None:
    """For what other plugins write: SLURM's logs, or a search's best trial."""
    config.hydra.sweep.dir = str(tasks[0].job.folder.study).replace("${", r"\${")


def _fill_caches(tasks: Sequence[Task]) -> None:
    """Once, where otherwise the first runs would all do it at the same time."""
    from segexp.data.cache import cached_cases

    datasets = {id(task.job.dataset): task.job.dataset for task in tasks if task.state == "queued"}
    for dataset in datasets.values():
        cached_cases(dataset, dataset.cases("train"))


def _dry_run(tasks: Sequence[Task], spec: LauncherSpec) -> None:
    import torch

    from segexp.studies.estimate import measure_cost
    from segexp.studies.launch.slots import Slots

    trainers = [task.job.spec.trainer for task in tasks]
    try:
        slots = Slots.divide(spec, trainers)
        torch.set_num_threads(slots.threads)
        at_once = len(slots.devices)
    except UserError:  # a cluster's login node
        at_once = 1
    jobs = {task.job.variant: task.job for task in tasks}
    print_dry_run(tasks, {name: measure_cost(job) for name, job in jobs.items()}, at_once)


def _report(tasks: Sequence[Task], *, is_new: bool) -> None:
    from segexp.reporting.report import print_report, write_report
    from segexp.specs.report import ReportSpec
    from segexp.tracking.tracker import Tracker

    job = tasks[0].job
    splits = {split for task in tasks if task.summary for split in task.summary.scores}
    spec = ReportSpec(study=str(job.folder.study), split="test" if splits == {"test"} else "val")
    try:
        report = write_report(spec)
    except UserError as error:
        return console().print(f"No report: {error}")
    print_report(report)
    if is_new and not report.verdicts.empty:
        with Tracker(job.spec.logger, report.page.parent, job.study, "verdicts", {}) as tracker:
            tracker.log_table("verdicts", report.verdicts)
            tracker.summarise({"answer": report.answer})
    return None


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """As on Ctrl-C: the runs save their checkpoints, and none is left behind."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
