"""What a study shows in the terminal."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rich import box
from rich.console import Group
from rich.live import Live
from rich.table import Table

from segexp.cli.display import console
from segexp.studies.tasks import Task

if TYPE_CHECKING:
    from segexp.studies.estimate import Cost

_ROWS = 16
_STATES = ("finished", "collapsed", "diverged", "failed", "running", "queued")


@contextmanager
def live_board(tasks: Sequence[Task]) -> Iterator[Callable[[], None]]:
    """A line for each run that ends and, in a terminal, a table of the others."""
    terminal, start = console(), time.monotonic()
    open_tasks = [task for task in tasks if task.state == "queued"]
    shown = dict.fromkeys(open_tasks, ("queued", ""))
    resumed_at: dict[Task, int] = {}

    def time_left() -> str:
        for task in open_tasks:
            if task.steps_done:
                resumed_at.setdefault(task, task.steps_done)
        active = [task for task in open_tasks if task.state in ("queued", "running")]
        left = sum(task.job.steps - task.steps_done for task in active)
        done = sum(task.steps_done - first for task, first in resumed_at.items())
        if not (done and left):
            return ""
        return f"; about {duration((time.monotonic() - start) * left / done)} left"

    def refresh() -> None:
        footer = f"{tally(tasks)}{time_left()}"
        for task in open_tasks:
            if (task.state, task.place) != shown[task]:
                shown[task] = task.state, task.place
                if task.state not in ("queued", "running"):
                    terminal.print(f"{_outcome(task)} [{footer}]")
                elif not terminal.is_terminal:
                    terminal.print(f"{task.name}: {task.state} ({task.place}).")
        if terminal.is_terminal:
            live.update(Group(_table(open_tasks), footer))

    with Live(console=terminal, refresh_per_second=2, transient=True) as live:
        yield refresh


def tally(tasks: Sequence[Task]) -> str:
    counts = Counter[str](task.state for task in tasks)
    return ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state])


def print_ending(tasks: Sequence[Task]) -> None:
    terminal = console()
    terminal.print(f"Runs: {tally(tasks)}.")
    failed = [task for task in tasks if task.state == "failed"]
    for task in failed:
        terminal.print(_outcome(task) + (f"\n  Log: {task.log}" if task.log else ""))
    if failed:
        terminal.print("The same command continues the failed runs.")


def print_dry_run(tasks: Sequence[Task], costs: Mapping[str, "Cost"], at_once: int) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("Variant", overflow="fold")
    for heading in ("Fold", "Seed", "Parameters", "Steps", "PFLOP", "Time"):
        table.add_column(heading, justify="right", no_wrap=True)
    seconds, flops = [], 0.0
    for task in tasks:
        job, cost = task.job, costs[task.job.variant]
        if task.state == "queued":
            seconds.append(job.steps * cost.seconds_per_step * job.spec.trainer.devices)
            flops += job.steps * cost.flops_per_step
        table.add_row(
            *map(str, (job.variant, job.spec.data.fold, job.spec.seed)),
            *(f"{count:,}" for count in (cost.parameters, job.steps)),
            f"{job.steps * cost.flops_per_step / 1e15:.3g}",
            duration(job.steps * cost.seconds_per_step) if task.state == "queued" else task.state,
        )
    terminal = console()
    terminal.print(table, soft_wrap=False)
    terminal.print(
        f"{len(seconds)} to train, {flops / 1e15:.3g} PFLOP: roughly "
        f"{duration(sum(seconds) / min(at_once, len(seconds) or 1))} on this machine, going by "
        "the networks' forward and backward passes. Nothing was started."
    )


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _outcome(task: Task) -> str:
    if task.state == "failed":
        return f"{task.name}: failed. {task.error}"
    return f"{task.name}: {task.state}" + ("." if task.dice is None else f", Dice {task.dice:.4f}.")


def _table(tasks: Sequence[Task]) -> Table:
    table = Table("Run", "State", "On", "Step", box=box.SIMPLE_HEAD, show_edge=False)
    rows = [task for state in ("running", "queued") for task in tasks if task.state == state]
    for task in rows[:_ROWS]:
        step = f"{task.steps_done}/{task.job.steps}" if task.steps_done else ""
        table.add_row(task.name, task.state, task.place, step)
    return table
