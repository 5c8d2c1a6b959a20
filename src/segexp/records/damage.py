"""What is damaged or absent among a run's records. Imports no torch."""

import csv
import zipfile
import zlib
from pathlib import Path

from pydantic import BaseModel

from segexp.errors import UserError
from segexp.files import digest
from segexp.records.folders import RunFolder
from segexp.records.formats import NewerFormat, Summary, read_record
from segexp.typed_files import read_yaml

_CASE_COLUMNS = {"case", "patient", "split", "class", "dice"}


def damaged_records(folder: RunFolder, kind: type[BaseModel] = Summary) -> list[str]:
    """A sentence for each fault. None means that the run is over, and its folder is whole."""
    faults = [checkpoint_damage(folder.checkpoint), _config_damage(folder.config)]
    try:
        summary = read_record(folder.summary, kind)
    except NewerFormat:
        raise
    except UserError as error:
        faults.append(_absence(folder.summary) or str(error))
    else:
        faults += damaged_tables(folder, summary) if isinstance(summary, Summary) else []
        faults += [_absence(folder.encoders / name) for name in getattr(summary, "encoders", ())]
    return [fault for fault in faults if fault]


def damaged_tables(folder: RunFolder, summary: Summary) -> list[str]:
    """The CSV files that are not as scoring left them."""
    faults = [_table_damage(folder.path / name, hashed) for name, hashed in summary.tables.items()]
    if summary.scores and not summary.tables:  # format 1 has no hashes
        faults.append(_absence(folder.cases) or _cases_damage(folder.cases, summary))
    return [fault for fault in faults if fault]


def checkpoint_damage(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            whole = archive.testzip() is None
    except PermissionError:  # no sign of damage, and whoever loads it will say so
        whole = True
    except OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error:
        whole = False
    return None if whole else _absence(path) or f"{path} is damaged."


def table_digest(path: Path) -> str:
    """Line ends do not count, because version control may convert them."""
    return digest(path.read_text(encoding="utf-8"))[:16]


def _absence(path: Path) -> str | None:
    return None if path.exists() else f"{path} is missing."


def _config_damage(path: Path) -> str | None:
    try:
        whole = isinstance(read_yaml(path), dict)
    except UserError:
        whole = False
    return None if whole else _absence(path) or f"{path} is damaged."


def _table_damage(path: Path, hashed: str) -> str | None:
    try:
        whole = table_digest(path) == hashed
    except OSError, UnicodeError:
        whole = False
    return None if whole else _absence(path) or f"{path} has changed since the run was scored."


def _cases_damage(path: Path, summary: Summary) -> str | None:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row.keys() >= _CASE_COLUMNS]
    except OSError, UnicodeError, csv.Error:
        rows = []
    for split in summary.scores:
        patients = {row["patient"] for row in rows if row["split"] == split}
        if len(patients) < len(summary.data.patients.get(split, ())):
            return f"{path} has changed since the run was scored."
    return None
