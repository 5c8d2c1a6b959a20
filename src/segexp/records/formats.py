"""The JSON files of runs and studies.

Format 2 only adds fields, whose defaults say what format 1 meant. So both are read as they are.
"""

from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from segexp.errors import UserError
from segexp.files import file_error, write_text
from segexp.specs.base import AxisValue

FORMAT_VERSION = 2

Status = Literal["finished", "collapsed", "diverged"]


class NewerFormat(UserError):
    """A file that is sound, and must not be taken for a damaged one."""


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
    mean_hd_px: float | None = None  # these three are for pictures, which have no spacing
    mean_hd95_px: float | None = None
    mean_assd_px: float | None = None
    # Class name to each metric's mean, and the counts `misses`, `false_alarms` and `both_empty`.
    per_class: dict[str, dict[str, float | None]] = {}
    pixel: PixelScores | None = None
    # The same cases under other conventions: `pooled`, `transunet`, `unfiltered`, ...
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
    train_flops: float | None = None


class Fingerprint(BaseModel):
    """All that decides a run's weights. Its hash is the run's key."""

    settings: dict[str, Any]  # by command-line key
    derived: dict[str, Any]  # what follows from them and the data: the plan, steps, content hashes
    code: str  # a hash of the parts of segexp that can touch weights
    user_code: dict[str, str]  # each module's hash, or its library's version
    option_files: dict[str, str] = {}  # a hash of each file that a user's class is given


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
    budget: float = 1.0  # its share of the study's budget, which `study.json` states
    fingerprint: Fingerprint | None = None  # None in format 1
    reuse_across_code: bool = False
    unused_options: list[str] = []  # the recipe's, which this network has no use for
    data: DataRecord
    patient_digests: dict[str, str] = {}  # of each training and validation patient's files
    protocol: str  # the conventions behind `cases.csv`, in words
    scoring: dict[str, Any] = {}  # the settings scored with; a change rescores without retraining
    preprocessing: str | None = None  # the network's input, in words; None in format 1
    postprocessing: str | None = None  # in words; empty for none, and None in format 1
    tables: dict[str, str] = {}  # each CSV file's hash, by which damage shows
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
    budget: float = 1.0


class TunedRate(BaseModel):
    shared_lr: float
    lr: float
    dice: dict[float, float]  # each rate's mean in tuning, where a failed run counts as 0
    runs: dict[float, list[float | None]] = {}  # each rate's Dice by seed; None failed
    at_limit: bool = False  # the best was at the end of the longest ladder


class StudyRecord(BaseModel):
    """`study.json`: what a sweep set out to run. A study of single runs has none."""

    format_version: int = FORMAT_VERSION
    question: str | None = None
    commands: list[str]  # the shell commands that made the study, oldest first
    baseline: str
    variants: dict[str, dict[str, AxisValue]]  # name to axis values, in the order listed
    runs: list[PlannedRun]
    margin: float = 0.01
    # By variant: the overrides behind its axes, with which a later command makes it again.
    overrides: dict[str, list[str]] = {}
    scoring: dict[str, dict[str, Any]] = {}  # by variant: the options that it was to be scored with
    tuning: dict[str, TunedRate] = {}  # by variant; empty if all train at a shared rate
    tuning_protocol: str = ""
    max_seeds: int | None = None  # set by seed=auto


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


def check_format(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise NewerFormat(
            f"{path} has format version {version}, and this segexp reads up to {FORMAT_VERSION}. "
            "Upgrade segexp."
        )


def read_record[Record: BaseModel](path: Path, kind: type[Record]) -> Record:
    try:
        content = path.read_bytes()
        check_format(_Versioned.model_validate_json(content).format_version, path)
        return kind.model_validate_json(content)
    except OSError as error:
        raise file_error("read", path, error) from error
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
        raise UserError(f"{path} is damaged: {cause}.") from error


def write_record(path: Path, record: BaseModel) -> None:
    write_text(path, record.model_dump_json(indent=2) + "\n")
