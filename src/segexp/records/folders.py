"""Run and study folders."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import xxhash

from segexp.errors import UserError
from segexp.records.formats import Summary, read_record

_LONGEST_FOLDER_NAME = 120


@dataclass(frozen=True)
class RunFolder:
    """`<output_dir>/<study>/<variant>/fold<k>-seed<n>-<key>/`."""

    path: Path

    @property
    def repeat(self) -> str:
        """`fold<k>-seed<n>`, which a rerun after an edit shares."""
        return self.path.name.rpartition("-")[0]

    @property
    def key(self) -> str:
        return self.path.name.rpartition("-")[2]

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def cases(self) -> Path:
        return self.path / "cases.csv"

    @property
    def cardiac(self) -> Path:
        return self.path / "cardiac.csv"

    @property
    def history(self) -> Path:
        return self.path / "history.csv"

    @property
    def gradients(self) -> Path:
        return self.path / "gradients.csv"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def figures(self) -> Path:
        return self.path / "figures"

    @property
    def log(self) -> Path:
        return self.path / "run.log"

    @property
    def study(self) -> Path:
        return self.path.parents[1]

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def encoders(self) -> Path:
        return self.path / "encoders"

    def kept_encoders(self) -> list[Path]:
        """A pretraining run's, earliest first."""
        return sorted(
            self.encoders.glob("epoch*.safetensors"),
            key=lambda file: (len(file.stem.partition("_")[0]), file.name),
        )

    def read_summary(self) -> Summary:
        return read_record(self.summary, Summary)


def run_folders(study: Path) -> list[RunFolder]:
    return [RunFolder(path) for path in sorted(study.glob("*/fold*-seed*-*")) if path.is_dir()]


def oldest_first(folders: Iterable[RunFolder]) -> list[RunFolder]:
    """By when each finished, or else last wrote. Of several versions of a run, the last counts."""

    def moment(folder: RunFolder) -> float:
        try:
            return folder.read_summary().finished_at.timestamp()
        except UserError:
            return folder.path.stat().st_mtime

    return sorted(folders, key=moment)


def folder_name(name: str) -> str:
    """A study's or variant's name as one safe path component; different names stay different."""
    safe = quote(name, safe="=,+[]")
    if safe.startswith("."):
        safe = f"%2E{safe[1:]}"
    if len(safe) > _LONGEST_FOLDER_NAME:
        return f"{safe[: _LONGEST_FOLDER_NAME - 9]}-{xxhash.xxh32_hexdigest(name.encode())}"
    return safe
