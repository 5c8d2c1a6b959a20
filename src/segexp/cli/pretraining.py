"""`pretrain` on the command line."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from rich import box
from rich.table import Table

from segexp.cli.compose import register_defaults, typed_keys
from segexp.cli.display import console, progress_bar
from segexp.cli.training import FAILED_RUN, run_hydra
from segexp.errors import UserError, unknown_name
from segexp.specs.naming import plain_values, with_names
from segexp.specs.pretrain import NOT_FOR_CLASSIFIERS, SEGMENTATION_ONLY, MaskedSpec, PretrainSpec

if TYPE_CHECKING:
    from segexp.runs.tasks.pretraining import PretrainingSummary

# Each task's config, its spec, and the options that it has no use for.
TASKS: dict[str, tuple[str, type[PretrainSpec | MaskedSpec], Sequence[str]]] = {
    "classification": ("pretrain", PretrainSpec, NOT_FOR_CLASSIFIERS),
    "masked": ("pretrain_masked", MaskedSpec, SEGMENTATION_ONLY),
}
register_defaults("pretrain_defaults", PretrainSpec)
register_defaults("masked_defaults", MaskedSpec)


def pretrain_from_arguments(arguments: Sequence[str]) -> int:
    typed = dict(argument.partition("=")[::2] for argument in arguments)
    if (task := typed.get("task", "classification")) not in TASKS:
        raise unknown_name("task", task, TASKS)
    config_name, kind, idle = TASKS[task]
    for key in typed:
        if key in idle:
            raise UserError(f"'{key}' has no effect on pretraining. Leave it out.")
        if key in ("-m", "--multirun"):
            raise UserError("pretrain trains one encoder at a time. Leave out -m.")
        if key == "data" and task == "classification":
            raise UserError("To pretrain on a dataset's own scans, add task=masked.")
    statuses = []
    # A paper's pretraining protocol goes by the same name as its segmentation protocol.
    arguments = [re.sub("^experiment=", "experiment/pretrain=", one) for one in arguments]
    run_hydra(arguments, lambda config: statuses.append(_pretrain(config, kind)), config_name, kind)
    return FAILED_RUN if set(statuses) - {"finished"} else 0


def _pretrain(config: DictConfig, kind: type[PretrainSpec | MaskedSpec]) -> str:
    overrides = [one.replace("/pretrain=", "=") for one in HydraConfig.get().overrides.task]
    values = with_names(plain_values(config), overrides)
    spec = kind.parse(values)
    if isinstance(spec, MaskedSpec):
        spec.data.refuse_idle_context(typed_keys(overrides))
    from segexp.runs.transfer.pretraining import prepare

    job, terminal = prepare(spec), console()
    terminal.print(*_describe_data(job), sep="\n")
    from segexp.runs.run import run

    with progress_bar() as show:
        summary = run(job, show)
    _print_summary(summary)
    terminal.print(f"Run folder: {job.folder.path}")
    return summary.status


def _describe_data(job: Any) -> Iterator[str]:
    if isinstance(job.spec, MaskedSpec):
        scans = job.scans
        yield (
            f"Data: {scans.name}. {len(scans.cases('train')):,} scans of "
            f"{scans.slice_count('train'):,} slices, without the validation and test patients of "
            f"fold {job.spec.data.fold}."
        )
        yield from (f"Note: {note}" for note in scans.notes)
    else:
        yield (
            f"Data: {'generated shapes (synthetic)' if job.synthetic else job.spec.data.root}. "
            f"{len(job.photos.classes):,} classes, {job.samples:,} training and "
            f"{len(job.photos.val):,} validation images, at {job.size} x {job.size}."
        )


def _print_summary(summary: PretrainingSummary) -> None:
    classified = summary.classes is not None
    table = Table("Kept in encoders/", box=box.SIMPLE_HEAD)
    for heading in ("Images seen", *(("Top-1", "Top-5") if classified else ("Error", "PFLOP"))):
        table.add_column(heading, justify="right")
    for name, kept in summary.encoders.items():
        if classified:
            cells = f"{kept.top1:.1%}", f"{kept.top5:.1%}"
        else:
            cells = f"{kept.restoration_error:.4f}", f"{(kept.train_flops or 0) / 1e15:.3g}"
        table.add_row(name, f"{kept.images_seen:,}", *cells)
    terminal = console()
    terminal.print(table)
    loading = f", {summary.loading_share:.0%} of the time on loading" if classified else ""
    terminal.print(
        f"{summary.parameters.trainable:,} parameters, {summary.steps:,} steps in "
        f"{summary.train_seconds:.0f} s ({summary.images_per_second:.0f} images/s{loading}; "
        f"{summary.hardware})."
    )
    if summary.synthetic:
        real = "data.root=IMAGENET" if classified else "data= and data.root="
        terminal.print(f"The data are synthetic. For real images, give {real}.")
    if summary.status != "finished":
        terminal.print(f"The run {summary.status}. Try more steps, or a lower optim.lr.")
