"""`check` on the command line: what a dataset holds, as training would see it. Imports no torch."""

import argparse
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from rich import box
from rich.table import Table

from segexp.cli.compose import configure
from segexp.cli.display import NO_SPACING, console, describe_plan
from segexp.cli.verb import parse_options
from segexp.data.dataset import Dataset, inspect_dataset
from segexp.data.labels import LabelScheme
from segexp.data.planning.components import Postprocessing
from segexp.data.planning.plan import LEAST_CEILING
from segexp.data.splits import Split, listing
from segexp.errors import Problems, UserError
from segexp.records.folders import folder_name
from segexp.records.ownership import Output
from segexp.reporting.inventory import draw_contact_sheet, write_inventory
from segexp.specs.check import CheckSpec
from segexp.specs.data import Plan

_SHEET = "contact_sheet.png"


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
    scheme = LabelScheme.of(plan) if plan else dataset.description.labels
    ceilings: dict[str, float] = {}
    if plan and not reader.problems:
        ceilings = dataset.labels_of("train").ceilings(plan)
    terminal.print(_class_table(dataset, scheme, ceilings))
    if ceilings:
        terminal.print("Ceiling: the Dice of training labels taken to the plan's grid and back.")
    if split:
        terminal.print(_describe_split(dataset, split))
    if plan:
        terminal.print(describe_plan(plan))
    for note in (*dataset.notes, *_notes(dataset, split, plan), *_low_ceilings(ceilings)):
        terminal.print(f"Note: {note}")

    default = Path(spec.output_dir) / folder_name(f"check-{dataset.name}")
    with reader.noting_problems():
        _write_files(Path(options.output or default).expanduser(), options, dataset, split, plan)
    if reader.problems:
        raise Problems(reader.problems)
    terminal.print("No problems found.")


def _write_files(
    folder: Path, options: CheckSpec, dataset: Dataset, split: Split | None, plan: Plan | None
) -> None:
    classes = plan.classes if plan else dataset.description.labels.classes
    output = Output(folder, "scans.csv", is_default=not options.output, overwrite=options.overwrite)
    lines = [f"Every scan: {folder / 'scans.csv'}"]
    with output.draft() as draft:
        write_inventory(draft / "scans.csv", dataset, classes, split)
        if options.tiles and classes:
            with dataset.reader.noting_problems():  # the table outlives a scan that fails here
                draw_contact_sheet(draft / _SHEET, dataset, classes, plan, options.tiles)
                lines.append(f"Contact sheet: {folder / _SHEET}")
    console().print(*lines, sep="\n")


def _without_config_dir(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--config-dir", "-cd")
    try:
        flags, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}.") from None
    return flags.config_dir, rest


def _describe_scans(dataset: Dataset) -> Iterator[str]:
    surveys = list(dataset.surveys.values())
    patients = {case.patient: case.group for case in dataset.surveys}
    kind = " (synthetic)" if dataset.description.synthetic else ""
    unreadable = f", and {len(dataset.unreadable)} unreadable" if dataset.unreadable else ""
    counts = f"Cases: {len(surveys)}{unreadable}. Patients: {len(patients)}."
    yield f"Data: {dataset.name}{kind}. {counts}"
    yield _describe_grouping(dataset)
    if groups := Counter(group for group in patients.values() if group):
        yield f"Groups: {', '.join(f'{count} {group}' for group, count in sorted(groups.items()))}."
    order = "from foot to head x front to back x right to left"
    if not all(survey.spacing_mm for survey in surveys):
        order = "as slices x rows x columns"
    yield f"Sizes are median (least to most), {order}."
    yield f"Shape: {' x '.join(map(_spread, zip(*(s.shape for s in surveys), strict=True)))}"
    if spacings := [survey.spacing_mm for survey in surveys if survey.spacing_mm]:
        yield f"Spacing, mm: {' x '.join(map(_spread, zip(*spacings, strict=True)))}"
    for channel, bulks in enumerate(zip(*(s.bulks for s in surveys), strict=False)):
        low, _, high = map(_spread, zip(*bulks, strict=True))
        yield f"Channel {channel}, spikes and padding apart: lowest value {low}, highest {high}"
    if ignored := sum(survey.ignored_voxels for survey in surveys):
        share = ignored / sum(math.prod(survey.shape) for survey in surveys)
        yield f"Ignored, as id {dataset.description.labels.ignore}: {share:.1%} of all voxels."


def _describe_grouping(dataset: Dataset) -> str:
    cases_of = defaultdict(list)
    for case in dataset.surveys:
        cases_of[case.patient].append(case.name)
    grouped = [f"{p} ({listing(names, most=4)})" for p, names in cases_of.items() if len(names) > 1]
    if grouped:
        return f"Patients with several cases, which stay on one side: {listing(grouped, most=3)}."
    hint = " If some share one, set data.patient_pattern." if dataset.spec.name == "folder" else ""
    return f"Each case counts as a patient of its own.{hint}"


def _class_table(dataset: Dataset, scheme: LabelScheme, ceilings: dict[str, float]) -> Table:
    surveys = dataset.surveys.values()
    in_ml = all(survey.spacing_mm for survey in surveys)
    headings = ["Id", "Region" if scheme.regions else "Class", "Cases"]
    count = "Pixels" if dataset.is_pictures else "Voxels"
    table = Table(*headings, "Volume, mL" if in_ml else count, box=box.SIMPLE_HEAD)
    if ceilings:
        table.add_column("Ceiling")
    for ids, name in scheme.scored.items():
        sizes = [
            voxels * ((survey.voxel_ml or 1) if in_ml else 1)
            for survey in surveys
            if (voxels := sum(survey.labels[i].voxels for i in ids if i in survey.labels))
        ]
        cells = ["+".join(map(str, ids)), name, str(len(sizes))]
        cells.append(_spread(sizes) if sizes else "absent")
        table.add_row(*cells, *([f"{ceilings[name]:.3f}"] if name in ceilings else []))
    return table


def _describe_split(dataset: Dataset, split: Split) -> str:
    sizes = [
        f"{name} {len(patients)} ({len(dataset.cases(name))})"
        for name, patients in split.patients.items()
    ]
    fold = dataset.spec.fold
    return f"Split {split.name}, fold {fold}, in patients (cases): {', '.join(sizes)}."


def _notes(dataset: Dataset, split: Split | None, plan: Plan | None) -> Iterator[str]:
    """What does not stop a run, but may surprise."""
    surveys = dataset.surveys
    if dataset.is_pictures:
        yield "Pictures hold no spacing, so distances are in pixels."
    elif not all(survey.spacing_mm for survey in surveys.values()):
        yield NO_SPACING
    if plan and not plan.oriented and not dataset.is_pictures:
        yield "These files' orientation is unknown, so their runs cannot segment NIfTI scans."
    if plan:
        yield f"Post-processing: {Postprocessing.of([plan], None).describe() or 'none.'}"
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


def _low_ceilings(ceilings: dict[str, float]) -> Iterator[str]:
    if low := [name for name, dice in ceilings.items() if dice < LEAST_CEILING]:
        yield f"Too little of {listing(low)} survives this data.spacing_mm, resize or crop."


def _spread(values: Iterable[float]) -> str:
    least, median, most = (
        f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
        for value in np.quantile(list(values), (0, 0.5, 1))
    )
    return median if least == most else f"{median} ({least} to {most})"
