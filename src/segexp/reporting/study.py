"""Which runs of a study folder count, and what became of the others. Imports nothing heavy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from segexp.errors import UserError
from segexp.records.damage import damaged_tables
from segexp.records.folders import (
    RunFolder,
    folder_name,
    name_of_folder,
    oldest_first,
    run_folders,
    study_folder,
)
from segexp.records.formats import NewerFormat, PlannedRun, StudyRecord, Summary, read_record
from segexp.reporting.comparability import hidden_settings, require_comparable
from segexp.specs.base import AxisValue

STUDY_FILE = "study.json"

UNFINISHED = "crashed or running"
MISSING = "missing"
DAMAGED = "damaged"
SUPERSEDED = "superseded"
DUPLICATE = "duplicate"
UNPLANNED = "not in the sweep"

_NOTES_ON_DAMAGE = 5


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    summary: Summary


@dataclass(frozen=True)
class AbsentRun:
    """A run that gives no scores. Its `folder` is relative to the study."""

    variant: str
    state: str
    folder: str
    budget: float = 1.0
    damage: str = ""


@dataclass(frozen=True)
class Study:
    runs: list[Run]  # `load_study` gives at least one
    variants: dict[str, dict[str, AxisValue]]  # name to axis values, in the order listed
    absent: list[AbsentRun] = field(default_factory=list)
    record: StudyRecord | None = None

    @property
    def name(self) -> str:
        return self.runs[0].summary.study

    @property
    def classes(self) -> list[str]:
        return self.runs[0].summary.data.classes

    @property
    def axes(self) -> list[str]:
        """The axes along which variants differ."""
        settings = self.variants.values()
        names = dict.fromkeys(name for axes in settings for name in axes)
        return [name for name in names if len({axes.get(name) for axes in settings}) > 1]

    @property
    def pending(self) -> list[AbsentRun]:
        return [run for run in self.absent if run.state in (UNFINISHED, MISSING, DAMAGED)]

    @property
    def notes(self) -> list[str]:
        """What a reader must be told about the runs that are left out."""
        damage = [run.damage for run in self.absent if run.damage][:_NOTES_ON_DAMAGE]
        return [f"{one} Its run is left out until its command is repeated." for one in damage]


def study_path(given: str) -> Path:
    """A folder, or else the name that `train` was given, if it wrote to the usual place."""
    path, named = Path(given).expanduser(), study_folder("outputs", given)
    return named if named.is_dir() and not path.is_dir() else path


def load_study(path: Path, split: str = "val") -> Study:
    """The runs that count. They differ only in what their axes say, or this raises."""
    study = read_study(path)
    if not study.runs:
        layout = "A study's runs lie in VARIANT/foldK-seedN-KEY, and each writes summary.json."
        raise UserError(f"{path} has no finished run. {' '.join(study.notes) or layout}")
    runs = {run.folder.path: run.summary for run in study.runs}
    require_comparable(runs, split, study.record)
    return study if study.record else _with_hidden_settings(study)


def read_study(path: Path) -> Study:
    """As the folder stands: perhaps with no finished run, or with runs that are not comparable."""
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Give study=OUTPUT_DIR/STUDY_NAME.")
    if not (path / STUDY_FILE).exists():
        return _of_single_runs(path)
    try:
        record = read_record(path / STUDY_FILE, StudyRecord)
    except NewerFormat:
        raise
    except UserError as error:
        raise UserError(f"{error} Repeat the study's command, which makes it again.") from None
    return planned_study(path, record)


def planned_study(path: Path, record: StudyRecord) -> Study:
    """The record says which run is which, whatever a summary copied from elsewhere calls itself."""
    current = {RunFolder(path / run.folder): run for run in record.runs}
    runs, absent = [], []
    for folder, planned in current.items():
        summary, damage = _read_run(folder)
        if summary:
            runs.append(Run(folder, _as_planned(summary, planned, record)))
        else:
            state = DAMAGED if damage else UNFINISHED if folder.path.is_dir() else MISSING
            absent.append(AbsentRun(planned.variant, state, planned.folder, planned.budget, damage))
    variants = _variants(runs, record.variants)
    slots = set(map(_slot, current))
    absent += [
        _absent(folder, SUPERSEDED if _slot(folder) in slots else UNPLANNED, variants)
        for folder in run_folders(path)
        if folder not in current
    ]
    return Study(_named_after(path, runs), variants, absent, record)


def _as_planned(summary: Summary, planned: PlannedRun, record: StudyRecord) -> Summary:
    axes = record.variants.get(planned.variant, summary.axes)
    return summary.model_copy(
        update={"variant": planned.variant, "axes": axes, "budget": planned.budget}
    )


def _of_single_runs(path: Path) -> Study:
    """The newest version of each variant, fold and seed, wherever copies of it lie."""
    found = {folder: _read_run(folder) for folder in oldest_first(run_folders(path))}
    versions: dict[tuple[str, str], list[RunFolder]] = {}
    for folder, (summary, _) in found.items():
        slot = (folder_name(summary.variant), _repeat(summary)) if summary else _slot(folder)
        versions.setdefault(slot, []).append(folder)

    runs, seen = [], set()
    states: dict[RunFolder, str] = {}
    for slot, folders in versions.items():
        copies = [folder for folder in folders if folder.key == folders[-1].key]
        newest = next((folder for folder in copies if _slot(folder) == slot), folders[-1])
        states |= {f: DUPLICATE if f in copies else SUPERSEDED for f in folders if f != newest}
        summary, damage = found[newest]
        if summary is None:
            states[newest] = DAMAGED if damage else UNFINISHED
        elif summary.fingerprint and _identity(summary) in seen:  # under another variant's name
            states[newest] = DUPLICATE
        else:
            runs.append(Run(newest, summary))
            seen.add(_identity(summary))
    variants = _variants(runs, {})
    absent = [
        replace(_absent(folder, state, variants), damage=found[folder][1] * (state == DAMAGED))
        for folder, state in states.items()
    ]
    return Study(_named_after(path, runs), variants, absent)


def _read_run(folder: RunFolder) -> tuple[Summary | None, str]:
    """Its summary if its scores are whole, and otherwise what is damaged, if anything."""
    if not folder.summary.exists():
        return None, ""
    try:
        summary = folder.read_summary()
    except NewerFormat:
        raise
    except UserError as error:
        return None, str(error)
    damage = " ".join(damaged_tables(folder, summary))
    return None if damage else summary, damage


def _with_hidden_settings(study: Study) -> Study:
    """Put into the variants' names whatever differs between them and no axis shows."""
    from segexp.specs.naming import variant_name  # it imports Hydra, which `status` can do without

    hidden = hidden_settings([run.summary for run in study.runs])
    names = {name: f"{name},{variant_name(settings)}" for name, settings in hidden.items()}
    variants = {
        names.get(name, name): axes | hidden.get(name, {}) for name, axes in study.variants.items()
    }

    def renamed(run: Run) -> Run:
        name = names.get(run.summary.variant, run.summary.variant)
        return _relabelled(run, variant=name, axes=variants[name])

    absent = [replace(run, variant=names.get(run.variant, run.variant)) for run in study.absent]
    return Study(list(map(renamed, study.runs)), variants, absent)


def _named_after(path: Path, runs: Sequence[Run]) -> list[Run]:
    """A run that was copied here still names the study that it came from."""
    names = [run.summary.study for run in runs]
    own = [name for name in names if folder_name(name) == path.resolve().name] or names
    return [_relabelled(run, study=own[0]) for run in runs]


def _relabelled(run: Run, **labels: Any) -> Run:
    return Run(run.folder, run.summary.model_copy(update=labels))


def _variants(
    runs: Iterable[Run], listed: dict[str, dict[str, AxisValue]]
) -> dict[str, dict[str, AxisValue]]:
    variants = dict(listed)
    for run in runs:
        variants.setdefault(run.summary.variant, run.summary.axes)
    return variants


def _identity(summary: Summary) -> tuple[str, str, str]:
    return _repeat(summary), summary.key, str(summary.scoring.get("options"))


def _repeat(summary: Summary) -> str:
    return f"fold{summary.fold}-seed{summary.seed}"


def _slot(folder: RunFolder) -> tuple[str, str]:
    return folder.path.parent.name, folder.repeat


def _absent(folder: RunFolder, state: str, variants: dict[str, dict[str, AxisValue]]) -> AbsentRun:
    parent = folder.path.parent.name
    known = (name for name in variants if folder_name(name) == parent)
    return AbsentRun(next(known, name_of_folder(parent)), state, f"{parent}/{folder.path.name}")
