"""The verdicts: against the baseline, across budgets, by axis and by class."""

import pandas as pd

from segexp.reporting.page import SavingPage
from segexp.reporting.plots.differences import against_budget, forest
from segexp.reporting.table import BLANK, Table, number
from segexp.reporting.verdicts.baseline import Question, Row
from segexp.reporting.verdicts.budgets import FASTER, SLOWER, Budgets
from segexp.reporting.verdicts.datasets import RULE
from segexp.reporting.verdicts.findings import Findings

_FOREST = "Differences from the baseline, with 95% intervals. The grey band is the margin."


def add_verdicts(page: SavingPage, findings: Findings, table: Table) -> None:
    page.saved_table("verdicts", table, badge_column="Verdict")
    rows = [row | {"label": _label(row)} for row in findings.rows]
    page.saved_figure("forest", forest(rows, findings.question), _FOREST)


def add_budgets(page: SavingPage, findings: Findings) -> None:
    if findings.budgets is None or findings.budgets.verdicts.empty:
        return
    page.section("Budgets")
    page.saved_table("budgets", _budget_table(findings.budgets, findings.question))
    page.saved_figure(
        "budgets",
        against_budget(findings.budgets.verdicts, findings.question),
        "Differences from the baseline at each budget, with 95% intervals. Each point comes from "
        "runs with a whole schedule of their own. The grey band is the margin.",
    )


def add_effects(page: SavingPage, findings: Findings) -> None:
    question, records = findings.question, findings.effects.to_dict("records")
    rows = [{"Effect": row["effect"]} | _cells(row, question) for row in records]
    caption = (
        f"Main effects and interactions. A main effect is a choice's difference in "
        f"{question.metric.label} from the baseline's choice, averaged over the other axes. An "
        "interaction is how much the second choice changes the first one's effect; where two "
        "interact, read the variants' own verdicts. The rows are corrected as one family."
    )
    if question.tunings:
        caption += " An effect that the variants' different rates could explain is inconclusive."
    page.section("Effects")
    page.saved_table("effects", Table(caption, rows, records, ("Verdict",)), "Verdict")


def add_datasets(
    page: SavingPage, verdicts: pd.DataFrame, question: Question, table: Table
) -> None:
    page.saved_table("verdicts", table, badge_column="Overall")
    rows = [
        row | {"label": f"{row['variant']}, on {row['dataset']}", "runs": "all"}
        for _, own in verdicts.groupby("variant", sort=False)
        for row in own.to_dict("records")
    ]
    page.saved_figure("forest", forest(rows, question), _FOREST)


def dataset_table(verdicts: pd.DataFrame, question: Question) -> Table:
    records = verdicts.to_dict("records")
    cells = _by_variant(records, [f"On {row['dataset']}" for row in records], question)
    overall = dict(zip(verdicts["variant"], verdicts["overall"], strict=True))
    rows = [{"Variant": name, "Overall": overall[name]} | own for name, own in cells.items()]
    caption = f"Verdicts on {question.metric.label}, against {question.baseline}. {RULE}"
    return Table(caption, rows, records, ("Overall",))


def class_verdict_table(findings: Findings) -> Table | None:
    classes, question = findings.scores.classes, findings.question
    if len(classes) < 2:
        return None
    records = findings.by_class.to_dict("records")
    cells = _by_variant(records, [classes[row["class"]] for row in records], question)
    rows = [{"Variant": name} | own for name, own in cells.items()]
    caption = (
        f"Verdicts by class. The difference in {question.metric.label} from {question.baseline}, "
        f"corrected for all {len(records)} comparisons. The CSV file has the intervals."
    )
    return Table(caption, rows, records)


def verdict_table(findings: Findings) -> Table:
    question, metric = findings.question, findings.question.metric
    rows = [
        {"Variant": _label(row)}
        | _cells(row, question)
        | {"Detectable": _detectable(row, question), "Note": _note(row, findings)}
        for row in findings.rows
    ]
    caption = (
        f"Verdicts on {metric.label}. Each variant minus {question.baseline}; "
        f"{'lower' if metric.is_distance else 'higher'} is better. Intervals cover the choice of "
        "patients and the noise between runs. Equivalent "
        f"means within {question.margin:g} {metric.unit}. Detectable is the smallest difference "
        "that this study would find four times in five."
    )
    common = {"baseline": question.baseline, "metric": metric.column, "margin": question.margin}
    return Table(caption, rows, [row | common for row in findings.rows], ("Verdict", "Note"))


def _budget_table(budgets: Budgets, question: Question) -> Table:
    trends = budgets.verdicts["variant"].map(budgets.trends)
    records = budgets.verdicts.assign(trend=trends.to_numpy()).to_dict("records")
    cells = _by_variant(records, [f"At {row['budget']:.0%}" for row in records], question)
    rows = [
        {"Variant": name} | own | {"Trend": budgets.trends.get(name, "none shown")}
        for name, own in cells.items()
    ]
    caption = (
        f"Verdicts at each share of the budget. The difference in {question.metric.label} from "
        f"{question.baseline}. A trend is a change of the gap by more than a quarter, and by more "
        "than its standard error."
    )
    return Table(caption, rows, records, ("Trend",))


def _cells(row: Row, question: Question) -> dict[str, str]:
    return {
        "Verdict": row["verdict"],
        "Difference": question.amount(row["difference"], signed=True),
        "95% interval": question.interval(row),
        "p (Holm)": "<0.001" if row["p"] < 0.001 else number(row["p"], 3),
    }


def _by_variant(
    records: list[Row], headings: list[str], question: Question
) -> dict[str, dict[str, str]]:
    """Each record's verdict and difference, by its variant and under its heading."""
    cells = {row["variant"]: dict.fromkeys(headings, BLANK) for row in records}
    for row, heading in zip(records, headings, strict=True):
        size = question.amount(row["difference"], signed=True)
        cells[row["variant"]][heading] = f"{row['verdict']} ({size})"
    return cells


def _detectable(row: Row, question: Question) -> str:
    size = row["detectable"]
    return question.amount(size) if question.is_on_the_scale(size) else "nothing"


def _note(row: Row, findings: Findings) -> str:
    trend = (
        findings.budgets and row["runs"] == "all" and findings.budgets.trends.get(row["variant"])
    )
    notes = [f"It {trend}" if trend in (SLOWER, FASTER) else "", row["note"]]
    return ". ".join(filter(None, notes))


def _label(row: Row) -> str:
    return row["variant"] + (" (survivors only)" if row["runs"] == "survivors" else "")
