"""The same slices under each variant, chosen by a rule that favours none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import ImageOps

from segexp.data.labels import LabelScheme, annotated_part
from segexp.errors import UserError
from segexp.inference.archive import archive_folder, read_label_map
from segexp.reporting.plots.colours import MUTED, class_colour
from segexp.reporting.plots.overlays import around_structures, overlay
from segexp.reporting.plots.style import literal, styled, wrapped
from segexp.reporting.references import References
from segexp.reporting.scores import SPLIT_NAMES, Scores
from segexp.reporting.study import Run
from segexp.reporting.table import listed

_WIDTH_INCHES = 4.8  # an LNCS column
_TILE_INCHES = 1.15  # at most, so that a figure of few variants is not tall
_LINE_INCHES = 0.12
_TILE_PIXELS = 224
_RANKS = {"hardest": 0.0, "median": 0.5, "easiest": 1.0}


@dataclass(frozen=True)
class ShownCase:
    title: str
    image: np.ndarray  # (rows, columns), and for a colour picture its channels
    truth: np.ndarray
    predictions: dict[str, np.ndarray]  # by variant
    dice: dict[str, float]  # by variant, of the whole case


@dataclass(frozen=True)
class Selection:
    dataset: str
    split: str
    class_names: list[str]
    cases: list[ShownCase]


def select_slices(
    scores: Scores, variants: Sequence[str], references: References, ranks: Sequence[str]
) -> Selection | None:
    """`ranks` are some of hardest, median and easiest. None if the runs kept no label maps."""
    runs = _first_runs(scores, variants)
    cases = scores.cases[scores.cases["fold"].isin(runs)]
    dice = cases.groupby(["fold", "case"])["dice"].mean().dropna().sort_values(kind="stable")
    if dice.empty:
        return None
    chosen = {dice.index[round(_RANKS[rank] * (len(dice) - 1))]: rank for rank in ranks}
    shown = []
    for (fold, name), rank in chosen.items():
        maps = {v: read_label_map(run.folder, scores.split, name) for v, run in runs[fold].items()}
        predictions = {variant: labels for variant, labels in maps.items() if labels is not None}
        image, truth = _reference(references, fold, name)
        if any(labels.shape != truth.shape for labels in predictions.values()):
            raise UserError(f"The kept label maps of {name} do not fit its scan.")
        predictions = {v: annotated_part(labels, truth)[0] for v, labels in predictions.items()}
        truth = annotated_part(truth, truth)[1]
        index = _fullest_slice(truth, list(predictions.values()))
        seeds = {variant: run.summary.seed for variant, run in runs[fold].items()}
        rows = cases[(cases["fold"] == fold) & (cases["case"] == name)]
        own_dice = (
            rows[rows["seed"] == rows["variant"].map(seeds)].groupby("variant")["dice"].mean()
        )
        title = f"{rank.capitalize()}: {name}" + f", slice {index}" * (len(truth) > 1)
        slices = {variant: labels[index] for variant, labels in predictions.items()}
        shown.append(ShownCase(title, image[index], truth[index], slices, own_dice.to_dict()))
    names = [scores.classes.get(name, name) for name in references.dataset.plan.class_names]
    return Selection(scores.dataset, scores.split, names, shown)


def slices_caption(selections: Sequence[Selection], ranks: Sequence[str]) -> str:
    return (
        f"The same slices of {listed(one.dataset for one in selections)} under each variant's "
        f"first seed. Rows are the {listed(ranks)} {SPLIT_NAMES[selections[0].split]} cases by "
        "mean Dice over all variants and runs, each at the slice where the reference has the most "
        "classes, and then the largest area. Numbers are the Dice of the whole case."
    )


@styled
def draw_slices(selections: Sequence[Selection]) -> Figure:
    variants = list(dict.fromkeys(v for s in selections for c in s.cases for v in c.predictions))
    rows, columns = sum(len(one.cases) for one in selections), len(variants) + 1
    tile = min(_WIDTH_INCHES / columns, _TILE_INCHES)
    titles = [wrapped(name, math.floor(tile / 0.056)) for name in ("Reference", *variants)]
    legend = [name for one in selections for name in one.class_names]
    legend_columns = max(1, int(tile * columns / (0.3 + 0.06 * max(map(len, legend)))))
    # All in inches. A row has its case's name below it.
    heading = _LINE_INCHES * max(title.count("\n") + 1 for title in titles) + 0.04
    footer = (_LINE_INCHES + 0.03) * math.ceil(len(legend) / legend_columns) + 0.06
    pitch = tile + _LINE_INCHES + 0.04
    width, height = tile * columns, heading + rows * pitch + footer
    figure = Figure(figsize=(width, height))

    def panel(row: int, column: int) -> Axes:
        left, bottom = column * tile + 0.01, height - heading - row * pitch - tile + 0.01
        box = left / width, bottom / height, (tile - 0.02) / width, (tile - 0.02) / height
        return figure.add_axes(box, xticks=[], yticks=[], frame_on=False)

    grid = [[panel(row, column) for column in range(columns)] for row in range(rows)]
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=7, pad=3)

    # Each dataset's classes go on where the last one's ended, so that one legend serves all.
    first_colour, unused_rows = 0, iter(grid)
    for selection in selections:
        for case, row in zip(selection.cases, unused_rows, strict=False):
            _draw_row(row, case, variants, first_colour)
        first_colour += len(selection.class_names)
    patches = [
        Patch(facecolor=class_colour(i + 1), edgecolor=MUTED, lw=0.3) for i in range(len(legend))
    ]
    options: dict[str, Any] = {
        "fontsize": 7,
        "handlelength": 0.9,
        "borderaxespad": 0,
        "columnspacing": 1.2,
    }
    figure.legend(
        patches, list(map(literal, legend)), loc="lower center", ncols=legend_columns, **options
    )
    return figure


def _draw_row(
    row: Sequence[Axes], case: ShownCase, variants: Sequence[str], first_colour: int
) -> None:
    row[0].annotate(
        literal(case.title), (0, 0), (0, -2), "axes fraction", "offset points", va="top", size=6.5
    )
    view = around_structures(*(one[None] for one in (case.truth, *case.predictions.values())))[1:]
    for axes, variant in zip(row, (None, *variants), strict=True):
        labels = case.truth if variant is None else case.predictions.get(variant)
        if labels is not None:
            coloured = np.where(labels > 0, labels + first_colour, 0).astype(np.uint8)
            tile = overlay(case.image[view], coloured[view], _TILE_PIXELS)
            axes.imshow(ImageOps.pad(tile, (_TILE_PIXELS, _TILE_PIXELS)), interpolation="none")
        if labels is not None and variant and not np.isnan(case.dice[variant]):
            box = {"facecolor": "black", "alpha": 0.6, "pad": 1, "linewidth": 0}
            text = axes.text(0.97, 0.04, f"{case.dice[variant]:.3f}", transform=axes.transAxes)
            text.set(color="white", size=6.5, ha="right", bbox=box)


def _first_runs(scores: Scores, variants: Sequence[str]) -> dict[str, dict[str, Run]]:
    """For the folds with the most such variants: each one's lowest seed that kept label maps."""
    folds: dict[str, dict[str, Run]] = {}
    for variant in variants:
        for run in sorted(scores.scored(variant), key=lambda run: run.summary.seed):
            if archive_folder(run.folder, scores.split).is_dir():
                folds.setdefault(str(run.summary.fold), {}).setdefault(variant, run)
    most = max(map(len, folds.values()), default=0)
    return {fold: runs for fold, runs in folds.items() if len(runs) == most}


def _reference(references: References, fold: str, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The first channel, or a picture's colours, and the class indices. Slices come first."""
    dataset = references.dataset
    image, labels = dataset.read(next(case for case in references.cases(fold) if case.name == name))
    image = image.sliced(dataset.plan.slice_axis)
    truth = LabelScheme.of(dataset.plan).indices(labels.reoriented(image.axes).array[0])
    is_colour = dataset.is_pictures and len(image.array) == 3
    shown = np.moveaxis(image.array, 0, -1) if is_colour else image.array[0]
    return shown.astype(np.float32), truth


def _fullest_slice(truth: np.ndarray, predictions: Sequence[np.ndarray]) -> int:
    """Where the reference is empty, the slice with the most false alarms."""
    labels = truth if truth.any() else np.max([truth, *predictions], axis=0)
    merits = [(len(np.unique(one[one > 0])), np.count_nonzero(one)) for one in labels]
    return merits.index(max(merits))
