"""All that a report concludes from one study."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from segexp.errors import UserError, unknown_name
from segexp.reporting.outcomes import FAILURES
from segexp.reporting.scores import METRICS, Metric, Scores
from segexp.reporting.verdicts import baseline as comparisons
from segexp.reporting.verdicts.baseline import Question, Row
from segexp.reporting.verdicts.budgets import Budgets, across_budgets, still_rising
from segexp.reporting.verdicts.display import DisplayNames
from segexp.reporting.verdicts.effects import effects
from segexp.reporting.verdicts.rates import (
    Ladder,
    at_best_rates,
    ladders,
    recorded_tunings,
    swept_tunings,
)
from segexp.reporting.verdicts.recipe import Recipe
from segexp.specs.report import ReportSpec


@dataclass(frozen=True)
class Findings:
    scores: Scores  # what is compared: where the rate is swept, each variant at its best
    all_rates: Scores
    ladders: dict[str, Ladder]  # by the variants of `scores`
    question: Question
    names: DisplayNames

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        return comparisons.against_baseline(self.scores, self.question)

    @cached_property
    def rows(self) -> list[Row]:
        """Each variant's verdict, and after it the one among survivors. `runs` says which."""
        survivors = {}
        if self.scores.having(*FAILURES):
            frame = comparisons.among_survivors(self.scores, self.question)
            survivors = {row["variant"]: row for row in frame.to_dict("records")}
        rows = []
        for row in self.verdicts.to_dict("records"):
            rows.append(row | {"runs": "all"})
            if row["variant"] in survivors:
                rows.append(survivors[row["variant"]] | {"runs": "survivors"})
        return rows

    @cached_property
    def by_class(self) -> pd.DataFrame:
        return comparisons.by_class(self.scores, self.question, self.verdicts)

    @cached_property
    def effects(self) -> pd.DataFrame:
        return effects(self.scores, self.question, self.names)

    @cached_property
    def budgets(self) -> Budgets | None:
        return across_budgets(self.scores, self.question, self.verdicts)

    @cached_property
    def history(self) -> pd.DataFrame:
        return self.scores.read_all(lambda folder: folder.history)

    @cached_property
    def still_rising(self) -> list[str]:
        return still_rising(self.scores, self.history)

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe(self.scores)

    @cached_property
    def unfiltered(self) -> pd.DataFrame | None:
        """The verdicts without post-processing. None if there is none, or no such scores."""
        scores = self.scores.rescored("unfiltered") if self.recipe.may_postprocess else None
        if scores is None or not scores.has(self.question.metric):
            return None
        return comparisons.against_baseline(scores, self.question)

    @property
    def changes_without_postprocessing(self) -> list[str]:
        """Each verdict that changes, in words."""
        if self.unfiltered is None:
            return []
        columns = self.verdicts["variant"], self.verdicts["verdict"], self.unfiltered["verdict"]
        return [
            f"{variant} is {without} instead of {verdict}"
            for variant, verdict, without in zip(*columns, strict=True)
            if verdict != without
        ]


def examine(scores: Scores, spec: ReportSpec, names: DisplayNames | None = None) -> Findings:
    """`scores` come with the names that the study gave, and may have external rows."""
    names, record = names or DisplayNames(), scores.study.record
    metric = _metric(scores, spec.metric)
    margin = record.margin if record else comparisons.DEFAULT_MARGIN
    margin = spec.margin or (comparisons.DEFAULT_DISTANCE_MARGIN if metric.is_distance else margin)

    found = ladders(scores)
    compared = at_best_rates(scores, found) if found else scores
    shown = {name: names.variant(name, axes) for name, axes in compared.variants.items()}
    known = {name: name for name in shown.values()} | shown
    known |= {variant: shown[name] for name, ladder in found.items() for variant in ladder.rates}
    baseline = spec.baseline or (record.baseline if record else scores.present[0])
    if baseline not in known:
        raise unknown_name("baseline", baseline, known)

    tries = max((len(ladder.rates) for ladder in found.values()), default=1)
    tunings = swept_tunings(scores, found) if found else recorded_tunings(scores)
    tunings = {shown[name]: tuning for name, tuning in tunings.items()}
    question = Question(known[baseline], metric, margin, tries, tunings)
    compared = names.applied(compared)
    found = {shown[name]: ladder for name, ladder in found.items()}
    return Findings(compared, names.applied(scores) if found else compared, found, question, names)


def _metric(scores: Scores, column: str) -> Metric:
    metric = METRICS[column]
    if scores.has(metric):
        return metric
    other = scores.distance(column.partition("_")[0]) if metric.is_distance else metric
    if scores.has(other):
        unit = "pixels" if other.distance_unit == "px" else "millimetres"
        raise UserError(f"The distances of these data are in {unit}. Use metric={other.column}.")
    raise UserError(
        f"metric={column} needs millimetres, and the voxel spacing of this data is unknown. Use "
        "metric=dice."
    )
