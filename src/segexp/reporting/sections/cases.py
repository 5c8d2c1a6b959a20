"""The hardest cases. This section names and shows patients."""

from collections.abc import Sequence

from segexp.reporting.page import SavingPage
from segexp.reporting.scores import Scores
from segexp.reporting.table import Table, number

_HARDEST_CASES = 8


def add_cases(page: SavingPage, scores: Scores, variants: Sequence[str]) -> None:
    page.section("Worst cases")
    page.saved_table("hardest_cases", _hardest_cases(scores))
    overlays = {}
    for variant in variants:
        runs = sorted(
            scores.scored(variant), key=lambda run: run.summary.scores[scores.split].mean_dice or 0
        )
        if runs:
            caption = f"{variant}: its median run's worst validation case."
            overlays[caption] = runs[len(runs) // 2].folder.figures / "worst.png"
    page.gallery({caption: png for caption, png in overlays.items() if png.exists()})


def _hardest_cases(scores: Scores) -> Table:
    dice = scores.cases.groupby(["case", "class"])["dice"].mean().unstack("class")
    dice = dice.reindex(columns=list(scores.classes)).astype(float)
    rows = [
        {"Case": str(case), "All classes": number(mean, 3)}
        | {scores.classes[name]: number(value, 3) for name, value in dice.loc[case].items()}
        for case, mean in dice.mean(axis=1).dropna().nsmallest(_HARDEST_CASES).items()
    ]
    return Table("The hardest cases. Mean Dice over all variants and runs.", rows)
