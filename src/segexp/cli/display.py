"""What a run shows in the terminal."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from segexp.records.formats import SplitScores, Summary
from segexp.reporting.outcomes import LEARNED_NOTHING, outcome
from segexp.specs.data import Plan

SYNTHETIC = "The data are synthetic: these scores say nothing about real scans."
NO_SPACING = "These files hold no voxel spacing, so values in mm and mL are blank."

_COLUMNS = {"dice": "Dice", "iou": "IoU", "hd95_mm": "HD95 mm", "assd_mm": "ASSD mm", "nsd": "NSD"}
_PICTURE_COLUMNS = {"dice": "Dice", "iou": "IoU", "hd95_px": "HD95 px", "assd_px": "ASSD px"}
_LOG_LINES = 10


def console() -> Console:
    """Users' names are printed as they are, and paths are never broken across lines."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def describe_plan(plan: Plan) -> str:
    ignored = "" if plan.ignore_label is None else f"; id {plan.ignore_label} is ignored"
    return (
        f"Classes: {', '.join(plan.scored_names)}{ignored}. "
        f"Slices: {plan.slice_axis}, {plan.grid_text}. "
        f"Patch: {plan.patch_text}. Intensity: {plan.intensity_text}."
    )


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int, float], None]]:
    """A live bar in a terminal, and a few plain lines in a log."""
    columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
    terminal = console()
    bar = Progress(
        *columns,
        TimeRemainingColumn(),
        TextColumn("left"),
        console=terminal,
        refresh_per_second=2,
        speed_estimate_period=math.inf,  # a slow run reports less often than rich's 30 s
        transient=True,
        disable=not terminal.is_terminal,
    )
    task = bar.add_task("", total=None, visible=False)

    def show(step: int, total: int, loss: float) -> None:
        before = bar.tasks[0].completed
        text = "" if math.isnan(loss) else f"loss {loss:.4f}"
        bar.update(task, completed=step, total=total, description=text, visible=True)
        if bar.disable and text and step * _LOG_LINES // total > before * _LOG_LINES // total:
            left = f", {seconds:.0f} s left" if (seconds := bar.tasks[0].time_remaining) else ""
            print(f"Step {step}/{total}, {text}{left}", flush=True)

    with bar:
        yield show


def print_scores(title: str, scores: SplitScores) -> None:
    table = Table(box=box.SIMPLE_HEAD, title=title, title_justify="left", padding=(0, 1, 0, 0))
    table.add_column("Class", no_wrap=True)
    in_pixels = any("hd95_px" in values for values in scores.per_class.values())
    columns = _PICTURE_COLUMNS if in_pixels else _COLUMNS
    for heading in (*columns.values(), "Missed", "False alarms"):
        table.add_column(heading, justify="right")
    for name, values in scores.per_class.items():
        counts = [f"{values[count]:.0f}" for count in ("misses", "false_alarms")]
        table.add_row(
            name, *(["absent"] if values["dice"] is None else _cells(values, columns) + counts)
        )
    means = {metric: getattr(scores, f"mean_{metric}", None) for metric in columns}
    table.add_row("mean", *_cells(means, columns), style="bold")
    terminal = console()
    terminal.print(table)
    if scores.mean_dice is not None and scores.mean_hd95_mm is None and not in_pixels:
        terminal.print(NO_SPACING)
    if scores.never_predicted:
        terminal.print(f"Never predicted: {', '.join(scores.never_predicted)}.")
    for protocol, values in scores.protocols.items():
        shown = [f"{k.removeprefix('mean_')} {v:.3f}" for k, v in values.items() if v is not None]
        terminal.print(f"Protocol {protocol}: {', '.join(shown)}.")
    errors = [
        f"{side.upper()} {error:.1f}"
        for side in ("lv", "rv")
        if (error := scores.cardiac.get(f"{side}_ef_percent", {}).get("mae")) is not None
    ]
    if errors:
        terminal.print(f"Mean ejection-fraction error, in points: {', '.join(errors)}.")


def print_summary(summary: Summary) -> None:
    terminal = console()
    for split, scores in summary.scores.items():
        patients = len(summary.data.patients[split])
        print_scores(f"{split}: {patients} patients, split {summary.data.split}", scores)
    terminal.print(
        f"{summary.parameters.trainable:,} parameters, {summary.steps:,} steps, "
        f"{summary.train_flops / 1e15:.3g} PFLOP in {summary.train_seconds:.0f} s "
        f"({summary.slices_per_second:.0f} slices/s; {summary.hardware})."
    )
    notes = {
        SYNTHETIC: summary.data.synthetic,
        "data.split=overfit scores the training patients: a debugging aid, not a result.": (
            summary.data.split == "overfit"
        ),
        "The run collapsed: its output is constant. Try more steps, or a lower optim.lr.": (
            summary.status == "collapsed"
        ),
        LEARNED_NOTHING: outcome(summary) == "learned nothing",
        "The run diverged: its loss blew up. Try a lower optim.lr.": summary.status == "diverged",
    }
    for note, applies in notes.items():
        if applies:
            terminal.print(note)


def _cells(values: Mapping[str, float | None], columns: Mapping[str, str]) -> list[str]:
    return [
        "" if (value := values[metric]) is None else f"{value:.{2 if '_' in metric else 4}f}"
        for metric in columns
    ]
