"""Learning curves, and what each variant costs."""

from collections.abc import Sequence

from segexp.reporting.page import SavingPage
from segexp.reporting.plots.scores import dice_against_cost
from segexp.reporting.plots.training import learning_curves
from segexp.reporting.scores import DICE
from segexp.reporting.sections.scores import SPREAD, Column, by_variant, metric_columns, selection
from segexp.reporting.verdicts.findings import Findings

_COSTS = {
    "trainable_parameters": Column("Trainable parameters", "trainable_parameters", 0, False),
    "frozen_parameters": Column("Frozen parameters", "frozen_parameters", 0, False),
    "train_seconds": Column("Training (s)", "train_seconds", 0),
    "train_ms_per_step": Column("Training (ms/step)", "train_ms_per_step", 1),
    "predict_ms_per_slice": Column("Prediction (ms/slice)", "predict_ms_per_slice", 1),
}


def add_training(page: SavingPage, findings: Findings, variants: Sequence[str]) -> None:
    scores, named = findings.scores, selection(findings, variants)
    page.section("Training and cost")
    page.saved_figure(
        "learning_curves",
        learning_curves(findings.history, variants),
        "Lines are medians over runs, and bands span all runs. The final scores use every case, "
        f"so they differ from the curves' ends.{named}",
    )
    columns = metric_columns(DICE, scores.distance("hd")) | _COSTS
    caption = f"Size and time. {SPREAD} Times depend on what else the machine was doing."
    page.saved_table("cost", by_variant(scores, columns, caption))
    page.saved_figure(
        "cost",
        dice_against_cost(scores, variants),
        f"Dice against cost. Bars are one standard deviation over seeds.{named}",
    )
