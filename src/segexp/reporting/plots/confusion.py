"""Where each class's pixels went."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from segexp.reporting.plots.style import WIDTH_INCHES, heatmap, new_figure, styled, wrapped

_MOST_NUMBERED = 30  # with more classes, the numbers would not fit their cells
_LARGEST_INCHES = 12


@styled
def confusion_matrices(counts: Mapping[str, ArrayLike], class_names: Sequence[str]) -> Figure:
    """A panel for each title's counts, shaped (true, predicted) with the background first."""
    names = [wrapped(name) for name in ("background", *class_names)]
    columns = min(len(counts), 2 if len(names) > 6 or len(counts) == 4 else 3)
    rows = math.ceil(len(counts) / columns)
    panel_inches = min(0.5 + 0.22 * max(len(names), 5), _LARGEST_INCHES)
    figure, panels = new_figure(
        rows,
        columns,
        height_inches=0.9 + rows * panel_inches,
        width_inches=WIDTH_INCHES if columns > 1 else 1.6 + panel_inches,
    )
    for index, (axes, (title, matrix)) in enumerate(zip(panels, counts.items(), strict=False)):
        pixels = np.asarray(matrix)
        shares = 100 * pixels / np.maximum(pixels.sum(axis=1, keepdims=True), 1)
        texts = {cell: f"{share:.0f}" for cell, share in np.ndenumerate(shares) if share >= 0.5}
        heatmap(axes, shares, texts if len(names) <= _MOST_NUMBERED else {}, 0, 100)
        axes.set_title(wrapped(title, 84 // columns), fontsize=7.5)
        if index % columns == 0:
            axes.set_yticks(range(len(names)), names)
            axes.set_ylabel("Reference")
        if index >= len(counts) - columns:
            axes.set_xticks(
                range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor"
            )
    for axes in panels[len(counts) :]:
        axes.remove()
    figure.supxlabel("Prediction, in % of the row's pixels", fontsize="medium")
    return figure
