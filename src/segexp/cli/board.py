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
from segexp.studies.states import RunState

if TYPE_CHECKING:
    from segexp.studies.estimate import Cost

_ROWS = 16
_STATES = ("finished", "collapsed", "diverged", "failed", "running", "queued")


@contextmanager
def live_board(runs: Sequence[RunState]) -> Iterator[Callable[[], None]]:
    """A line for each run that ends and, in a terminal, a table of the others."""
    terminal, start = console(), time.monotonic()
    open_runs = [run for run in runs if run.state == "queued"]
    shown = dict.fromkeys(open_runs, ("queued", ""))
    resumed_at: dict[RunState, int] = {}

    def time_left() -> str:
        for run in open_runs:
            if run.steps_done:
                resumed_at.setdefault(run, run.steps_done)
        active = [run for run in open_runs if run.state in ("queued", "running")]
        left = sum(run.job.steps - run.steps_done for run in active)
        done = sum(run.steps_done - first for run, first in resumed_at.items())
        if not (done and left):
            return ""
        return f"; about {duration((time.monotonic() - start) * left / done)} left"

    def refresh() -> None:
        footer = f"{tally(runs)}{time_left()}"
        for run in open_runs:
            if (run.state, run.place) != shown[run]:
                shown[run] = run.state, run.place
                if run.state not in ("queued", "running"):
                    terminal.print(f"{_outcome(run)} [{footer}]")
                elif not terminal.is_terminal:
                    place = f" ({run.place})" if run.place else ""
                    terminal.print(f"{run.name}: {run.state}{place}.")
        if terminal.is_terminal:
            live.update(Group(_table(open_runs), footer))

    with Live(console=terminal, refresh_per_second=2, transient=True) as live:
        yield refresh


def tally(runs: Sequence[RunState]) -> str:
    counts = Counter[str](run.state for run in runs)
    return ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state])


def print_round(runs: Sequence[RunState], how: str) -> None:
    done = sum(run.state != "queued" for run in runs)
    is_tuning = all(run.job.spec.data.inner_split for run in runs)
    console().print(
        f"{'Tuning runs' if is_tuning else 'Runs'}: {len(runs)}"
        + f", {done} done already" * bool(done)
        + f"; {how}." * (done < len(runs))
        + "." * (done == len(runs))
    )


def print_ending(runs: Sequence[RunState]) -> None:
    terminal = console()
    terminal.print(f"Runs: {tally(runs)}.")
    failed = [run for run in runs if run.state == "failed"]
    for run in failed:
        terminal.print(_outcome(run) + (f"\n  Log: {run.log}" if run.log else ""))
    if failed:
        terminal.print("The same command continues the failed runs.")


def print_dry_run(runs: Sequence[RunState], costs: Mapping[RunState, Cost], at_once: int) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("Variant", overflow="fold")
    for heading in ("Fold", "Seed", "Parameters", "Steps", "PFLOP", "Time"):
        table.add_column(heading, justify="right", no_wrap=True)
    seconds, flops = [], 0.0
    for run in runs:
        job, cost = run.job, costs[run]
        if run.state == "queued":
            seconds.append(job.steps * cost.seconds_per_step * job.spec.trainer.devices)
            flops += job.steps * cost.flops_per_step
        table.add_row(
            *map(str, (job.variant, job.spec.data.fold, job.spec.seed)),
            *(f"{count:,}" for count in (cost.parameters, job.steps)),
            f"{job.steps * cost.flops_per_step / 1e15:.3g}",
            duration(job.steps * cost.seconds_per_step) if run.state == "queued" else run.state,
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


def _outcome(run: RunState) -> str:
    if run.state == "failed":
        return f"{run.name}: failed. {run.error}"
    return f"{run.name}: {run.state}" + ("." if run.dice is None else f", Dice {run.dice:.4f}.")


def _table(runs: Sequence[RunState]) -> Table:
    table = Table("Run", "State", "On", "Step", box=box.SIMPLE_HEAD, show_edge=False)
    rows = [run for state in ("running", "queued") for run in runs if run.state == state]
    for run in rows[:_ROWS]:
        step = f"{run.steps_done}/{run.job.steps}" if run.steps_done else ""
        table.add_row(run.name, run.state, run.place, step)
    return table
