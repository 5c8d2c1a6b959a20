"""The main table: a row for each variant, with its scores, its size and its verdict."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from segexp.reporting.scores import DICE, EXTERNAL, Metric, Scores
from segexp.reporting.table import BLANK, Table, listed, number, quoted
from segexp.reporting.verdicts.budgets import FASTER, SLOWER
from segexp.reporting.verdicts.findings import Findings
from segexp.statistics.contrasts import ScoreArray

MARKS = {"better": "↑", "worse": "↓", "equivalent": "≈", "inconclusive": "?"}


def main_table(findings: Findings, corner: str = "Variant") -> Table:
    """Means pool a seed's folds, as the verdicts do, so that the differences add up."""
    scores, question = findings.scores, findings.question
    hd95 = scores.distance("hd95")
    classes = list(scores.classes) if len(scores.classes) > 1 else []
    dice = _means(scores, DICE, [*classes, None])
    columns = {f"dice_{name}": (scores.classes[name], dice[name], 3) for name in classes}
    columns["dice"] = ("Mean" if classes else "Dice", dice[None], 3)
    for metric in dict.fromkeys([hd95, question.metric]):
        if metric != DICE and scores.has(metric):
            columns[metric.column] = (
                metric.label,
                _means(scores, metric, [None])[None],
                metric.decimals,
            )
    parameters = scores.over_seeds("parameters")["mean"]
    verdicts = {row["variant"]: row for row in findings.verdicts.to_dict("records")}

    rows, records = [], []
    for variant in sorted(scores.present, key=lambda name: name != question.baseline):
        row = {corner: variant + "†" * (variant in _lone_externals(scores))}
        record: dict[str, Any] = {"variant": variant}
        for name, (heading, values, decimals) in columns.items():
            row[heading if heading not in row else f"{heading} "] = number(
                values[variant], decimals
            )
            record[name] = values[variant]
        row["Params"], record["parameters"] = _size(parameters[variant]), parameters[variant]
        if verdict := verdicts.get(variant):
            record |= {key: verdict[key] for key in ("difference", "low", "high", "verdict")}
        if verdicts:
            row["Difference [95% CI]"] = _difference(verdict, findings) if verdict else "baseline"
            row[""] = MARKS.get(verdict["verdict"], "") if verdict else ""
        rows.append(row)
        records.append(record)
    return Table(main_caption([findings]), rows, records)


def main_caption(studies: Sequence[Findings]) -> str:
    question = studies[0].question
    caption = (
        f"Results on {listed(one.scores.dataset for one in studies)}. Dice by class and its mean, "
        "averaged over patients and seeds."
    )
    if any(not one.verdicts.empty for one in studies):
        margins = " or ".join(dict.fromkeys(f"{one.question.margin:g}" for one in studies))
        caption += (
            f" The difference is in mean {question.metric.label}, from the baseline; its 95% "
            "interval covers both patients and seeds. After Holm's correction: ↑ better, ↓ worse, "
            f"≈ equivalent within {margins}, ? inconclusive."
        )
    if any(_lone_externals(one.scores) for one in studies):
        caption += " † One run of another tool: the interval leaves out its training noise."
    for one in studies:
        where = f" on {one.scores.dataset}" * (len(studies) > 1)
        caption += "".join(f" {remark}{where}." for remark in _remarks(one))
    return caption


def _remarks(findings: Findings) -> Iterator[str]:
    """What a mark alone would overstate."""
    for name, trend in findings.budgets.trends.items() if findings.budgets else ():
        if trend in (SLOWER, FASTER):
            yield f"The gap of {quoted(name)} closes as the budget grows"
    for name in findings.verdicts["variant"][findings.verdicts["rate_may_explain"]]:
        yield f"The choice of learning rate could explain the gap of {quoted(name)}"


def _means(
    scores: Scores, metric: Metric, classes: Sequence[str | None]
) -> dict[str | None, dict[str, float]]:
    """For each class, or None for the mean over all, each variant's mean."""
    patients = scores.by_patient(metric)
    arrays = {name: ScoreArray(patients.values(name)) for name in classes}
    return {name: {v: array.mean(v) for v in scores.present} for name, array in arrays.items()}


def _lone_externals(scores: Scores) -> set[str]:
    seeds = scores.runs.groupby("variant")["seed"].nunique()
    return {name for name in scores.having(EXTERNAL) if seeds[name] == 1}


def _difference(row: dict[Any, Any], findings: Findings) -> str:
    columns = ("difference", "low", "high")
    size, low, high = (findings.question.amount(row[column], signed=True) for column in columns)
    return size if pd.isna(row["low"]) else f"{size} [{low}, {high}]"


def _size(parameters: float) -> str:
    if pd.isna(parameters):
        return BLANK
    return f"{parameters / 1e6:.2f}M" if parameters >= 1e5 else f"{parameters / 1e3:.1f}k"
