"""The JSON files of runs and studies."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from segexp.errors import UserError
from segexp.files import write_text
from segexp.specs.base import AxisValue

if TYPE_CHECKING:
    pass

FORMAT_VERSION = 1

Status = Literal["finished", "collapsed", "diverged"]
Record = TypeVar("Record", bound=BaseModel)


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
