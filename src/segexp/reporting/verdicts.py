"""From a study's scores to its verdicts, and to the words that state them."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from segexp.errors import UserError, unknown_name
from segexp.reporting.scores import METRICS, RUN_KEYS, SPLIT_NAMES, Metric, Scores
from segexp.reporting.table import BLANK, Table, counted, number
from segexp.specs.report import ReportSpec
from segexp.statistics.comparison import compare
from segexp.statistics.estimates import ALPHA
from segexp.statistics.judgement import NO_VERDICT

DEFAULT_MARGIN = 0.01
DEFAULT_MARGIN_MM = 1.0

_NUMBERS = ["difference", "low", "high", "p", "detectable"]
_NAMES_IN_A_SENTENCE = 3


@dataclass(frozen=True)
class Verdicts:
    baseline: str
    metric: Metric
    margin: float
    all_runs: pd.DataFrame  # a row for each other variant: `compare`'s columns, and a `note`
    survivors: pd.DataFrame  # the same without failed runs, for the comparisons that had any
    patients_left_out: int

    def rows(self) -> list[dict[Any, Any]]:
        """Each variant's row, followed by its survivors-only row. `runs` says which is which."""
        survivors = {row["variant"]: row for row in self.survivors.to_dict("records")}
        rows = []
        for row in self.all_runs.to_dict("records"):
            rows.append(row | {"runs": "all"})
            if row["variant"] in survivors:
                rows.append(survivors[row["variant"]] | {"runs": "survivors"})
        return rows

    def amount(self, value: float, *, signed: bool = False) -> str:
        return number(value, self.metric.decimals, signed=signed)


def reach_verdicts(scores: Scores, spec: ReportSpec) -> Verdicts:
    study, metric = scores.study, METRICS[spec.metric]
    baseline = spec.baseline or (study.record.baseline if study.record else scores.variants[0])
    if baseline not in study.variants:
        raise unknown_name("baseline", baseline, study.variants)
    usual_margin = study.record.margin if study.record else DEFAULT_MARGIN
    margin = spec.margin or (DEFAULT_MARGIN_MM if metric.is_distance else usual_margin)

    values = _patient_values(scores, metric)
    undefined = set(values["patient"][values["value"].isna()])
    values = values[~values["patient"].isin(undefined)]
    others = [name for name in study.variants if name != baseline]

    def judged(rows: pd.DataFrame, names: list[str], *, complete: bool) -> pd.DataFrame:
        if not complete:  # a variant may not have reached any of the baseline's folds
            shared = rows["fold"].isin(rows["fold"][rows["variant"] == baseline])
            rows = rows[shared]
        present = set(rows["variant"])
        found = pd.DataFrame(columns=["variant", *_NUMBERS[:4], "verdict", *_NUMBERS[4:]])
        if baseline in present and len(present) > 1:
            found = compare(rows, baseline, higher_is_better=not metric.is_distance, margin=margin)
        found = found.set_index("variant").reindex(names).rename_axis("variant").reset_index()
        found = found.astype(dict.fromkeys(_NUMBERS, float))
        if not metric.is_distance:  # a few wild seeds give a t interval wider than the scale
            found[["low", "high"]] = found[["low", "high"]].clip(-1, 1)
        found["verdict"] = found["verdict"].fillna(NO_VERDICT)
        found["note"] = [_note(row, metric) for row in found.to_dict("records")]
        return found

    def affected_by(*statuses: str) -> list[str]:
        failed = set(scores.runs["variant"][scores.runs["status"].isin(statuses)])
        return [name for name in others if {name, baseline} & failed]

    no_distance = affected_by("diverged") if metric.is_distance else []
    all_runs = judged(values, others, complete=not (study.absent or no_distance))
    withheld = all_runs["variant"].isin(no_distance)
    all_runs.loc[withheld, all_runs.select_dtypes(float).columns] = float("nan")
    all_runs.loc[withheld, ["verdict", "note"]] = NO_VERDICT, "Diverged runs have no distances"
    finished = values[values["status"] == "finished"]
    survivors = judged(finished, affected_by("collapsed", "diverged"), complete=False)
    survivors = survivors[survivors["difference"].notna()]
    return Verdicts(baseline, metric, margin, all_runs, survivors, len(undefined))


def finding(verdicts: Verdicts, scores: Scores) -> str:
    """The answer, in a sentence."""
    frame, metric = verdicts.all_runs, verdicts.metric
    if frame.empty:
        mean = verdicts.amount(scores.over_seeds(metric.column)["mean"].iloc[0])
        return f"{verdicts.baseline} scores {mean} {metric.unit}; it is the only variant."

    def having(verdict: str) -> pd.DataFrame:
        rows = frame[frame["verdict"] == verdict]
        wins = verdict in ("better", "worse")
        return rows.sort_values("difference", key=abs, ascending=False) if wins else rows

    clauses = []
    for verdict in ("better", "worse"):
        if not (rows := having(verdict)).empty:
            first, *rest = rows.to_dict("records")
            sizes = sorted(abs(first[column]) for column in ("low", "difference", "high"))
            low, size, high = map(verdicts.amount, sizes)
            clause = (
                f"{_quoted(first['variant'])} is {verdict} by {size} {metric.unit} "
                f"(95% interval {low} to {high})"
            )
            if rest:
                clause += f", and {_names(rows[1:])} {_is(rows[1:])} also {verdict}"
            clauses.append(clause)
    if not (rows := having("equivalent")).empty:
        clauses.append(
            f"{_names(rows)} {_is(rows)} equivalent within {verdicts.margin:g} {metric.unit}"
        )
    if not (rows := having("inconclusive")).empty:
        clauses.append(f"the data cannot tell for {_names(rows)}")
    if not (rows := having(NO_VERDICT)).empty:
        notes = set(rows["note"])
        reason = f" ({notes.pop().lower()})" if len(notes) == 1 else ""
        clauses.append(f"there is no verdict on {_names(rows)}{reason}")
    return f"Against {_quoted(verdicts.baseline)}, {'; '.join(clauses)}."


def scope(scores: Scores) -> str:
    """The data, split and training budget that the answer holds for."""
    summaries = [run.summary for run in scores.study.runs]
    data = summaries[0].data
    patients = {name for summary in summaries for name in summary.data.patients[scores.split]}
    # Failed runs stop early, so their steps are not the budget.
    finished = scores.runs[scores.runs["status"] == "finished"]
    budget = scores.runs if finished.empty else finished
    seeds = scores.runs.groupby("variant")["seed"].nunique()
    splits = ", ".join(dict.fromkeys(summary.data.split for summary in summaries))
    return (
        f"This holds for {'synthetic ' if data.synthetic else ''}{data.name} data "
        f"({', '.join(data.classes)}; split {splits}), scored on "
        f"{counted(len(patients), f'{SPLIT_NAMES[scores.split]} patient')} in "
        f"{counted(scores.runs['fold'].nunique(), 'fold')}, with {_span(seeds, 'seed')} a variant "
        f"and {_span(budget['steps'], 'step')} of {_span(budget['batch_size'], 'slice')}."
    )


def verdict_table(verdicts: Verdicts) -> Table:
    metric, records = verdicts.metric, verdicts.rows()
    rows = [
        {
            "Variant": row_label(row),
            "Verdict": row["verdict"],
            "Difference": verdicts.amount(row["difference"], signed=True),
            "95% interval": _interval(verdicts, row),
            "p (Holm)": "<0.001" if row["p"] < 0.001 else number(row["p"], 3),
            "Detectable": (
                verdicts.amount(row["detectable"]) if _is_on_the_scale(row, metric) else "nothing"
            ),
            "Note": row["note"],
        }
        for row in records
    ]
    caption = (
        f"Verdicts on {metric.label}. Each variant minus {verdicts.baseline}; "
        f"{'lower' if metric.is_distance else 'higher'} is better. Intervals cover the choice of "
        "patients and the noise between runs. Equivalent "
        f"means within {verdicts.margin:g} {metric.unit}. Detectable is the smallest difference "
        "that this study would find four times in five."
    )
    common = {"baseline": verdicts.baseline, "metric": metric.column, "margin": verdicts.margin}
    return Table(caption, rows, [row | common for row in records], ("Verdict", "Note"))


def row_label(row: dict[Any, Any]) -> str:
    return row["variant"] + (" (survivors only)" if row["runs"] == "survivors" else "")


def _patient_values(scores: Scores, metric: Metric) -> pd.DataFrame:
    """A row per run and patient: the mean over classes of the mean over the patient's scans."""
    keys = [*RUN_KEYS, "patient"]
    rows = []
    if scores.scored():
        cases = scores.cases
        if cases[metric.column][cases["dice"].notna()].isna().any():
            raise UserError(
                f"metric={metric.column} needs millimetres, and the voxel spacing of this data is "
                "unknown. Use metric=dice."
            )
        by_class = cases.groupby([*keys, "class"])[metric.column].mean()
        rows = by_class.groupby(keys).mean().reset_index().to_numpy().tolist()
    if not metric.is_distance:
        rows += [
            [summary.variant, str(summary.fold), summary.seed, patient, 0.0]
            for summary in (run.summary for run in scores.study.runs)
            if scores.split not in summary.scores
            for patient in summary.data.patients[scores.split]
        ]
    values = pd.DataFrame(rows, columns=[*keys, "value"])
    return values.merge(scores.runs[[*RUN_KEYS, "status"]], on=RUN_KEYS)


def _note(row: dict[Any, Any], metric: Metric) -> str:
    if pd.isna(row["difference"]):
        return "No finished runs on the same patients"
    if row["verdict"] == NO_VERDICT:
        return "Needs two patients" if row["patients"] < 2 else "Needs two seeds on each side"
    if row["verdict"] == "equivalent" and row["p"] < ALPHA:
        return "A real difference, but within the margin"
    if row["verdict"] != "inconclusive":
        return ""
    lost = "Not significant after correction. " if row["low"] * row["high"] > 0 else ""
    if not row["more_seeds_help"]:
        return f"{lost}Needs more patients; more seeds help little"
    if not _is_on_the_scale(row, metric):
        return "The runs differ too much: it needs many more seeds"
    detectable = number(row["detectable_with_twice_the_seeds"], metric.decimals)
    return f"{lost}More seeds help: twice as many would detect {detectable}"


def _is_on_the_scale(row: dict[Any, Any], metric: Metric) -> bool:
    return metric.is_distance or not row["detectable"] > 1


def _interval(verdicts: Verdicts, row: dict[Any, Any]) -> str:
    ends = (verdicts.amount(row[end], signed=True) for end in ("low", "high"))
    return BLANK if pd.isna(row["low"]) else " to ".join(ends)


def _names(rows: pd.DataFrame) -> str:
    names = list(map(_quoted, rows["variant"]))
    if len(names) > _NAMES_IN_A_SENTENCE:
        return counted(len(names), "variant")
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _quoted(name: str) -> str:
    return f'"{name}"' if {",", " "} & set(name) else name


def _is(rows: pd.DataFrame) -> str:
    return "is" if len(rows) == 1 else "are"


def _span(counts: pd.Series, noun: str) -> str:
    least, most = int(counts.min()), int(counts.max())
    return f"{least:,} to " * (least < most) + counted(most, noun)
