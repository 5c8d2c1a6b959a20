"""Run and study folders."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

import xxhash

from segexp.errors import UserError
from segexp.files import write_text
from segexp.records.formats import Summary, read_record

_LONGEST_FOLDER_NAME = 120
_RUN_NAME = re.compile(r"fold(\d+|all)-seed\d+-\w+")


@dataclass(frozen=True)
class RunFolder:
    """`<output_dir>/<study>/<variant>/fold<k>-seed<n>-<key>/`."""

    path: Path

    @property
    def repeat(self) -> str:
        """`fold<k>-seed<n>`, which a rerun after an edit shares."""
        return self.path.name.rpartition("-")[0]

    @property
    def has_plain_name(self) -> bool:
        """As segexp gave it, so that `fold` and `seed` can be read from it."""
        return bool(_RUN_NAME.fullmatch(self.path.name))

    @property
    def fold(self) -> int | Literal["all"]:
        text = self.repeat.removeprefix("fold").partition("-")[0]
        return "all" if text == "all" else int(text)

    @property
    def seed(self) -> int:
        return int(self.repeat.rpartition("seed")[2])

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
    def asked_at(self) -> Path:
        return self.path / ".asked-at"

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

    def make_newest(self) -> None:
        """When an edit is undone, the run from before it counts again."""
        versions = list(map(RunFolder, self.path.parent.glob(f"{self.repeat}-*")))
        if self in versions and len(versions) > 1 and oldest_first(versions)[-1] != self:
            write_text(self.asked_at, datetime.now(UTC).isoformat())


def study_folder(output_dir: str, study: str) -> Path:
    return Path(output_dir).expanduser() / folder_name(study)


def run_folders(study: Path) -> list[RunFolder]:
    return [RunFolder(path) for path in sorted(study.glob("*/fold*-seed*-*")) if path.is_dir()]


def oldest_first(folders: Iterable[RunFolder]) -> list[RunFolder]:
    """Of several versions of a run, the last counts: the one most recently made or asked for."""

    def moment(folder: RunFolder) -> float:
        try:
            made = folder.read_summary().finished_at.timestamp()
        except UserError:
            made = folder.path.stat().st_mtime
        with suppress(OSError, ValueError):
            return max(made, datetime.fromisoformat(folder.asked_at.read_text()).timestamp())
        return made

    return sorted(folders, key=moment)


def name_of_folder(folder: str) -> str:
    """Undoes `folder_name`, unless that had to shorten the name."""
    return unquote(folder.replace("@", ":"))


def folder_name(name: str) -> str:
    """A study's or variant's name as one safe path component; different names stay different."""
    safe = quote(name, safe="=,+[]").replace("%3A", "@")  # Windows forbids the colon
    if safe.startswith("."):
        safe = f"%2E{safe[1:]}"
    if len(safe) > _LONGEST_FOLDER_NAME:
        return f"{safe[: _LONGEST_FOLDER_NAME - 9]}-{xxhash.xxh32_hexdigest(name.encode())}"
    return safe
