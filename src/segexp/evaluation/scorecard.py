"""Gathering the scores of one split, case by case. Imports no torch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import numpy as np

from segexp.data.labels import LabelScheme, annotated_part
from segexp.data.readers.base import Case
from segexp.metrics.cardiac import agreement, measure_frame, patient_rows
from segexp.metrics.cases import (
    CASE_COLUMNS,
    PICTURE_PROTOCOL,
    PIXEL_COLUMNS,
    PROTOCOLS,
    score_classes,
    score_picture,
)
from segexp.metrics.summary import protocol_means, summarize
from segexp.records.formats import PixelScores, SplitScores
from segexp.records.tables import write_table
from segexp.specs.data import Plan
from segexp.specs.train import ScoringProtocol

Row = dict[str, Any]

_LARGEST = "On the largest 3D foreground component alone."
PROTOCOL_WORDS = PROTOCOLS | {
    "grid": "The default rules on the network's own grid, with the reference resampled to it.",
    "unfiltered": "The default rules, with all components of the prediction kept.",
    "largest": f"{_LARGEST} Otherwise the default rules.",
    "largest_slicewise": f"{_LARGEST} {PROTOCOLS['slicewise']}",
}


@dataclass(frozen=True)
class Example:
    """A few slices of a case, to draw."""

    dice: float
    image: np.ndarray
    truth: np.ndarray
    pred: np.ndarray
    case: str = ""
    slices: Sequence[int] = ()  # their indices in the scan


@dataclass
class Scorecard:
    split: str
    classes: Mapping[int, str]  # by the values in the arrays that are scored
    synthetic: bool = False  # the data, or the run's training data
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # scored if there are any
    ignore: int | None = None  # the reference's value where nothing counts
    pictures: bool = False  # then distances are in pixels
    rows: list[Row] = field(default_factory=list)
    protocol_rows: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    frames: list[Row] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    pixel: PixelScores | None = None
    predict_ms_per_slice: float | None = None
    constant: bool = True  # every prediction so far has one label throughout

    @staticmethod
    def of(plan: Plan, split: str) -> Scorecard:
        """For a network's class indices."""
        scheme = LabelScheme.of(plan).indexed()
        return Scorecard(split, scheme.classes, plan.synthetic, scheme.regions, scheme.ignore)

    @property
    def names(self) -> list[str]:
        """Of each case's rows."""
        return list(self._scored.values())

    @property
    def case_count(self) -> int:
        return len(self.rows) // len(self.names)

    def protocol_words(self) -> dict[str, str]:
        """The conventions behind `rows`, as `default`, and behind each of `protocol_rows`."""
        default = PICTURE_PROTOCOL if self.pictures else PROTOCOLS["default"]
        return {"default": default} | {name: PROTOCOL_WORDS[name] for name in self.protocol_rows}

    def add(
        self, case: Case, pred: np.ndarray, truth: np.ndarray, spacing_mm: Sequence[float] | None
    ) -> float:
        """Score a case, and return its mean Dice."""
        rows = self._score(case, pred, truth, spacing_mm, "default")
        self.rows += rows
        self.constant &= bool(pred.min() == pred.max())
        # Part of a ventricle gives no volume.
        if case.phase and spacing_mm and (self.ignore is None or self.ignore not in truth):
            measures = {
                name: measure_frame(labels, spacing_mm, self.classes)
                for name, labels in (("pred", pred), ("true", truth))
            }
            self.frames += self._labelled(case, [measures])
        return fmean([row["dice"] for row in rows if row["empty"] != "both"] or [1.0])

    def add_protocol(
        self,
        protocol: str,
        case: Case,
        pred: np.ndarray,
        truth: np.ndarray,
        spacing_mm: Sequence[float] | None,
    ) -> None:
        """A protocol is a set of rules, or the default ones on other arrays."""
        rules = protocol.removeprefix("largest_")
        rules = "default" if rules in ("grid", "unfiltered", "largest") else rules
        rows = self._score(case, pred, truth, spacing_mm, rules)
        self.protocol_rows[protocol] += [row | {"protocol": protocol} for row in rows]

    def repeat_as(self, protocol: str) -> None:
        """The last case's rows once more, for a protocol that left its arrays as they were."""
        rows = self.rows[-len(self.names) :]
        self.protocol_rows[protocol] += [row | {"protocol": protocol} for row in rows]

    def cardiac_rows(self) -> list[Row]:
        return patient_rows(self.frames)

    def scores(self) -> SplitScores:
        extras = {
            "pixel": self.pixel,
            "protocols": {name: protocol_means(rows) for name, rows in self.protocol_rows.items()},
            "cardiac": agreement(self.cardiac_rows()),
        }
        return summarize(self.rows).model_copy(update=extras)

    def marked(self, rows: list[Row]) -> list[Row]:
        """Rows for a file, which says so if they are synthetic."""
        return [row | {"synthetic": True} for row in rows] if self.synthetic else rows

    @property
    def _scored(self) -> dict[tuple[int, ...], str]:
        return LabelScheme(self.classes, self.regions).scored

    def _score(
        self,
        case: Case,
        pred: np.ndarray,
        truth: np.ndarray,
        spacing_mm: Sequence[float] | None,
        rules: str,
    ) -> list[Row]:
        pred, truth = annotated_part(pred, truth, self.ignore)
        if rules == "default" and self.pictures:
            return self._labelled(case, score_picture(pred, truth, self._scored))
        return self._labelled(case, score_classes(pred, truth, spacing_mm, self._scored, rules))

    def _labelled(self, case: Case, rows: list[Row]) -> list[Row]:
        names = {"case": case.name, "patient": case.patient, "split": self.split}
        return [names | row | {"phase": case.phase, "group": case.group} for row in rows]


def write_scorecards(folder: Path, cards: Sequence[Scorecard]) -> None:
    """`cases.csv`, `cardiac.csv` where it applies, and `cases-PROTOCOL.csv` for each other one."""
    rows = [row for card in cards for row in card.marked(card.rows)]
    known = [name for name in ("phase", "group", "synthetic") if any(r.get(name) for r in rows)]
    in_pixels = PIXEL_COLUMNS if any(card.pictures for card in cards) else ()
    write_table(folder / "cases.csv", rows, [*CASE_COLUMNS, *in_pixels, *known])
    tables = {"cardiac.csv": [row for card in cards for row in card.marked(card.cardiac_rows())]}
    for name in get_args(ScoringProtocol):
        tables[f"cases-{name}.csv"] = [
            r for card in cards for r in card.marked(card.protocol_rows.get(name, []))
        ]
    for name, table in tables.items():
        if table:
            write_table(folder / name, table)
        else:
            (folder / name).unlink(missing_ok=True)  # it would belong to an earlier scoring
