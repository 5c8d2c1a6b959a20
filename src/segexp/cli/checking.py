"""`check` on the command line: what a dataset holds, as training would see it. Imports no torch."""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from rich import box
from rich.table import Table

from segexp.cli.compose import configure
from segexp.cli.display import NO_SPACING, console, describe_plan
from segexp.cli.verb import parse_options
from segexp.data.dataset import Dataset, inspect_dataset
from segexp.data.splits import Split, listing
from segexp.errors import Problems, UserError
from segexp.records.folders import folder_name
from segexp.reporting.inventory import draw_contact_sheet, write_inventory
from segexp.specs.check import CheckSpec
from segexp.specs.data import Plan


def check_from_arguments(arguments: Sequence[str]) -> None:
    config_dir, rest = _without_config_dir(arguments)
    own = [a for a in rest if a.partition("=")[0] in CheckSpec.model_fields.keys() - {"data"}]
    options = parse_options(CheckSpec, own)
    spec = configure(*(a for a in rest if a not in own), config_dir=config_dir)
    dataset, split, plan = inspect_dataset(spec.data)
    reader, terminal = dataset.reader, console()
    if split and spec.test:
        with reader.noting_problems():
            dataset.require("test")

    terminal.print(*_describe_scans(dataset), sep="\n")
    classes = plan.classes if plan else reader.label_names or {}
    terminal.print(_class_table(dataset, classes))
    if split:
        terminal.print(_describe_split(dataset, split))
    if plan:
        terminal.print(describe_plan(plan))
    for note in _notes(dataset, split, plan):
        terminal.print(f"Note: {note}")

    default = Path(spec.output_dir) / folder_name(f"check-{spec.data.name}")
    folder = Path(options.output or default).expanduser()
    with reader.noting_problems():
        write_inventory(folder / "scans.csv", dataset, classes, split)
        terminal.print(f"Every scan: {folder / 'scans.csv'}")
        if options.tiles and classes:
            draw_contact_sheet(folder / "contact_sheet.png", dataset, classes, plan, options.tiles)
            terminal.print(f"Contact sheet: {folder / 'contact_sheet.png'}")
    if reader.problems:
        raise Problems(reader.problems)
    terminal.print("No problems found.")


def _without_config_dir(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--config-dir", "-cd")
    try:
        flags, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}.") from None
    return flags.config_dir, rest


def _describe_scans(dataset: Dataset) -> Iterator[str]:
    reader, surveys = dataset.reader, list(dataset.surveys.values())
    patients = {case.patient: case.group for case in dataset.surveys}
    kind = " (synthetic)" if reader.plan_facts.get("synthetic") else ""
    unreadable = f", and {len(dataset.unreadable)} unreadable" if dataset.unreadable else ""
    counts = f"Cases: {len(surveys)}{unreadable}. Patients: {len(patients)}."
    yield f"Data: {reader.spec.name}{kind}. {counts}"
    if groups := Counter(group for group in patients.values() if group):
        yield f"Groups: {', '.join(f'{count} {group}' for group, count in sorted(groups.items()))}."
    yield "Sizes are median (least to most), from foot to head x front to back x right to left."
    yield f"Shape: {' x '.join(map(_spread, zip(*(s.shape for s in surveys), strict=True)))}"
    if spacings := [survey.spacing_mm for survey in surveys if survey.spacing_mm]:
        yield f"Spacing, mm: {' x '.join(map(_spread, zip(*spacings, strict=True)))}"
    for channel, ranges in enumerate(zip(*(s.ranges for s in surveys), strict=False)):
        lowest, highest = map(_spread, zip(*ranges, strict=True))
        yield f"Channel {channel}: lowest value {lowest}, highest {highest}"


def _class_table(dataset: Dataset, classes: dict[int, str]) -> Table:
    surveys = dataset.surveys.values()
    in_ml = all(survey.spacing_mm for survey in surveys)
    table = Table("Id", "Class", "Cases", "Volume, mL" if in_ml else "Voxels", box=box.SIMPLE_HEAD)
    for label, name in classes.items():
        sizes = [
            survey.labels[label].voxels * ((survey.voxel_ml or 1) if in_ml else 1)
            for survey in surveys
            if label in survey.labels
        ]
        table.add_row(str(label), name, str(len(sizes)), _spread(sizes) if sizes else "absent")
    return table


def _describe_split(dataset: Dataset, split: Split) -> str:
    sizes = [
        f"{name} {len(patients)} ({len(dataset.cases(name))})"
        for name, patients in split.patients.items()
    ]
    fold = dataset.reader.spec.fold
    return f"Split {split.name}, fold {fold}, in patients (cases): {', '.join(sizes)}."


def _notes(dataset: Dataset, split: Split | None, plan: Plan | None) -> Iterator[str]:
    """What does not stop a run, but may surprise."""
    surveys = dataset.surveys
    if not all(survey.spacing_mm for survey in surveys.values()):
        yield NO_SPACING
    if plan and plan.headerless_axes:
        yield f"Slices, rows and columns of these files run towards {plan.headerless_axes}."
    if plan and not plan.oriented:
        yield "Left and right are unknown in these files, so their runs cannot segment NIfTI scans."
    if empty := [case.name for case, survey in surveys.items() if not survey.labels]:
        yield f"Nothing is labelled in {listing(empty)}."
    copies = Counter(survey.image_digest for survey in surveys.values())
    if copied := [case.name for case, s in surveys.items() if copies[s.image_digest] > 1]:
        yield f"Each of these has the same image as another: {listing(copied)}."
    if split and split.absent_test:
        yield f"test=true needs patients that are not here: {listing(split.absent_test)}."
    if split and plan:
        trained = {label for case in dataset.cases("train") for label in surveys[case].labels}
        if unseen := [name for label, name in plan.classes.items() if label not in trained]:
            yield f"No training case has {listing(unseen)}."


def _spread(values: Iterable[float]) -> str:
    least, median, most = (
        f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
        for value in np.quantile(list(values), (0, 0.5, 1))
    )
    return median if least == most else f"{median} ({least} to {most})"
