"""A study's learning curves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from segexp.reporting.plots.style import legend_below, new_figure, series_style, styled

_CURVE_POINTS = 100


@styled
def learning_curves(history: pd.DataFrame, variants: Sequence[str]) -> Figure | None:
    if history.empty:
        return None
    figure, panels = new_figure(1, 2, height_inches=2.6)
    titles = {"loss": "Training loss", "val_mean_dice": "Dice on a few validation cases"}
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        logged = history.reindex(columns=["variant", "fold", "seed", "step", column])
        logged = logged[np.isfinite(logged[column].astype(float))]
        for index, variant in enumerate(variants):
            band = _band(logged[logged["variant"] == variant], column)
            style = series_style(index) | ({"marker": ""} if len(band) > 12 else {})
            axes.plot(band["step"], band["median"], **style)
            axes.fill_between(*(band[c] for c in ("step", "min", "max")), **_shade(index))
        if column == "loss" and not logged.empty:
            # A diverging run's loss would flatten all other curves.
            usual = logged.groupby(["variant", "fold", "seed"])[column].max().median()
            if logged[column].max() > 2 * usual > 0:
                axes.set_ylim(min(0, logged[column].min()), 2 * usual)
        axes.set(xlabel="Step", ylabel=title)
        axes.grid(axis="y")
    legend_below(figure, variants, [series_style(index) for index in range(len(variants))])
    return figure


def _band(logged: pd.DataFrame, column: str) -> pd.DataFrame:
    """The median and range over runs, after averaging long curves down to a plottable length."""
    steps = logged["step"].astype(float)
    window = steps.rank(method="dense") // math.ceil((steps.nunique() + 1) / _CURVE_POINTS)
    points = logged[["step", column]].astype(float)
    runs = points.groupby([window.rename("window"), logged["fold"], logged["seed"]]).mean()
    band = runs[column].groupby("window").agg(["median", "min", "max"])
    return band.assign(step=runs["step"].groupby("window").median())


def _shade(index: int) -> dict[str, Any]:
    return {"color": series_style(index)["color"], "alpha": 0.14, "linewidth": 0}
