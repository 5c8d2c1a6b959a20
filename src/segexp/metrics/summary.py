"""From rows of cases to a split's scores: the mean over classes of the mean over cases."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from segexp.metrics.cases import PIXEL_COLUMNS, SCORE_COLUMNS, VOLUME_COLUMNS
from segexp.records.formats import SplitScores

Row = Mapping[str, Any]

_METRICS = (*SCORE_COLUMNS, *PIXEL_COLUMNS, "hd_matched_px")
_EMPTY_COUNTS = {"misses": "pred", "false_alarms": "truth", "both_empty": "both"}


def summarize(rows: Iterable[Row]) -> SplitScores:
    """Summarise rows of the default protocol."""
    rows = list(rows)
    metrics = SCORE_COLUMNS + tuple(name for name in PIXEL_COLUMNS if rows and name in rows[0])
    per_class: dict[str, dict[str, float | None]] = {}
    never_predicted = []
    for name, cases in _grouped(rows, "class").items():
        empty = [case["empty"] for case in cases]
        per_class[name] = {
            **{column: _case_mean(cases, column) for column in metrics + VOLUME_COLUMNS},
            **{count: empty.count(kind) for count, kind in _EMPTY_COUNTS.items()},
        }
        if set(empty) - {"both"} == {"pred"}:
            never_predicted.append(name)
    means = {f"mean_{column}": _class_mean(rows, column) for column in metrics}
    return SplitScores.model_validate(
        {**means, "per_class": per_class, "never_predicted": never_predicted}
    )


def protocol_means(rows: Iterable[Row]) -> dict[str, float | None]:
    """`mean_dice`, `mean_hd95_px`, ... for the metrics that these rows of one protocol hold."""
    rows = list(rows)
    held = [column for column in _METRICS if rows and column in rows[0]]
    return {f"mean_{column}": _class_mean(rows, column) for column in held}


def dice_by(rows: Iterable[Row], column: str) -> list[dict[str, Any]]:
    """Rows of `column`, `class`, `dice` and `cases`, for each value of `phase` or `group`."""
    labelled = [row for row in rows if _is_defined(row.get(column)) and row[column] != ""]
    return [
        {
            column: value,
            "class": name,
            "dice": _case_mean(cases, "dice"),
            "cases": len(_scored(cases)),
        }
        for value, members in _grouped(labelled, column).items()
        for name, cases in _grouped(members, "class").items()
    ]


def _class_mean(rows: list[Row], column: str) -> float | None:
    present = [cases for cases in _grouped(rows, "class").values() if _scored(cases)]
    means = [_case_mean(cases, column) for cases in present]
    defined = [mean for mean in means if mean is not None]
    return fmean(defined) if defined and len(defined) == len(means) else None


def _case_mean(cases: list[Row], column: str) -> float | None:
    """None unless every scored case has the value: a mean over some of them would mislead."""
    # A pooled row stands for its voxels, and a slicewise one for as many slices as it averages.
    slices = "matched_slices" if column == "hd_matched_px" else "slices"
    weight = "voxels" if cases[0].get("protocol") == "pooled" else slices
    counted = [case for case in _scored(cases) if case.get(weight, 1)]
    values = [case.get(column, math.nan) for case in counted]
    if not values or not all(map(_is_defined, values)):
        return None
    return fmean(values, [case.get(weight, 1) for case in counted])


def _scored(cases: list[Row]) -> list[Row]:
    return [case for case in cases if _is_defined(case["dice"])]


def _grouped(rows: Iterable[Row], column: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[column], []).append(row)
    return groups


def _is_defined(value: object) -> bool:
    return value is not None and value == value
