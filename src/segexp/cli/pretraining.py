"""`pretrain` on the command line."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from rich import box
from rich.table import Table

from segexp.cli.compose import register_defaults
from segexp.cli.display import console, progress_bar
from segexp.cli.training import FAILED_RUN, run_hydra
from segexp.errors import UserError
from segexp.specs.naming import plain_values, with_names
from segexp.specs.pretrain import SEGMENTATION_ONLY, PretrainSpec

if TYPE_CHECKING:
    from segexp.runs.tasks.classification import PretrainingSummary

register_defaults("pretrain_defaults", PretrainSpec)


def pretrain_from_arguments(arguments: Sequence[str]) -> int:
    for key in (argument.partition("=")[0] for argument in arguments):
        if key in SEGMENTATION_ONLY:
            raise UserError(f"'{key}' has no effect on pretraining. Leave it out.")
        if key in ("-m", "--multirun"):
            raise UserError("pretrain trains one encoder at a time. Leave out -m.")
    statuses = []
    # A paper's pretraining protocol goes by the same name as its segmentation protocol.
    arguments = [re.sub("^experiment=", "experiment/pretrain=", one) for one in arguments]
    run_hydra(
        arguments, lambda config: statuses.append(_pretrain(config)), "pretrain", PretrainSpec
    )
    return FAILED_RUN if set(statuses) - {"finished"} else 0


def _pretrain(config: DictConfig) -> str:
    overrides = [one.replace("/pretrain=", "=") for one in HydraConfig.get().overrides.task]
    spec = PretrainSpec.parse(with_names(plain_values(config), overrides))
    from segexp.runs.pretraining import prepare

    job, terminal = prepare(spec), console()
    photos = job.photos
    terminal.print(
        f"Data: {'generated shapes (synthetic)' if job.synthetic else spec.data.root}. "
        f"{len(photos.classes):,} classes, {len(photos.train):,} training and "
        f"{len(photos.val):,} validation images, at {job.size} x {job.size}."
    )
    from segexp.runs.run import run

    with progress_bar() as show:
        summary = run(job, show)
    _print_summary(summary)
    terminal.print(f"Run folder: {job.folder.path}")
    return summary.status


def _print_summary(summary: "PretrainingSummary") -> None:
    table = Table("Kept in encoders/", box=box.SIMPLE_HEAD)
    for heading in ("Images seen", "Top-1", "Top-5"):
        table.add_column(heading, justify="right")
    for name, kept in summary.encoders.items():
        table.add_row(name, f"{kept.images_seen:,}", f"{kept.top1:.1%}", f"{kept.top5:.1%}")
    terminal = console()
    terminal.print(table)
    terminal.print(
        f"{summary.parameters.trainable:,} parameters, {summary.steps:,} steps in "
        f"{summary.train_seconds:.0f} s ({summary.images_per_second:.0f} images/s, "
        f"{summary.loading_share:.0%} of the time on loading; {summary.hardware})."
    )
    if summary.synthetic:
        terminal.print("The data are synthetic. For real images, give data.root=IMAGENET.")
    if summary.status != "finished":
        terminal.print(f"The run {summary.status}. Try more steps, or a lower optim.lr.")
