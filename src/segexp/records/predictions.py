"""The files in which `predict` and `evaluate` say what they did."""

from pydantic import BaseModel

from segexp.records.formats import FORMAT_VERSION, SplitScores

PREDICTION_FILE = "prediction.json"
SYNTHETIC_RUN = "Trained on synthetic data."


class SegmenterRecord(BaseModel):
    """`prediction.json`."""

    format_version: int = FORMAT_VERSION
    runs: list[str]  # each as `study/variant/folder`
    dataset: str
    synthetic: bool
    classes: dict[int, str]
    regions: dict[str, tuple[int, ...]] = {}  # each a union of classes, by their ids
    flips: bool
    largest_component: bool
    postprocessing: str | None = None  # in words; empty for none, and None in format 1


class Evaluation(BaseModel):
    """`evaluate`'s `summary.json`, whose `scores` are laid out like a run's."""

    format_version: int = FORMAT_VERSION
    segmenter: SegmenterRecord | None  # None for another tool's label maps
    reference: str
    synthetic: bool
    cases: int
    cases_seen_in_training: int | None = None  # None where it cannot be known
    protocols: dict[str, str]  # each one's conventions, in words
    scores: dict[str, SplitScores]
