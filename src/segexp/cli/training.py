"""`train` on the command line, through Hydra's own entry point and flags."""

import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from segexp.cli.compose import CONF, explaining_mistakes, register_plugins, single_run
from segexp.cli.display import console, describe_plan, print_summary, progress_bar
from segexp.cli.study_arguments import for_the_sweeper
from segexp.environment import environment
from segexp.errors import UserError
from segexp.records.formats import Summary
from segexp.specs.base import Spec
from segexp.specs.naming import plain_values, quote_text
from segexp.specs.train import TrainSpec

CRASHED_RUN, FAILED_RUN = 1, 3  # the second has collapsed or diverged
TYPED: ContextVar[Sequence[str]] = ContextVar("arguments")  # for the study's record

# The run folder is the only output, and messages are ours.
_NO_HYDRA_OUTPUT = (
    "hydra.run.dir=.",
    "hydra.sweep.dir=${output_dir}",
    "hydra.sweep.subdir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
)


class Unfinished(Exception):
    """Carries a study's exit code past Hydra, which drops what a sweeper returns."""


def train_from_arguments(arguments: Sequence[str]) -> int:
    statuses = []

    def task(config: DictConfig) -> float:
        """Returns what a search maximises."""
        summary = train_one(spec_of(config))
        statuses.append(summary.status)
        return (summary.scores["val"].mean_dice if "val" in summary.scores else None) or 0.0

    TYPED.set(arguments)
    try:
        run_hydra(for_the_sweeper(arguments), task)
    except Unfinished as ending:
        return ending.args[0]
    return 0 if set(statuses) <= {"finished"} else FAILED_RUN


def run_hydra(
    arguments: Sequence[str],
    task: Callable[[DictConfig], Any],
    config_name: str = "config",
    kind: type[Spec] = TrainSpec,
) -> None:
    """Hydra reads `sys.argv`, and prints tracebacks unless told to raise."""
    flags, overrides = _split_flags(arguments)
    argv = [sys.argv[0], *flags, *_NO_HYDRA_OUTPUT, *map(quote_text, overrides)]
    mistakes: list[UserError] = []

    def quiet_task(config: DictConfig) -> Any:
        """Hydra would put a line of its own before a single run's message."""
        try:
            return task(config)
        except UserError as error:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                raise
            mistakes.append(error)

    register_plugins(overrides)
    with (
        explaining_mistakes(kind),
        environment({"HYDRA_FULL_ERROR": "1"}),
        patch.object(sys, "argv", argv),
        patch.object(ArgumentParser, "_check_help"),  # one of Hydra's is no string
    ):
        hydra.main(str(CONF), config_name, version_base="1.3")(quiet_task)()
    if mistakes:
        raise mistakes[0]


def spec_of(config: DictConfig) -> TrainSpec:
    return single_run(plain_values(config), HydraConfig.get().overrides.task)


def train_one(spec: TrainSpec) -> Summary:
    from segexp.runs.job import prepare

    job = prepare(spec)
    dataset, terminal = job.dataset, console()
    sizes = ", ".join(f"{len(names)} {split}" for split, names in dataset.split.patients.items())
    kind = " (synthetic)" if dataset.plan.synthetic else ""
    terminal.print(f"Data: {dataset.name}{kind}. Patients: {sizes}.")
    terminal.print(describe_plan(dataset.plan))
    for note in dataset.notes:
        terminal.print(f"Note: {note}")
    if job.unused_options:
        terminal.print(f"These apply to the U-Net alone: {', '.join(job.unused_options)}.")
    from segexp.runs.run import run

    with progress_bar() as show:
        summary = run(job, show)
    print_summary(summary)
    terminal.print(f"Run folder: {job.folder.path}")
    return summary


def _split_flags(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """argparse cannot take overrides on both sides of a flag."""
    is_override = [("=" in a and not a.startswith("-")) or a.startswith("~") for a in arguments]
    pairs = list(zip(arguments, is_override, strict=True))
    return [a for a, override in pairs if not override], [a for a, override in pairs if override]
