"""`study.json`: what earlier commands have left in a study's folder, and what counts now."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from segexp.errors import UserError
from segexp.records.folders import RunFolder, folder_name, run_folders
from segexp.records.formats import NewerFormat, PlannedRun, StudyRecord, Summary, read_record
from segexp.reporting.study import STUDY_FILE
from segexp.runs.job import Job
from segexp.specs.base import AxisValue
from segexp.studies.cells import Cell
from segexp.studies.grid import Grid
from segexp.typed_files import read_yaml

BUDGET_AXIS = "budget"

Axes = dict[str, AxisValue]


class Slot(NamedTuple):
    """A run's place in a study, which a rerun after an edit takes over."""

    variant: str
    budget: float
    fold: AxisValue
    seed: AxisValue

    @staticmethod
    def of(run: PlannedRun) -> Slot:
        return Slot(run.variant, run.budget, run.fold, run.seed)

    @property
    def label(self) -> str:
        """Each budget has its own folder, so that a variant's folder stays one ensemble."""
        return self.variant + f",{BUDGET_AXIS}={self.budget:g}" * (self.budget != 1)

    @property
    def turn(self) -> tuple[AxisValue, str, float]:
        return self.seed, str(self.fold), -self.budget


@dataclass(frozen=True)
class Earlier:
    study: Path
    record: StudyRecord  # blank where there is none
    damage: str  # what is wrong with `study.json`, if anything
    variants: dict[str, Axes]  # all that have been part of the study, counted now or not
    repeats: Mapping[
        str, Set[tuple[AxisValue, int]]
    ]  # the folds and seeds in each variant's folder

    def slots(self, variant: str, budgets: Iterable[float]) -> list[Slot]:
        """Those that have a folder, of whatever age."""
        slots = [
            Slot(variant, budget, *repeat)
            for budget in budgets
            for repeat in self.repeats.get(folder_name(Slot(variant, budget, 0, 0).label), ())
        ]
        return sorted(slots, key=lambda slot: slot.turn)

    def summary(self, run: PlannedRun) -> Summary | None:
        with suppress(UserError):
            return RunFolder(self.study / run.folder).read_summary()
        return None


class _Labels(BaseModel):
    """Both a run's config and its summary have these."""

    variant: str
    axes: Axes


def read_earlier(study: Path) -> Earlier:
    """Without a sound `study.json`, the runs themselves say which variants there were."""
    blank = StudyRecord(commands=[], baseline="", variants={}, runs=[])
    record, damage = blank, ""
    try:
        record = read_record(study / STUDY_FILE, StudyRecord)
    except NewerFormat:
        raise
    except UserError as error:
        damage = str(error) if (study / STUDY_FILE).exists() else ""

    by_variant = defaultdict(list)
    for folder in run_folders(study):
        if folder.has_plain_name:
            by_variant[folder.path.parent.name].append(folder)
    variants = dict(record.variants)
    uncounted = by_variant.keys() - set(map(folder_name, variants))
    for labels in filter(None, (_labels(by_variant[name]) for name in sorted(uncounted))):
        if BUDGET_AXIS not in labels.axes and (
            record is blank or labels.variant in record.overrides
        ):
            variants.setdefault(labels.variant, labels.axes)
    repeats = {name: {(f.fold, f.seed) for f in folders} for name, folders in by_variant.items()}
    return Earlier(study, record, damage, variants, repeats)


def study_record(
    grid: Grid,
    earlier: Earlier,
    jobs: Mapping[Slot, Job],
    cells: Mapping[str, Cell],
    command: str,
    *,
    adds: bool,  # runs of earlier commands are among the jobs
) -> StudyRecord:
    before = earlier.record
    listed = [name for name in (*before.variants, *cells) if name in cells]
    variants = {name: cells[name].variant.axes for name in listed}
    baselines = (grid.baseline_among(variants), before.baseline, listed[0])
    asking = grid.sweep if grid.files else before
    commands = [one for one in before.commands if adds and one != command]
    return StudyRecord(
        question=asking.question,
        margin=grid.sweep.margin if "margin" in grid.sweep.model_fields_set else asking.margin,
        commands=[*commands, command],
        baseline=next(name for name in baselines if name in variants),
        variants=variants,
        runs=[_planned(slot, jobs[slot]) for slot in sorted(jobs, key=lambda slot: slot.turn)],
        overrides=before.overrides | {name: cells[name].variant.axis_lines for name in variants},
        scoring={s.variant: job.spec.scoring.model_dump(mode="json") for s, job in jobs.items()},
    )


def _planned(slot: Slot, job: Job) -> PlannedRun:
    folder = job.folder.path.relative_to(job.folder.study).as_posix()
    return PlannedRun.model_validate(slot._asdict() | {"folder": folder})


def _labels(folders: Iterable[RunFolder]) -> _Labels | None:
    for folder in folders:
        for file in (folder.config, folder.summary):
            with suppress(UserError, ValidationError):
                labels = _Labels.model_validate(read_yaml(file))
                if folder_name(labels.variant) == folder.path.parent.name:
                    return labels
    return None
