"""Each variant against the baseline: overall, without failed runs, and class by class."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from segexp.reporting.outcomes import FAILURES
from segexp.reporting.scores import DICE, EXTERNAL, Metric, Scores
from segexp.reporting.table import BLANK, number
from segexp.reporting.verdicts.rates import Doubt, with_doubt, within_doubt
from segexp.statistics.contrasts import Contrast, ScoreArray, judge_contrasts
from segexp.statistics.doubt import Tuning, doubt_that_qualifies, doubt_that_withholds
from segexp.statistics.estimates import ALPHA
from segexp.statistics.judgement import NO_VERDICT

DEFAULT_MARGIN = 0.01
DEFAULT_DISTANCE_MARGIN = 1.0
WINS = ("better", "worse")
DECIDED = (*WINS, "equivalent")

Row = dict[Any, Any]


@dataclass(frozen=True)
class Question:
    """What all verdicts of a report are about."""

    baseline: str
    metric: Metric
    margin: float
    tries: int = 1  # the learning rates of which each variant is the best
    tunings: Mapping[str, Tuning] = field(default_factory=dict)  # by variant, if rates were chosen

    def contrasts(self, scores: Scores, values: pd.DataFrame) -> dict[str, Contrast]:
        """`values` has a row for each run and patient."""
        array, external = ScoreArray(values), scores.having(EXTERNAL)
        return {
            name: array.contrast(
                [name], [self.baseline], lone_runs=bool({name, self.baseline} & external)
            )
            for name in scores.variants
            if name != self.baseline
        }

    def judge(self, contrasts: Mapping[Any, Contrast]) -> pd.DataFrame:
        lower_is_better = self.metric.is_distance
        frame = judge_contrasts(
            contrasts, self.margin, higher_is_better=not lower_is_better, tries=self.tries
        )
        if not lower_is_better:  # a few wild seeds give a t interval wider than the scale
            frame[["low", "high"]] = frame[["low", "high"]].clip(-1, 1)
        return frame

    def amount(self, value: float, *, signed: bool = False) -> str:
        return number(value, self.metric.decimals, signed=signed)

    def interval(self, row: Row) -> str:
        ends = (self.amount(row[end], signed=True) for end in ("low", "high"))
        return BLANK if pd.isna(row["low"]) else " to ".join(ends)

    def is_on_the_scale(self, amount: float) -> bool:
        return self.metric.is_distance or not amount > 1


def against_baseline(scores: Scores, question: Question) -> pd.DataFrame:
    """A row for each other variant, with `compare`'s columns and a `note`."""
    contrasts = question.contrasts(scores, scores.by_patient(question.metric).values())
    frame = question.judge(contrasts)
    frame["rate_may_explain"] = False
    if question.tunings:
        frame = _allowing_for_tuning(frame, scores, question)
    # Two networks that predict nothing are alike, which says nothing of what the study varies.
    idle = frame["variant"].isin(idle_pairs(scores, question.baseline)) & frame["p"].notna()
    frame.loc[idle, "verdict"] = NO_VERDICT
    frame["note"] = [_note(row, scores, question) for row in frame.to_dict("records")]
    return frame


def among_survivors(scores: Scores, question: Question) -> pd.DataFrame:
    """The same without failed runs, for the comparisons that had any."""
    failed = scores.having(*FAILURES)
    frame = against_baseline(scores.with_runs(~scores.runs["status"].isin(FAILURES)), question)
    affected = frame["variant"].isin(failed) | (question.baseline in failed)
    return frame[affected & frame["difference"].notna()]


def by_class(scores: Scores, question: Question, verdicts: pd.DataFrame) -> pd.DataFrame:
    """A row for each other variant and `class`. All are corrected as one family.

    Where the rates could explain a variant's gap in `verdicts`, no class has a winner either.
    """
    withheld = verdicts["variant"][
        verdicts["rate_may_explain"] & (verdicts["verdict"] == "inconclusive")
    ]
    patients, idle = scores.by_patient(question.metric), idle_pairs(scores, question.baseline)
    contrasts = {
        (variant, name): replace(contrast, estimate=contrast.estimate.for_far_tails())
        for name in scores.classes
        for variant, contrast in question.contrasts(scores, patients.values(name)).items()
        if contrast.patients and variant not in idle
    }
    frame = question.judge(contrasts)
    frame["variant"] = [variant for variant, _ in contrasts]
    is_winner = frame["verdict"].isin(WINS)
    frame.loc[is_winner & frame["variant"].isin(withheld), "verdict"] = "inconclusive"
    frame.insert(1, "class", [name for _, name in contrasts])
    return frame


def idle_pairs(scores: Scores, baseline: str) -> set[str]:
    """The variants of which no run learned anything, if that goes for the baseline too."""
    idle = set(scores.present) - scores.having("finished", EXTERNAL)
    return idle if baseline in idle else set()


def _allowing_for_tuning(frame: pd.DataFrame, scores: Scores, question: Question) -> pd.DataFrame:
    """No winner where the two rates could explain the gap, and a flag where another could."""
    in_dice = question.contrasts(scores, scores.by_patient(DICE).values())

    def could_explain(doubt: Doubt) -> pd.Series:
        doubted = {
            name: with_doubt(contrast, question.tunings, [(name, question.baseline)], doubt=doubt)
            for name, contrast in in_dice.items()
        }
        return frame["verdict"].isin(WINS) & within_doubt(doubted)

    withheld = could_explain(doubt_that_withholds)
    verdicts = frame["verdict"].mask(withheld, "inconclusive")
    return frame.assign(verdict=verdicts, rate_may_explain=could_explain(doubt_that_qualifies))


def _note(row: Row, scores: Scores, question: Question) -> str:
    sides = {row["variant"]: row["seeds"], question.baseline: row["baseline_seeds"]}
    if row["verdict"] == NO_VERDICT:
        if question.metric.is_distance and sides.keys() & scores.having("diverged"):
            return "Diverged runs have no distances"
        if pd.isna(row["difference"]):
            return "No finished runs on the same patients"
        if row["variant"] in idle_pairs(scores, question.baseline):
            return "Neither side learned anything"
        return "Needs two patients" if row["patients"] < 2 else "Needs two seeds on each side"
    notes = []
    if lone := [name for name, seeds in sides.items() if seeds == 1]:
        notes.append(f"The interval leaves out the training noise of {' and '.join(lone)}")
    if row["verdict"] == "equivalent" and row["p"] < ALPHA:
        notes.append("A real difference, but within the margin")
    if row["rate_may_explain"] and question.tries > 1:
        notes.append("A rate at which some runs failed could close the gap")
    elif row["rate_may_explain"]:
        cause = (
            "Their different rates" if row["verdict"] == "inconclusive" else "The choice of rate"
        )
        notes.append(f"{cause} could explain the gap. Crossing with sweeps=lr would settle it")
    elif row["verdict"] == "inconclusive":
        if row["low"] * row["high"] > 0:
            notes.append("Not significant after correction")
        notes.append(_advice(row, scores, question))
    return ". ".join(notes)


def _advice(row: Row, scores: Scores, question: Question) -> str:
    if not row["more_seeds_help"]:
        return "Needs more patients; more seeds help little"
    if not question.is_on_the_scale(row["detectable"]):
        return "The runs differ too much: it needs many more seeds"
    gain = f"twice as many would detect {question.amount(row['detectable_with_twice_the_seeds'])}"
    cap = scores.study.record and scores.study.record.max_seeds
    if cap and row["seeds"] >= cap:
        return f"Stopped at the cap of {cap} seeds; {gain}"
    return f"More seeds help: {gain}" + ("" if cap else ". Add them with seed=auto")
