"""Which runs of a study folder count, and what became of the others."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from segexp.errors import UserError
from segexp.records.folders import RunFolder, folder_name, run_folders
from segexp.records.formats import AxisValue, StudyRecord, Summary, read_record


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


UNFINISHED = "crashed or running"
MISSING = "missing"
SUPERSEDED = "superseded"
UNPLANNED = "not in the sweep"


@dataclass(frozen=True)
class Study:
    runs: list[Run]  # never empty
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
        return [run for run in self.absent if run.state in (UNFINISHED, MISSING)]


def load_study(path: Path) -> Study:
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Give study=OUTPUT_DIR/STUDY_NAME.")
    folders = run_folders(path)
    plan = path / "study.json"
    if plan.exists():
        study = _planned(path, folders, read_record(plan, StudyRecord))
    else:
        study = _newest(folders)
    if not study.runs:
        raise UserError(
            f"{path} has no finished run. A study's runs lie in VARIANT/foldK-seedN-KEY, and each "
            "writes summary.json when it ends."
        )
    return study


def _planned(path: Path, folders: list[RunFolder], record: StudyRecord) -> Study:
    current = {RunFolder(path / run.folder): run for run in record.runs}
    runs, absent = [], []
    for folder, planned in current.items():
        if folder.summary.exists():
            runs.append(Run(folder, folder.read_summary()))
        else:
            state = UNFINISHED if folder.path.is_dir() else MISSING
            absent.append(AbsentRun(planned.variant, state, planned.folder))
    variants = _variants(runs, record.variants)
    slots = set(map(_slot, current))
    absent += [
        _absent(folder, SUPERSEDED if _slot(folder) in slots else UNPLANNED, variants)
        for folder in folders
        if folder not in current
    ]
    return Study(runs, variants, absent, record)


def _newest(folders: list[RunFolder]) -> Study:
    summaries = {folder: folder.read_summary() for folder in folders if folder.summary.exists()}

    def moment(folder: RunFolder) -> float:
        if folder in summaries:
            return summaries[folder].finished_at.timestamp()
        return folder.path.stat().st_mtime

    slots = defaultdict(list)
    for folder in sorted(folders, key=moment):
        slots[_slot(folder)].append(folder)
    newest = [versions[-1] for versions in slots.values()]
    runs = [Run(folder, summaries[folder]) for folder in newest if folder in summaries]
    variants = _variants(runs, {})
    absent = [_absent(f, UNFINISHED, variants) for f in newest if f not in summaries]
    absent += [_absent(f, SUPERSEDED, variants) for older in slots.values() for f in older[:-1]]
    return Study(runs, variants, absent)


def _variants(
    runs: list[Run], listed: dict[str, dict[str, AxisValue]]
) -> dict[str, dict[str, AxisValue]]:
    variants = dict(listed)
    for run in runs:
        variants.setdefault(run.summary.variant, run.summary.axes)
    return variants


def _slot(folder: RunFolder) -> tuple[str, str]:
    return folder.path.parent.name, folder.repeat


def _absent(folder: RunFolder, state: str, variants: dict[str, dict[str, AxisValue]]) -> AbsentRun:
    parent = folder.path.parent.name
    variant = next((name for name in variants if folder_name(name) == parent), unquote(parent))
    return AbsentRun(variant, state, f"{parent}/{folder.path.name}")
