"""`train -m`: what the sweeper and the launcher do once Hydra has handed over."""

import copy
import logging
import shlex
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress, zip_longest
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, open_dict

from segexp.cli.board import live_board, print_dry_run, print_ending, print_round
from segexp.cli.compose import explaining_mistakes, register_plugins
from segexp.cli.display import console
from segexp.cli.training import CRASHED_RUN, FAILED_RUN, TYPED, Unfinished
from segexp.errors import UserError
from segexp.specs.naming import plain_values, quote_text, with_names
from segexp.specs.network import NetworkSpec
from segexp.specs.sweep import LauncherSpec
from segexp.specs.train import TrainSpec
from segexp.studies.activity import announcing
from segexp.studies.cells import Compose, compose_cells, updated
from segexp.studies.grid import expand
from segexp.studies.launch.launchers import Launcher, LocalLauncher, SlurmLauncher, choose_launcher
from segexp.studies.states import RunState
from segexp.tracking.channels import shared_sender

if TYPE_CHECKING:
    from pathlib import Path

    from hydra_plugins import segexp_plugins as plugins
    from segexp.studies.schedule import Schedule

log = logging.getLogger(__name__)


def run_study(sweeper: plugins.StudySweeper, arguments: Sequence[str]) -> None:
    grid, compose = expand(sweeper.files, arguments), _composer(sweeper)
    specs = [cell.first_spec(grid) for cell in compose_cells(grid, compose)]
    launcher = choose_launcher(sweeper.launcher)
    if not sweeper.dry_run:
        launcher.start(specs)
        launcher.describe(specs)  # raises if the devices cannot be had
    from segexp.studies.planning import Planner, by_dataset
    from segexp.studies.schedule import Schedule

    planner, command = Planner(), shlex.join(["segexp", "train", *TYPED.get()])
    schedules = [
        Schedule(one, compose, planner, command, dataset)
        for dataset, one in by_dataset(grid, compose, planner).items()
    ]
    if len({schedule.split for schedule in schedules}) > 1:
        raise UserError("Only some of these datasets have validation patients. Study each alone.")
    for schedule in schedules:
        console().print(f"Study {schedule.path}. Variants: {len(schedule.cells)}.")
    if sweeper.dry_run:
        return _dry_run(schedules, launcher)

    with _Session(launcher, [schedule.path for schedule in schedules]) as session:
        for rounds in zip_longest(*(one.rounds() for one in schedules), fillvalue=()):
            session.carry_out([run for of_study in rounds for run in of_study])
        runs = [run for schedule in schedules for run in schedule.runs.values()]
        runs += [run for run in session.launched if run.state == "failed" and run not in runs]
        print_ending(runs)
        if all(schedule.runs for schedule in schedules):
            _report(schedules, is_new=bool(session.launched))
    states = {run.state for run in runs}
    if states != {"finished"}:
        raise Unfinished(CRASHED_RUN if "failed" in states else FAILED_RUN)
    return None


def run_trials(plugin: plugins.LocalLauncher, trials: Sequence[Sequence[str]]) -> list[JobReturn]:
    """For other sweepers, such as Optuna's. Each trial returns its validation Dice."""
    configs = [_composer(plugin)(list(overrides)) for overrides in trials]
    specs = [
        TrainSpec.parse(with_names(plain_values(config), overrides))
        for config, overrides in zip(configs, trials, strict=True)
    ]
    launcher = choose_launcher(plugin)
    launcher.start(specs)
    from segexp.studies.planning import Planner

    planner = Planner()
    names = [spec.study or f"{planner.dataset(spec).name}-search" for spec in specs]
    specs = [updated(spec, study=name) for spec, name in zip(specs, names, strict=True)]
    runs = [RunState.of(planner.job(spec)) for spec in specs]
    study = runs[0].job.folder.study
    plugin.config.hydra.sweep.dir = str(study).replace("${", r"\${")  # for the best trial's file
    with _Session(launcher, [study]) as session:
        session.carry_out(runs)
    # From here on a sweeper's log is worth showing: it names the best trial.
    sweeper_log = logging.getLogger("hydra_plugins")
    sweeper_log.parent = logging.getLogger("segexp")
    sweeper_log.setLevel(logging.INFO)
    return [
        JobReturn(
            overrides,
            config,
            working_dir=str(run.job.folder.path),
            status=JobStatus.FAILED if run.error else JobStatus.COMPLETED,
            _return_value=UserError(run.error) if run.error else run.dice or 0.0,
        )
        for overrides, config, run in zip(trials, configs, runs, strict=True)
    ]


class _Session(ExitStack):
    """Carries out rounds of runs, and tells this terminal and other ones how they stand."""

    def __init__(self, launcher: Launcher, studies: Sequence[Path]) -> None:
        super().__init__()
        self.launcher, self.studies = launcher, studies
        self.launched: list[RunState] = []

    def __enter__(self) -> _Session:
        self._announcers = {study: self.enter_context(announcing(study)) for study in self.studies}
        return self

    def carry_out(self, runs: Sequence[RunState]) -> None:
        from segexp.data.cache import cached_cases
        from segexp.runs.repair import what_needs_repair
        from segexp.studies.reuse import reuse_checkpoints

        queued = [run for run in runs if run.state == "queued"]
        print_round(runs, self.launcher.describe([run.job.spec for run in runs]))
        if not queued:
            return
        if reused := reuse_checkpoints([run.job for run in queued], self.studies[0].parent):
            console().print(f"Trained in another study, and only scored here: {reused}.")
        logged = any(run.job.spec.logger.name == "wandb" for run in queued)
        if logged and not self.launched and not isinstance(self.launcher, SlurmLauncher):
            self.enter_context(shared_sender())
        self.launched += queued
        for fault in (fault for run in queued for fault in what_needs_repair(run.job)):
            log.warning("%s It is made again.", fault)
        # Once, where otherwise the first runs would all do it at the same time.
        for dataset in {id(run.job.dataset): run.job.dataset for run in queued}.values():
            cached_cases(dataset, dataset.cases("train"))

        with _stopping_on_sigterm(), live_board(runs) as refresh:

            def on_change() -> None:
                refresh()
                for study, announce in self._announcers.items():
                    announce([run for run in runs if run.job.folder.path.is_relative_to(study)])

            on_change()
            self.launcher.run(runs, on_change)


def _composer(plugin: plugins.StudySweeper | plugins.LocalLauncher) -> Compose:
    composed: dict[tuple[str, ...], tuple[DictConfig, Any]] = {}
    hydra = HydraConfig.instance()

    def compose(overrides: list[str]) -> DictConfig:
        key = tuple(map(quote_text, overrides))
        if key not in composed:
            register_plugins(key)
            with explaining_mistakes():
                loader = plugin.hydra_context.config_loader
                config = loader.load_sweep_config(plugin.config, list(key))
            hydra.set_config(config)
            with open_dict(config):
                del config["hydra"]
            composed[key] = config, hydra.cfg
        config, hydra.cfg = composed[key]  # for values such as ${hydra:runtime.choices.model}
        return copy.deepcopy(config)

    return compose


def _dry_run(schedules: Sequence[Schedule], launcher: Launcher) -> None:
    import torch

    from segexp.studies.estimate import Cost, measure_cost
    from segexp.studies.launch.slots import Slots
    from segexp.studies.reuse import trained_elsewhere

    runs = [run for schedule in schedules for run in schedule.preview()]
    sources = trained_elsewhere([run.job for run in runs], schedules[0].path.parent)
    for run in compress(runs, sources):
        run.state = "reusable"
    local = launcher.spec if isinstance(launcher, LocalLauncher) else LauncherSpec()
    try:
        slots = Slots.divide(local, [run.job.spec.trainer for run in runs])
        torch.set_num_threads(slots.threads)
        at_once = len(slots.devices)
    except UserError:  # a cluster's login node
        at_once = 1
    by_kind: dict[str, Cost] = {}
    for run in runs:
        if _kind(run) not in by_kind:
            by_kind[_kind(run)] = measure_cost(run.job)
    print_dry_run(runs, {run: by_kind[_kind(run)] for run in runs}, at_once)
    if any(schedule.tuning_runs() for schedule in schedules):
        console().print("Tuning adds up to four more short runs for each variant.")
    if max_seeds := schedules[0].max_seeds:
        console().print(f"seed=auto may add seeds, up to {max_seeds} for each variant.")


def _kind(run: RunState) -> str:
    """Runs of one kind take steps that cost the same."""
    spec, plan = run.job.spec, run.job.dataset.plan
    step = run.job.samples_per_step, plan.patch_size, plan.anisotropy, plan.in_channels
    devices = spec.trainer.precision, spec.trainer.world_size
    return repr((spec.model_dump(include=set(NetworkSpec.model_fields)), step, devices))


def _report(schedules: Sequence[Schedule], *, is_new: bool) -> None:
    from segexp.reporting.report import print_report, write_report
    from segexp.specs.report import ReportSpec
    from segexp.tracking.wandb_run import mirror_report

    # Datasets have one answer if they compare something.
    groups = [schedules] if len(schedules[0].cells) > 1 else [[one] for one in schedules]
    for group in groups:
        first, paths = group[0], [str(schedule.path) for schedule in group]
        spec = ReportSpec.parse({"study": paths[0], "split": first.split})
        if len(group) > 1:
            names = tuple(f"{one.name}:{one.dataset.rpartition(':')[2]}" for one in group)
            spec = spec.model_copy(update={"study": tuple(paths), "names": names})
        try:
            report = write_report(spec)
        except UserError as error:
            if len(first.cells) > 1 and all(run.summary for run in first.runs.values()):
                raise UserError(f"No report: {error}") from None
            console().print(f"No report: {error}")
            continue
        print_report(report)
        if is_new:
            mirror_report(first.spec, first.path, first.name, report, [one.spec for one in group])


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """As on Ctrl-C: the runs save their checkpoints, and none is left behind."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
