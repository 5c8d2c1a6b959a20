"""The figures in a run folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from segexp.evaluation.scorecard import Example
from segexp.reporting.plots.confusion import confusion_matrices
from segexp.reporting.plots.overlays import comparison, save_image
from segexp.reporting.plots.style import literal, new_figure, save_figure, series_style, styled

SYNTHETIC_NOTE = "Synthetic data. "


def draw_examples(
    folder: Path, examples: Sequence[Example], names: Sequence[str], note: str
) -> None:
    ranked = sorted(examples, key=lambda example: example.dice)
    for rank, place in (("worst", 0), ("median", len(ranked) // 2), ("best", -1)):
        example = ranked[place]
        labels = {"reference": example.truth, "prediction": example.pred}
        title = f"{note}The {rank} case, {example.case}: mean Dice {example.dice:.3f}"
        sheet = comparison(example.image, labels, title, names, example.slices)
        save_image(sheet, folder / f"{rank}.png")


@styled
def draw_curves(folder: Path, history: Sequence[Mapping[str, Any]], note: str) -> None:
    figure, (loss, dice) = new_figure(1, 2, height_inches=2.8)
    loss.plot([row["step"] for row in history], [row["loss"] for row in history])
    loss.set(xlabel="Step", ylabel="Training loss")
    validated = [row for row in history if "val_mean_dice" in row]
    columns = [key for key in validated[0] if key.startswith("val_dice_")] if validated else []
    for index, column in enumerate(columns):
        points = [row["step"] for row in validated], [row[column] for row in validated]
        dice.plot(*points, label=literal(column.removeprefix("val_dice_")), **series_style(index))
    dice.set(xlabel="Step", ylabel="Dice on a few validation cases", xlim=loss.get_xlim())
    if columns:
        dice.legend(ncols=1 + len(columns) // 6)
    _save(figure, folder / "curves", note, left=0.08, right=0.98, bottom=0.16, wspace=0.28)


@styled
def draw_accuracy(
    folder: Path,
    history: Sequence[Mapping[str, Any]],
    points: Sequence[tuple[float, float, float]],
    note: str,
) -> None:
    """Pretraining's curves, as in Hidy's Figure 2. `points` are (epoch, top-1, top-5)."""
    figure, (loss, accuracy) = new_figure(1, 2, height_inches=2.8)
    loss.plot([row["epoch"] for row in history], [row["loss"] for row in history])
    loss.set(xlabel="Epoch", ylabel="Training loss")
    epochs, *shares = np.reshape(points, (-1, 3)).T
    for index, (label, share) in enumerate(zip(("top-1", "top-5"), shares, strict=True)):
        every = len(epochs) // 20 + 1
        accuracy.plot(epochs, 100 * share, label=label, markevery=every, **series_style(index))
    accuracy.set(xlabel="Epoch", ylabel="Validation accuracy (%)", ylim=(0, 103))
    accuracy.legend()
    _save(figure, folder / "accuracy", note, left=0.08, right=0.98, bottom=0.16, wspace=0.28)


def draw_confusion(
    folder: Path, confusion: list[list[int]], names: Sequence[str], note: str
) -> None:
    save_figure(confusion_matrices({note: confusion}, names), folder / "confusion", ("png",))


def _save(figure: Figure, stem: Path, note: str, **margins: float) -> None:
    # An automatic layout would double the drawing time, which every run of a study pays.
    figure.set_layout_engine(None)
    figure.subplots_adjust(top=0.91, **margins)
    figure.suptitle(note, fontsize=9)
    save_figure(figure, stem, ("png",))
