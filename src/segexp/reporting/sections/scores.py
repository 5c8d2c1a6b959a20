"""Each variant's scores: overall, by class and under other protocols."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from segexp.errors import UserError
from segexp.evaluation.scorecard import PROTOCOL_WORDS
from segexp.inference.archive import archive_folder
from segexp.records.formats import read_record
from segexp.records.predictions import PREDICTION_FILE, SegmenterRecord
from segexp.reporting.page import SavingPage
from segexp.reporting.plots import scores as figures
from segexp.reporting.plots.confusion import confusion_matrices
from segexp.reporting.scores import DICE, METRICS, Metric, Scores
from segexp.reporting.sections.verdicts import class_verdict_table
from segexp.reporting.study import Run
from segexp.reporting.table import Table, number
from segexp.reporting.verdicts.findings import Findings

SPREAD = "Mean ± standard deviation over seeds."

_FEATURED_VARIANTS = 6  # more curves or panels than this cannot be told apart
_PROTOCOL_HEADINGS = {f"mean_{column}": metric.label for column, metric in METRICS.items()} | {
    "mean_hd_matched_px": "Hausdorff, matched slices (px)"
}


@dataclass(frozen=True)
class Column:
    heading: str
    values: pd.Series | Metric | str  # as `Scores.over_seeds` takes them
    decimals: int = 3
    spread: bool = True


def featured(findings: Findings) -> list[str]:
    """Trained variants: the baseline and then the others; of many, the best and the worst."""
    scores, baseline = findings.scores, findings.question.baseline
    trained = list(findings.recipe.runs)
    ranked = scores.over_seeds(DICE)["mean"][trained].sort_values(ascending=False).index
    others = [variant for variant in ranked if variant != baseline]
    chosen = {baseline, *others[: _FEATURED_VARIANTS - 2], *others[-1:]}
    return sorted((v for v in trained if v in chosen), key=lambda name: name != baseline)


def selection(findings: Findings, variants: Sequence[str]) -> str:
    """What a caption adds where a figure leaves variants out."""
    if (count := len(findings.recipe.runs)) <= len(variants):
        return ""
    return f" Named are the baseline, the best and the worst of {count} variants."


def add_scores(page: SavingPage, scores: Scores) -> None:
    columns = {
        **metric_columns(DICE, METRICS["iou"], scores.distance("hd95")),
        "accuracy": Column("Accuracy", "accuracy", 4),
        "auc": Column("AUC", "auc", 4),
        "average_precision": Column("AP", "average_precision"),
    }
    caption = (
        f"Scores. {SPREAD} Accuracy, AUC and average precision pool the pixels of the "
        "network's grid. A diverged run counts as 0 in Dice and IoU, and has no other scores."
    )
    page.section("Scores")
    page.saved_table("scores", by_variant(scores, columns, caption))
    page.saved_figure("axes", figures.numeric_axes(scores), f"Dice along each axis. {SPREAD}")
    page.saved_figure("grid", figures.axis_grid(scores), f"Dice over both axes. {SPREAD}")
    page.saved_figure(
        "pretraining", figures.pretraining_length(scores), f"Dice against pretraining. {SPREAD}"
    )


def add_classes(page: SavingPage, findings: Findings, variants: Sequence[str]) -> None:
    scores = findings.scores
    page.section("Classes")
    page.saved_table("class_verdicts", class_verdict_table(findings))
    page.saved_table("class_dice", _class_table(scores, DICE))
    page.saved_table("class_hd95", _class_table(scores, scores.distance("hd95")))
    counts = {}
    for variant in variants:
        pixels = [run.summary.scores[scores.split].pixel for run in scores.scored(variant)]
        if matrices := [pixel.confusion for pixel in pixels if pixel]:
            counts[variant] = np.sum(matrices, axis=0)
    if counts:
        outputs = len(next(iter(counts.values()))) - 1
        caption = (
            f"Where each class's pixels went, pooled over runs.{selection(findings, variants)}"
        )
        figure = confusion_matrices(counts, _output_names(scores, outputs))
        page.saved_figure("confusion", figure, caption)


def add_protocols(page: SavingPage, scores: Scores) -> None:
    held: dict[str, set[str]] = {}
    for run in scores.scored():
        for protocol, means in run.summary.scores[scores.split].protocols.items():
            held.setdefault(protocol, set()).update(means)
    page.section("Other protocols")
    for protocol, names in held.items():
        columns = {
            name: Column(
                heading, _protocol_means(scores, protocol, name), 2 if "(" in heading else 3
            )
            for name, heading in _PROTOCOL_HEADINGS.items()
            if name in names
        }
        caption = f"Protocol {protocol}. {PROTOCOL_WORDS[protocol]} {SPREAD}"
        page.saved_table(f"protocol_{protocol}", by_variant(scores, columns, caption))


def metric_columns(*metrics: Metric) -> dict[str, Column]:
    return {metric.column: Column(metric.label, metric, metric.decimals) for metric in metrics}


def by_variant(scores: Scores, columns: Mapping[str, Column], caption: str) -> Table:
    """`columns` are by their names in the CSV file. With no value at all, there are no rows."""
    found = {name: scores.over_seeds(column.values) for name, column in columns.items()}
    if all(frame["mean"].isna().all() for frame in found.values()):
        return Table(caption, [])
    rows, records = [], []
    for variant in scores.present:
        row, record = {"Variant": variant}, {"variant": variant}
        for name, column in columns.items():
            mean, sd = found[name].loc[variant]
            row[column.heading] = number(mean, column.decimals)
            record[name] = mean
            if column.spread:
                row[column.heading] += "" if pd.isna(sd) else f" ± {number(sd, column.decimals)}"
                record[f"{name}_sd"] = sd
        rows.append(row)
        records.append(record)
    return Table(caption, rows, records)


def _output_names(scores: Scores, count: int) -> list[str]:
    """Where regions are scored, the network's outputs are the classes that make them up."""
    record = archive_folder(scores.scored()[0].folder, scores.split) / PREDICTION_FILE
    names = list(scores.classes)
    with suppress(UserError):
        names = list(read_record(record, SegmenterRecord).classes.values())
    if len(names) != count:
        return [f"class {index + 1}" for index in range(count)]
    return [scores.classes.get(name, name) for name in names]


def _class_table(scores: Scores, metric: Metric) -> Table:
    columns = {
        f"{metric.column}_{name}": Column(shown, scores.run_means(metric, name), metric.decimals)
        for name, shown in scores.classes.items()
    }
    return by_variant(scores, columns, f"{metric.label} by class. {SPREAD}")


def _protocol_means(scores: Scores, protocol: str, name: str) -> pd.Series:
    def mean(run: Run) -> float | None:
        if scores.split not in run.summary.scores:
            return 0 if name in ("mean_dice", "mean_iou") else None
        return run.summary.scores[scores.split].protocols.get(protocol, {}).get(name)

    return scores.trained["run"].map(mean)
