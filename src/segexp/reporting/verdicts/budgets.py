"""Whether a verdict depends on the length of training."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from segexp.reporting.scores import Scores
from segexp.reporting.verdicts.baseline import Question, Row, against_baseline
from segexp.statistics.contrasts import ScoreArray

SLOWER, FASTER, WIDENS = "learns more slowly", "learns faster", "the gap widens"
STEEP_GAIN = 0.02  # in Dice, over the last quarter of training

_LEAST_CHANGE = 0.25  # of the gap at the smallest budget


@dataclass(frozen=True)
class Budgets:
    verdicts: pd.DataFrame  # a row for each other variant and `budget`
    trends: dict[str, str]  # for the variants whose gap changes

    @property
    def smallest(self) -> float:
        return float(self.verdicts["budget"].min())

    def early_difference(self, variant: str) -> float:
        early = self.verdicts[self.verdicts["budget"] == self.smallest]
        return float(early.set_index("variant")["difference"][variant])


def across_budgets(scores: Scores, question: Question, verdicts: pd.DataFrame) -> Budgets | None:
    """`verdicts` are those at the largest budget."""
    if not scores.shorter or verdicts.empty:
        return None
    frames = {share: against_baseline(short, question) for share, short in scores.shorter.items()}
    shortest = scores.shorter[min(frames)]
    both = ScoreArray(pd.concat([_values(one, question) for one in (shortest, scores)]))

    early_rows, trends = frames[shortest.budget].set_index("variant"), {}
    for late in verdicts[verdicts["variant"].isin(early_rows.index)].to_dict("records"):
        name = late["variant"]
        late_pair, early_pair = (
            ((one.budget, name), (one.budget, question.baseline)) for one in (scores, shortest)
        )
        change = both.interaction([late_pair], [early_pair]).estimate
        early = early_rows.loc[name].to_dict()
        if trend := _trend(early, late, float(change.standard_error), question):
            trends[name] = trend
    frames[scores.budget] = verdicts
    rows = pd.concat([frame.assign(budget=share) for share, frame in frames.items()])
    return Budgets(rows[rows["difference"].notna()], trends)


def still_rising(scores: Scores, history: pd.DataFrame) -> list[str]:
    """The variants whose median run gained `STEEP_GAIN` in the last quarter of its steps."""
    curves = history.reindex(columns=["variant", "fold", "seed", "step", "val_mean_dice"]).dropna()
    gains: dict[str, list[float]] = {}
    for (variant, *_), curve in curves.groupby(["variant", "fold", "seed"]):
        steps, dice = curve["step"].to_numpy(float), curve["val_mean_dice"].to_numpy(float)
        gains.setdefault(variant, []).append(dice[-1] - np.interp(0.75 * steps[-1], steps, dice))
    return [name for name in scores.present if np.median(gains.get(name, 0)) > STEEP_GAIN]


def _values(scores: Scores, question: Question) -> pd.DataFrame:
    values = scores.by_patient(question.metric).values()
    return values.assign(variant=[(scores.budget, name) for name in values["variant"]])


def _trend(early: Row, late: Row, standard_error: float, question: Question) -> str:
    """A trend qualifies a verdict and is none itself, so it needs only one standard error."""
    side = np.sign(early["difference"])
    is_behind = (side > 0) == question.metric.is_distance
    if ("worse" if is_behind else "better") not in (early["verdict"], late["verdict"]):
        return ""
    narrowing = side * (early["difference"] - late["difference"])
    if not abs(narrowing) > np.maximum(standard_error, _LEAST_CHANGE * abs(early["difference"])):
        return ""
    if narrowing < 0:
        return WIDENS
    return SLOWER if is_behind else FASTER
