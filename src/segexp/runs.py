"""Run and study folders, and the formats of the files in them."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from urllib.parse import quote

import xxhash
from pydantic import BaseModel, ValidationError

from segexp.errors import UserError
from segexp.files import write_text
from segexp.specs.base import AxisValue

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1

Status = Literal["finished", "collapsed", "diverged"]
Record = TypeVar("Record", bound=BaseModel)

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_TEXT_COLUMNS = ("case", "patient", "split", "class", "empty", "protocol", "group", "phase")
_LONGEST_FOLDER_NAME = 120


class PixelScores(BaseModel):
    """Hidy's pixel metrics, pooled over a split on the network's own grid."""

    accuracy: float
    auc: float | None
    average_precision: float | None
    confusion: list[list[int]]  # [true][predicted], background first


class SplitScores(BaseModel):
    """Means over classes of means over cases. None is undefined, or needs an unknown spacing."""

    mean_dice: float | None
    mean_iou: float | None = None
    mean_hd_mm: float | None = None
    mean_hd95_mm: float | None = None
    mean_assd_mm: float | None = None
    mean_nsd: float | None = None
    # Class name to each metric's mean, and the counts `misses`, `false_alarms` and `both_empty`.
    per_class: dict[str, dict[str, float | None]] = {}
    pixel: PixelScores | None = None
    # The same cases under other conventions: `slicewise`, `transunet`, `grid`, `unfiltered`.
    protocols: dict[str, dict[str, float | None]] = {}
    # Measurement (`lv_ef_percent`, ...) to its agreement with the reference (`bias`, ...).
    cardiac: dict[str, dict[str, float | None]] = {}
    never_predicted: list[str] = []


class DataRecord(BaseModel):
    name: str
    synthetic: bool
    split: str
    classes: list[str]  # foreground only, in label order
    patients: dict[str, list[str]]  # by `train`, `val` and `test`
    # Split to a hash of its reference labels: equal hashes mean the same cases were scored.
    truth_digests: dict[str, str]


class Parameters(BaseModel):
    trainable: int
    frozen: int


class Pretraining(BaseModel):
    epoch: int | float | None = None
    images_seen: int | None = None
    top1: float | None = None


class Summary(BaseModel):
    """`summary.json`. It is written last, so its presence means that the run is over."""

    format_version: int = FORMAT_VERSION
    status: Status
    study: str
    variant: str
    axes: dict[str, AxisValue] = {}
    fold: int | Literal["all"]
    seed: int
    key: str
    data: DataRecord
    protocol: str  # the conventions behind `cases.csv`, in words
    scoring: dict[str, Any] = {}  # the settings scored with; a change rescores without retraining
    scores: dict[str, SplitScores]  # by `val` and `test`; empty if the run diverged
    parameters: Parameters
    steps: int
    batch_size: int
    train_seconds: float
    train_flops: float
    slices_per_second: float
    predict_ms_per_slice: float | None = None
    pretraining: Pretraining | None = None
    finished_at: datetime
    versions: dict[str, str]
    hardware: str


class PlannedRun(BaseModel):
    variant: str
    fold: int | Literal["all"]
    seed: int
    folder: str  # relative to the study folder


class StudyRecord(BaseModel):
    """`study.json`: what a sweep set out to run. A study of single runs has none."""

    format_version: int = FORMAT_VERSION
    question: str | None = None
    commands: list[str]  # the shell commands that made the study, oldest first
    baseline: str
    variants: dict[str, dict[str, AxisValue]]  # name to axis values, in the order listed
    runs: list[PlannedRun]
    margin: float = 0.01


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


def folder_name(name: str) -> str:
    """A study's or variant's name as one safe path component; different names stay different."""
    safe = quote(name, safe="=,+[]")
    if safe.startswith("."):
        safe = f"%2E{safe[1:]}"
    if len(safe) > _LONGEST_FOLDER_NAME:
        return f"{safe[: _LONGEST_FOLDER_NAME - 9]}-{xxhash.xxh32_hexdigest(name.encode())}"
    return safe


def check_format(version: object, path: Path) -> None:
    if version != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this segexp reads {FORMAT_VERSION}. "
            "Upgrade segexp."
        )


def read_record(path: Path, kind: type[Record]) -> Record:
    try:
        record = kind.model_validate_json(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise UserError(f"{path} is damaged: {where} {first['msg']}.") from error
    check_format(getattr(record, "format_version", FORMAT_VERSION), path)
    return record


def write_record(path: Path, record: BaseModel) -> None:
    write_text(path, record.model_dump_json(indent=2) + "\n")


def write_table(
    path: Path, rows: Iterable[Mapping[Any, Any]], columns: Sequence[str] | None = None
) -> None:
    """Write CSV in which undefined values are blank and no text can run as a formula."""
    rows = list(rows)
    columns = columns or list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())


def read_table(path: Path) -> "pd.DataFrame":
    """Read what `write_table` wrote. Names such as `007` and `NA` stay text."""
    import pandas as pd

    try:
        return pd.read_csv(
            path,
            converters=dict.fromkeys(_TEXT_COLUMNS, lambda text: text.removeprefix("'")),
        )
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error


def _cell(value: object) -> object:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    return "" if value is None or value != value else value
