"""One verdict over several datasets."""

from collections.abc import Collection, Sequence

import pandas as pd

from segexp.errors import UserError
from segexp.reporting.verdicts.baseline import DECIDED
from segexp.reporting.verdicts.findings import Findings
from segexp.statistics.judgement import NO_VERDICT

MIXED = "mixed"
RULE = (
    "A variant is better, worse or equivalent overall only if it is so on every dataset, which "
    "needs no further correction. It is mixed if two datasets give different ones of these, and "
    "otherwise inconclusive."
)


def overall(verdicts: Collection[str]) -> str:
    if len(set(verdicts)) == 1:
        return next(iter(verdicts))
    return MIXED if len(set(verdicts) & set(DECIDED)) > 1 else "inconclusive"


def across_datasets(studies: Sequence[Findings]) -> pd.DataFrame:
    """A row for each other variant and `dataset`, with the variant's `overall` verdict."""
    _require_one_question(studies)
    variants = list(dict.fromkeys(name for one in studies for name in one.verdicts["variant"]))
    frames = [
        one.verdicts.set_index("variant").reindex(variants).assign(dataset=one.scores.dataset)
        for one in studies
    ]
    frame = pd.concat(frames).rename_axis("variant").reset_index()
    frame["verdict"] = frame["verdict"].fillna(NO_VERDICT)
    return frame.assign(overall=frame.groupby("variant")["verdict"].transform(overall))


def _require_one_question(studies: Sequence[Findings]) -> None:
    first, datasets = studies[0], [one.scores.dataset for one in studies]
    for one in studies:
        pair = f"{first.scores.study.name} and {one.scores.study.name}"
        if one.question.baseline != first.question.baseline:
            raise UserError(
                f"{pair} have different baselines, {first.question.baseline} and "
                f"{one.question.baseline}. Give baseline=, or one name for both with names=."
            )
        if datasets.count(one.scores.dataset) > 1:
            raise UserError(
                f"Two studies are of {one.scores.dataset}. Report each alone, or tell them apart "
                f"with names=[{one.scores.study.name}:NAME]."
            )
