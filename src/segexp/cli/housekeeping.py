"""`status` and `clean` in the terminal. Imports no torch, and `status` no numpy either."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

from segexp.errors import Problems, UserError
from segexp.specs.housekeeping import CleanSpec, StatusSpec
from segexp.studies.housekeeping.cleaning import (
    Leftover,
    SupersededRuns,
    cache_entries,
    half_removed,
)
from segexp.studies.housekeeping.disk import find_studies, find_study, size_bytes
from segexp.studies.housekeeping.status import Cluster, RunStatus, State, StudyStatus, study_status

_DAY_SECONDS = 86_400


def print_status(spec: StatusSpec) -> None:
    output_dir = Path(spec.output_dir).expanduser()
    if spec.study:
        _print_study(study_status(find_study(spec.study, output_dir), Cluster()))
    elif studies := _studies_in(spec):
        _print_studies(studies)
    else:
        print(f"No studies in {output_dir}. To look elsewhere, give output_dir=FOLDER.")


def clean(spec: CleanSpec) -> None:
    problems: list[str] = []
    cutoff = time.time() - spec.unused_days * _DAY_SECONDS
    found = [
        one for one in _leftovers(spec, problems) if not spec.unused_days or one.last_used < cutoff
    ]
    rows, freed_bytes, count = [], 0, 0
    for one in found:
        obstacle = one.obstacle
        if spec.remove and not obstacle:
            try:
                obstacle = one.remove()
            except UserError as error:
                problems.append(str(error))
                obstacle = "cannot be removed"
        if not obstacle:
            freed_bytes, count = freed_bytes + one.size_bytes, count + 1
        fate = f"stays: {obstacle}" if obstacle else "removed" if spec.remove else "can go"
        used = _age(one.last_used) if one.last_used else ""
        rows.append([one.kind, one.dataset, _size(one.size_bytes), used, fate, str(one.path)])
    if rows:
        _print_table(["What", "Dataset", "Size", "Last used", "Fate", "Folder"], rows)
    if not count:
        print("Nothing to remove.")
    elif spec.remove:
        print(f"Removed {count} of {len(found)}, and freed {_size(freed_bytes)}.")
    else:
        print(f"{count} of {len(found)} can go, which frees {_size(freed_bytes)}. Add remove=true.")
    if problems:
        raise Problems(problems)


def _studies_in(spec: StatusSpec) -> list[Path]:
    """A folder that was named must exist; the default one need not."""
    output_dir = Path(spec.output_dir).expanduser()
    return find_studies(output_dir) if output_dir.exists() or "output_dir" in spec.changed() else []


def _leftovers(spec: CleanSpec, problems: list[str]) -> Iterator[Leftover]:
    if spec.only != "cache":
        if spec.study:
            studies = [find_study(spec.study, Path(spec.output_dir).expanduser())]
            superseded = SupersededRuns(find_studies(studies[0].resolve().parent))
        else:
            studies = _studies_in(spec)
            superseded = SupersededRuns(studies)
        for study in studies:
            try:
                yield from superseded.of(study)
            except UserError as error:  # then nobody knows what it counts, so all of it stays
                problems.append(str(error))
        yield from half_removed(studies)
    if spec.only != "runs" and not spec.study:
        from segexp.data.survey import cache_folder

        yield from cache_entries(cache_folder())
        yield from half_removed([cache_folder()])


def _print_studies(studies: Sequence[Path]) -> None:
    cluster, rows = Cluster(), []
    for path in studies:
        size = _size(size_bytes(path))
        try:
            status = study_status(path, cluster)
        except UserError as error:
            rows.append((0.0, [path.name, "unknown", "", size, str(error)]))
        else:
            row = [path.name, _counts(status.runs), _age(status.last_activity), size, status.answer]
            rows.append((status.last_activity, row))
    newest_first = [row for _, row in sorted(rows, reverse=True)]
    _print_table(["Study", "Runs", "Last active", "Size", "Answer"], newest_first)


def _print_study(status: StudyStatus) -> None:
    shown = [run for run in status.runs if not (run.is_tuning and run.state == "done")]
    rows = [
        [
            run.name,
            run.state,
            " of ".join(f"{steps:,}" for steps in (run.step, run.total_steps) if steps is not None),
            _duration(run.seconds_left) if run.seconds_left else "",
            "" if run.dice is None else f"{run.dice:.3f}",
            run.detail,
        ]
        for run in shown
    ]
    _print_table(["Run", "State", "Step", "Time left", "Dice", ""], rows)
    summary = f"{status.path}: {_counts(status.runs)}."
    if tuned := len(status.runs) - len(shown):
        summary += f" Of those that are done, {tuned} chose learning rates."
    if left := status.seconds_left:
        summary += f" About {_duration(left)} of training is left for these runs."
    print(summary)
    states = {run.state for run in status.runs}
    is_unfinished = not all(run.is_final for run in status.runs)
    if is_unfinished and not states & {"running", "queued"}:
        print("Nothing is running. The same command goes on from where each run stopped.")
    if status.uncounted:
        print(f"Run folders that do not count: {status.uncounted}. See `segexp clean`.")
    if status.answer:
        print(status.answer)


def _counts(runs: Iterable[RunStatus]) -> str:
    counts = Counter(run.state for run in runs)
    return ", ".join(f"{counts[s]} {s}" for s in get_args(State) if counts[s]) or "no runs yet"


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A row stays on one line however narrow the terminal, so that `grep` finds all of it."""
    lines = [[" ".join(cell.split()) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths, strict=True)).rstrip())
    print()


def _size(count_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count_bytes < 999.5:
            return f"{count_bytes:.3g} {unit}"
        count_bytes /= 1000
    return f"{count_bytes:.1f} TB"


def _duration(seconds: float) -> str:
    for unit, length in (("days", _DAY_SECONDS), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"


def _age(moment: float) -> str:
    return f"{_duration(time.time() - moment)} ago"
