"""A study's descriptive tables. A table with no rows does not apply to the study."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import pandas as pd

from segexp.metrics.cardiac import agreement
from segexp.records.formats import Summary
from segexp.reporting.scores import METRICS, Scores
from segexp.reporting.study import MISSING, UNFINISHED
from segexp.reporting.table import BLANK, Table, number

_SPREAD = "Mean ± standard deviation over seeds."
_HARDEST_CASES = 8
_PROTOCOLS = {
    "slicewise": "Per slice in 2D, with distances in pixels: Charmchi's setting.",
    "grid": "On the network's own grid, not the scan's: Hidy's setting.",
    "transunet": "By TransUNet's rules, with pooled HD95 in voxels.",
    "unfiltered": "With every predicted component kept.",
    "largest": "With only the largest predicted 3D component kept.",
    "largest_slicewise": "Slice by slice, with only the largest predicted 3D component kept.",
}
_PROTOCOL_HEADINGS = {f"mean_{column}": metric.label for column, metric in METRICS.items()} | {
    "mean_hd_px": "Hausdorff (px)",
    "mean_hd95_px": "HD95 (px)",
    "mean_hd_matched_px": "Hausdorff, matched slices (px)",
}
_CARDIAC_HEADINGS = {
    "lv_ef_percent": "LV EF (%)",
    "rv_ef_percent": "RV EF (%)",
    "lv_edv_ml": "LV EDV (mL)",
    "rv_edv_ml": "RV EDV (mL)",
    "myo_mass_g": "Myocardial mass (g)",
}


@dataclass(frozen=True)
class _Column:
    heading: str
    value: Callable[[Summary], float | None] | str  # a string names a column of `Scores.runs`
    decimals: int = 3
    spread: bool = True


def hidy_table(scores: Scores) -> Table:
    columns = {
        "accuracy": _Column("Accuracy", "accuracy", 4),
        "auc": _Column("AUC", "auc", 4),
        "average_precision": _Column("AP", "average_precision"),
        **_metric_columns("dice", "iou", "hd95_mm"),
    }
    caption = (
        f"Hidy's table. {_SPREAD} Accuracy, AUC and average precision pool the pixels of the "
        "network's grid. A diverged run counts as 0 in Dice and IoU, and has no other scores."
    )
    return _by_variant(scores, columns, caption)


def charmchi_table(scores: Scores) -> Table:
    columns = _metric_columns("dice", "hd_mm") | {
        name: _Column(heading, name, decimals, spread)
        for name, heading, decimals, spread in (
            ("trainable_parameters", "Trainable parameters", 0, False),
            ("frozen_parameters", "Frozen parameters", 0, False),
            ("train_seconds", "Training (s)", 0, True),
            ("train_ms_per_step", "Training (ms/step)", 1, True),
            ("predict_ms_per_slice", "Prediction (ms/slice)", 1, True),
        )
    }
    caption = f"Charmchi's table. {_SPREAD} Times depend on what else the machine was doing."
    return _by_variant(scores, columns, caption)


def class_table(scores: Scores, metric: str) -> Table:
    def value(name: str, summary: Summary) -> float | None:
        if scores.split not in summary.scores:
            return None if METRICS[metric].is_distance else 0
        return summary.scores[scores.split].per_class.get(name, {}).get(metric)

    columns = {
        f"{metric}_{name}": _Column(name, partial(value, name), METRICS[metric].decimals)
        for name in scores.study.classes
    }
    return _by_variant(scores, columns, f"{METRICS[metric].label} by class. {_SPREAD}")


def protocol_table(scores: Scores, protocol: str) -> Table:
    def value(name: str, summary: Summary) -> float | None:
        if scores.split not in summary.scores:
            return 0 if name in ("mean_dice", "mean_iou") else None
        return summary.scores[scores.split].protocols.get(protocol, {}).get(name)

    held = {name for _, found in scores.scored() for name in found.protocols.get(protocol, ())}
    columns = {
        name: _Column(heading, partial(value, name), 2 if "(" in heading else 3)
        for name, heading in _PROTOCOL_HEADINGS.items()
        if name in held
    }
    caption = f"Protocol {protocol}. {_PROTOCOLS[protocol]} {_SPREAD} The verdicts do not use it."
    return _by_variant(scores, columns, caption)


def protocol_tables(scores: Scores) -> dict[str, Table]:
    return {protocol: protocol_table(scores, protocol) for protocol in _PROTOCOLS}


def cardiac_table(scores: Scores, cardiac: pd.DataFrame) -> Table:
    rows, records = [], []
    for variant in scores.variants:
        mine = cardiac[cardiac["variant"] == variant]
        found = agreement(mine.to_dict("records"))
        records += [{"variant": variant, "measure": name} | found[name] for name in found]
        cells = {
            heading: f"{number(found[name]['bias'], 1, signed=True)} "
            f"({number(found[name]['low'], 1)}, {number(found[name]['high'], 1)})"
            for name, heading in _CARDIAC_HEADINGS.items()
            if name in found
        }
        if cells:
            rows.append({"Variant": variant} | cells)
    caption = (
        "Prediction minus reference. The bias, and its 95% limits of agreement, pooled over runs. "
        "The CSV file has every measure."
    )
    return Table(caption, rows, records)


def hardest_cases_table(scores: Scores) -> Table:
    caption = "The hardest cases. Mean Dice over all variants and runs."
    if not scores.scored():
        return Table(caption, [])
    dice = scores.cases.pivot_table("dice", "case", "class").reindex(columns=scores.study.classes)
    rows = [
        {"Case": str(case), "All classes": number(mean, 3)}
        | {name: number(value, 3) for name, value in dice.loc[case].items()}
        for case, mean in dice.mean(axis=1).nsmallest(_HARDEST_CASES).items()
    ]
    return Table(caption, rows)


def outcome_table(scores: Scores) -> Table:
    study, runs = scores.study, scores.runs
    rows, records = [], []
    for variant in dict.fromkeys([*study.variants, *(run.variant for run in study.pending)]):
        states = list(runs["status"][runs["variant"] == variant])
        ended = len(states)
        states += [run.state for run in study.pending if run.variant == variant]
        kinds = ("finished", "collapsed", "diverged", UNFINISHED, MISSING)
        counts = {kind: states.count(kind) for kind in kinds}
        rate = 1 - counts["finished"] / ended if ended else None
        records.append({"variant": variant, **counts, "collapse_rate": rate})
        rows.append(
            {"Variant": variant}
            | {kind.capitalize(): str(count) for kind, count in counts.items()}
            | {"Collapse rate": BLANK if rate is None else f"{rate:.0%}"}
        )
    caption = "Outcomes. The collapse rate is the share of ended runs that collapsed or diverged."
    return Table(caption, rows, records)


def absent_table(scores: Scores) -> Table:
    rows = [
        {"Variant": run.variant, "State": run.state, "Folder": run.folder}
        for run in scores.study.absent
    ]
    caption = "Runs that the report leaves out. A crashed run's run.log says why it stopped."
    return Table(caption, rows, text_columns=("State", "Folder"))


def _metric_columns(*names: str) -> dict[str, _Column]:
    return {name: _Column(METRICS[name].label, name, METRICS[name].decimals) for name in names}


def _by_variant(scores: Scores, columns: Mapping[str, _Column], caption: str) -> Table:
    found = {name: scores.over_seeds(column.value) for name, column in columns.items()}
    if all(frame["mean"].isna().all() for frame in found.values()):
        return Table(caption, [])
    rows, records = [], []
    for variant in scores.variants:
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
