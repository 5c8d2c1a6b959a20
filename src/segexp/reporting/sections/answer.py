"""The answer: one sentence for what was found, and one for what that holds for."""

from collections.abc import Iterator, Sequence

import pandas as pd

from segexp.reporting.outcomes import LEARNED_NOTHING
from segexp.reporting.scores import EXTERNAL, SPLIT_NAMES
from segexp.reporting.table import counted, listed, quoted, span
from segexp.reporting.verdicts.baseline import DECIDED, WINS, Row
from segexp.reporting.verdicts.budgets import FASTER, SLOWER
from segexp.reporting.verdicts.datasets import MIXED
from segexp.reporting.verdicts.findings import Findings
from segexp.reporting.verdicts.rates import is_untuned
from segexp.statistics.judgement import NO_VERDICT

_NAMES_IN_A_SENTENCE = 3


def finding(findings: Findings) -> str:
    scores, question = findings.scores, findings.question
    if findings.verdicts.empty:
        mean = question.amount(scores.over_seeds(question.metric)["mean"].iloc[0])
        failed = LEARNED_NOTHING in set(scores.runs["status"]) and not scores.having("finished")
        ending = f"it {LEARNED_NOTHING}" if failed else "it is the only variant"
        return f"{question.baseline} scores {mean} {question.metric.unit}; {ending}."
    return f"Against {quoted(question.baseline)}, {'; '.join(_clauses(findings))}."


def scope(findings: Findings) -> str:
    """The data, split, training budget and rates that the answer holds for."""
    scores, runs = findings.scores, findings.scores.trained
    records = [run.summary.data for run in runs["run"]]
    patients = {name for data in records for name in data.patients[scores.split]}
    splits = ", ".join(dict.fromkeys(data.split for data in records))
    rates, rising = _rate_words(findings), ""
    if findings.still_rising:
        everyone = len(findings.still_rising) == runs["variant"].nunique()
        whose = "the curves" if everyone else f"the curves of {subjects(findings.still_rising)}"
        rising = f"; {whose} are still rising steeply, so longer training may change it"
    return (
        f"This holds for {'synthetic ' if records[0].synthetic else ''}{scores.dataset} data "
        f"({', '.join(scores.classes.values())}; split {splits}), scored on "
        f"{counted(len(patients), f'{SPLIT_NAMES[scores.split]} patient')} in "
        f"{counted(runs['fold'].nunique(), 'fold')}, with "
        f"{span(runs.groupby('variant')['seed'].nunique(), 'seed')} a variant and "
        f"{findings.recipe.budget}{rates and ', '}{rates}{rising}."
    )


def joint_finding(studies: Sequence[Findings], verdicts: pd.DataFrame) -> str:
    everywhere = "both datasets" if len(studies) == 2 else f"all {len(studies)} datasets"
    clauses = []
    for verdict in (*DECIDED, MIXED, "inconclusive", NO_VERDICT):
        rows = verdicts[verdicts["overall"] == verdict]
        if not (names := list(dict.fromkeys(rows["variant"]))):
            continue
        each = ""
        if len(names) == 1 and rows["verdict"].nunique() > 1:
            each = f" ({', '.join(rows['verdict'] + ' on ' + rows['dataset'])})"
        if verdict in DECIDED:
            clauses.append(f"{_are(names)} {verdict} on {everywhere}")
        elif verdict == MIXED:
            clauses.append(f"the verdict on {subjects(names)} depends on the dataset{each}")
        elif verdict == NO_VERDICT:
            clauses.append(f"there is no verdict on {subjects(names)}")
        else:
            clauses.append(f"the data cannot tell overall for {subjects(names)}{each}")
    baseline = quoted(studies[0].question.baseline)
    return f"Against {baseline}, {'; '.join(clauses) or 'there is no other variant'}."


def joint_scope(studies: Sequence[Findings]) -> str:
    budgets = listed(f"{one.scores.dataset} ({one.recipe.budget})" for one in studies)
    rates = " or ".join(filter(None, dict.fromkeys(map(_rate_words, studies))))
    rising = listed(one.scores.dataset for one in studies if one.still_rising)
    ending = f"; curves on {rising} are still rising steeply, so longer training may change it"
    return f"This holds for {budgets}{rates and ', '}{rates}{ending if rising else ''}."


def _rate_words(findings: Findings) -> str:
    record = findings.scores.study.record
    if findings.ladders:
        return f"each at the best of {findings.question.tries} learning rates"
    if record and record.tuning:
        return "each at its own tuned rate"
    if not is_untuned(findings.scores):
        return ""
    is_shared = len(findings.recipe.groups("Learning rate")) <= 1
    return f"at {'one shared rate' if is_shared else 'untuned rates'} (tune=lr gives each its own)"


def subjects(names: list[str]) -> str:
    if len(names) > _NAMES_IN_A_SENTENCE:
        return counted(len(names), "variant")
    return listed(map(quoted, names))


def _are(names: list[str]) -> str:
    return f"{subjects(names)} {'is' if len(names) == 1 else 'are'}"


def _clauses(findings: Findings) -> Iterator[str]:
    frame, question = findings.verdicts, findings.question
    trends = dict(findings.budgets.trends) if findings.budgets else {}

    def having(verdict: str) -> pd.DataFrame:
        return frame[frame["verdict"] == verdict]

    for verdict, closing in (("better", FASTER), ("worse", SLOWER)):
        rows = having(verdict).sort_values("difference", key=abs, ascending=False)
        if not rows.empty:
            first, rest = rows.iloc[0].to_dict(), list(rows["variant"][1:])
            is_closing = trends.get(first["variant"]) == closing
            clause = _win(first, findings, trends.pop(first["variant"]) if is_closing else "")
            yield f"{clause}, and {_are(rest)} also {verdict}" if rest else clause
    winners = frame[frame["verdict"].isin(WINS)]
    if names := list(winners["variant"][winners["rate_may_explain"]]):
        whose = "the gap" if len(winners) == 1 else f"the gap of {subjects(names)}"
        yield f"tuning cannot rule out that another learning rate would close {whose}"
    if names := list(having("equivalent")["variant"]):
        yield f"{_are(names)} equivalent within {question.margin:g} {question.metric.unit}"
    if not (rows := having("inconclusive")).empty:
        size = f" ({_size(rows.iloc[0].to_dict(), findings)})" if len(rows) == 1 else ""
        advice = ""
        if rows["rate_may_explain"].all():
            advice = ", as the different learning rates could explain the gap"
        elif not rows["more_seeds_help"].any():
            advice = ", and only more patients would help"
        yield f"the data cannot tell for {subjects(list(rows['variant']))}{size}{advice}"
    if not (rows := having(NO_VERDICT)).empty:
        notes = set(rows["note"])
        reason = f" ({notes.pop().lower()})" if len(notes) == 1 else ""
        yield f"there is no verdict on {subjects(list(rows['variant']))}{reason}"
    for trend, place in ((SLOWER, "behind"), (FASTER, "ahead")):
        if findings.budgets and (names := [name for name in trends if trends[name] == trend]):
            verb = trend if len(names) == 1 else trend.replace("learns", "learn")
            share = f"{findings.budgets.smallest:.0%}"
            yield f"{subjects(names)} {verb} (further {place} at {share} of the budget)"
    lone = frame[(frame["seeds"] == 1) | (frame["baseline_seeds"] == 1)]
    if findings.scores.having(EXTERNAL) and lone["low"].notna().any():
        yield "an interval leaves out the training noise of a side with one run"


def _win(row: Row, findings: Findings, trend: str) -> str:
    question, name = findings.question, quoted(row["variant"])
    sizes = sorted(abs(row[column]) for column in ("low", "difference", "high"))
    low, size, high = map(question.amount, sizes)
    gap = f"{row['verdict']} by {size} {question.metric.unit} (95% interval {low} to {high})"
    if not (trend and findings.budgets):
        return f"{name} is {gap}"
    early = question.amount(abs(findings.budgets.early_difference(row["variant"])))
    share = f"{findings.budgets.smallest:.0%}"
    return f"{name} {trend}: it is {gap}, down from {early} at {share} of the budget"


def _size(row: Row, findings: Findings) -> str:
    question = findings.question
    difference = question.amount(row["difference"], signed=True)
    return f"{difference} {question.metric.unit}, 95% interval {question.interval(row)}"
