"""`train` on the command line, through Hydra's own entry point and flags."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from segexp.cli.compose import CONF, explaining_mistakes, plain_values, quote_text
from segexp.cli.display import console, describe_plan, print_summary, progress_bar
from segexp.runs import Summary
from segexp.specs.base import Spec
from segexp.specs.naming import with_names
from segexp.specs.train import TrainSpec

FAILED_RUN = 3

# The run folder is the only output, and messages are ours.
_NO_HYDRA_OUTPUT = (
    "hydra.run.dir=.",
    "hydra.output_subdir=null",
    "hydra/job_logging=none",
    "hydra/hydra_logging=none",
)


def train_from_arguments(arguments: Sequence[str]) -> int:
    summaries = []
    run_hydra(arguments, lambda config: summaries.append(train_one(spec_of(config))))
    return FAILED_RUN if any(summary.status != "finished" for summary in summaries) else 0


def run_hydra(
    arguments: Sequence[str],
    task: Callable[[DictConfig], Any],
    config_name: str = "config",
    kind: type[Spec] = TrainSpec,
) -> None:
    """Hydra reads `sys.argv`, and prints tracebacks unless told to raise."""
    flags, overrides = _split_flags(arguments)
    argv = [sys.argv[0], *flags, *_NO_HYDRA_OUTPUT, *map(quote_text, overrides)]
    with (
        explaining_mistakes(kind),
        patch.object(sys, "argv", argv),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        hydra.main(str(CONF), config_name, version_base="1.3")(task)()


def spec_of(config: DictConfig) -> TrainSpec:
    return TrainSpec.parse(with_names(plain_values(config), HydraConfig.get().overrides.task))


def train_one(spec: TrainSpec) -> Summary:
    from segexp.training.job import prepare

    job = prepare(spec)
    dataset, terminal = job.dataset, console()
    sizes = ", ".join(f"{len(names)} {split}" for split, names in dataset.split.patients.items())
    kind = " (synthetic)" if dataset.plan.synthetic else ""
    terminal.print(f"Data: {spec.data.name}{kind}. Patients: {sizes}.")
    terminal.print(describe_plan(dataset.plan))
    from segexp.training.run import run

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
