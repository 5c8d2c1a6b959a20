"""Dice against a study's axes and costs. A function returns None where it does not apply."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from segexp.reporting.plots.colours import MUTED, PALETTE
from segexp.reporting.plots.style import (
    DASHES,
    heatmap,
    legend_below,
    literal,
    new_figure,
    series_style,
    styled,
    wrapped,
)
from segexp.reporting.scores import DICE, EXTERNAL, Scores
from segexp.reporting.table import number

_COSTS = {
    "parameters": "Parameters",
    "train_flops": "Training FLOPs",
    "train_seconds": "Training time (s)",
}
_PRETRAINING = {
    "pretraining_epoch": "Pretraining epochs",
    "pretraining_images_seen": "Images seen in pretraining",
    "pretraining_top1": "Encoder's top-1 accuracy",
}
_LOG_SPAN = 20  # an axis whose values span this ratio is logarithmic


@styled
def dice_against_cost(scores: Scores, variants: Sequence[str]) -> Figure:
    figure, panels = new_figure(1, len(_COSTS), height_inches=2.5, sharey=True)
    dice = scores.over_seeds(DICE)
    hollow = {"linestyle": "", "markerfacecolor": "none", "markersize": 6}  # points may coincide
    styles = [series_style(index) | hollow for index in range(len(variants))]
    for axes, (column, title) in zip(panels, _COSTS.items(), strict=True):
        cost = scores.over_seeds(column)["mean"]
        rest = cost.index.difference(variants)
        axes.plot(cost[rest], dice["mean"][rest], ".", color=MUTED, alpha=0.5)
        for variant, style in zip(variants, styles, strict=True):
            axes.errorbar(cost[variant], *dice.loc[variant], elinewidth=0.9, **style)
        _scale_x(axes, cost, title, from_zero=True)
    panels[0].set_ylabel("Dice")
    legend_below(figure, variants, styles)
    return figure


@styled
def numeric_axes(scores: Scores) -> Figure | None:
    """A panel for each numeric axis, with a line for each setting of the other axes."""
    names = scores.axes
    settings = {variant: scores.variants[variant] for variant in scores.trained["variant"]}
    numeric = [
        name
        for name in names
        if all(type(values.get(name)) in (int, float) for values in settings.values())
    ]
    if not numeric:
        return None
    figure, panels = new_figure(1, len(numeric), height_inches=2.7, sharey=True)
    dice = scores.over_seeds(DICE)
    for axes, name in zip(panels, numeric, strict=True):
        lines: dict[str, dict[str, Any]] = {}
        for variant, values in settings.items():
            rest = ", ".join(f"{other}={values.get(other)}" for other in names if other != name)
            lines.setdefault(rest, {})[variant] = values[name]
        curves = [_curve(axes, pd.Series(x), dice, i) for i, x in enumerate(lines.values())]
        positions = pd.Series([values[name] for values in settings.values()])
        _scale_x(axes, positions, name)
        if positions.nunique() <= 8:
            axes.set_xticks(positions.unique(), [f"{x:g}" for x in positions.unique()])
        if 1 < len(lines) <= len(PALETTE):
            axes.legend(curves, map(wrapped, lines), fontsize=7.5)
    panels[0].set_ylabel("Dice")
    return figure


@styled
def pretraining_length(scores: Scores) -> Figure | None:
    lengths = {column: scores.over_seeds(column)["mean"].dropna() for column in _PRETRAINING}
    pretrained = {variant for length in lengths.values() for variant in length.index}
    lengths = {column: length for column, length in lengths.items() if length.nunique() > 1}
    if not lengths:
        return None
    figure, panels = new_figure(1, len(lengths), height_inches=2.5, sharey=True)
    dice = scores.over_seeds(DICE)
    runs = [row for row in scores.trained.itertuples() if row.run.summary.pretraining is None]
    scratch = [v for v in dict.fromkeys(run.variant for run in runs) if v not in pretrained]
    styles = [{"color": MUTED, "linestyle": dashes} for dashes in DASHES[1:]][: len(scratch)]
    for axes, (column, length) in zip(panels, lengths.items(), strict=True):
        for variant, style in zip(scratch, styles, strict=False):
            mean, sd = dice.loc[variant]
            axes.axhline(mean, linewidth=1, **style)
            axes.axhspan(mean - sd, mean + sd, color=MUTED, alpha=0.12, linewidth=0)
        _curve(axes, length, dice, 0)
        _scale_x(axes, length, _PRETRAINING[column], linear=column == "pretraining_top1")
    panels[0].set_ylabel("Dice")
    names = ["Pretrained", *(f"From scratch ({variant})" for variant in scratch[: len(styles)])]
    legend_below(figure, names, [series_style(0), *styles])
    return figure


@styled
def axis_grid(scores: Scores) -> Figure | None:
    names, external = scores.axes, scores.having(EXTERNAL)
    if len(names) != 2:
        return None
    settings = {name: axes for name, axes in scores.variants.items() if name not in external}
    cells = {variant: [str(axes.get(name)) for name in names] for variant, axes in settings.items()}
    rows, columns = (list(dict.fromkeys(values)) for values in zip(*cells.values(), strict=True))
    if len(set(map(tuple, cells.values()))) < len(cells):
        return None  # the two axes do not tell the variants apart
    means, texts = np.full((len(rows), len(columns)), np.nan), {}
    for variant, mean, sd in scores.over_seeds(DICE).drop(list(external)).itertuples():
        cell = rows.index(cells[variant][0]), columns.index(cells[variant][1])
        means[cell] = mean
        texts[cell] = number(mean, 3) + ("" if math.isnan(sd) else f"\n± {number(sd, 3)}")
    figure, [axes] = new_figure(height_inches=0.8 + 0.45 * len(rows))
    heatmap(axes, means, texts, np.nanmin(means), np.nanmax(means))
    axes.set_yticks(range(len(rows)), map(wrapped, rows))
    axes.set_xticks(range(len(columns)), [wrapped(c, 90 // len(columns) + 4) for c in columns])
    axes.set(ylabel=literal(names[0]), xlabel=literal(names[1]))
    return figure


def _curve(axes: Axes, positions: pd.Series, dice: pd.DataFrame, index: int) -> Any:
    positions = positions.sort_values()
    points = dice.loc[positions.index]
    return axes.errorbar(
        positions, points["mean"], points["sd"], elinewidth=0.9, **series_style(index)
    )


def _scale_x(
    axes: Axes, values: pd.Series, title: str, *, from_zero: bool = False, linear: bool = False
) -> None:
    least, most = values.min(), values.max()
    if not linear and most >= _LOG_SPAN * least > 0:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(
            LogLocator(subs=(1, 3) if most < 100 * least else (1,), numticks=6)
        )
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=most > 3))
        if from_zero and most > 0:
            axes.set_xlim(0, 1.15 * most)
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if most >= 1e4 else "{x:g}")
    axes.set_xlabel(literal(title))
    axes.grid(axis="y")
