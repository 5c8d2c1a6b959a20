"""A study's figures. A function returns None where its figure does not apply."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator

from segexp.reporting.plots.style import (
    DASHES,
    FAINT,
    INK,
    MUTED,
    PALETTE,
    WIDTH_INCHES,
    literal,
    new_figure,
    series_style,
    styled,
)
from segexp.reporting.scores import Scores
from segexp.reporting.table import number
from segexp.reporting.verdicts import Verdicts, row_label

_VERDICT_STYLES = {
    "better": (PALETTE[0], "^"),
    "worse": (PALETTE[1], "v"),
    "equivalent": (PALETTE[2], "s"),
}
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
_LABEL_CHARACTERS = 36
_LOG_SPAN = 20  # an axis whose values span this ratio is logarithmic
_CURVE_POINTS = 100
_ZOOM = 5  # intervals this many times shorter than the longest get a panel of their own


@styled
def forest(verdicts: Verdicts) -> Figure | None:
    rows = [row for row in verdicts.rows() if pd.notna(row["difference"])]
    if not rows:
        return None
    labels = [_label(row_label(row)) for row in rows]
    row_inches = 0.14 + 0.14 * max(label.count("\n") + 1 for label in labels)
    reaches = pd.DataFrame(rows)[["low", "difference", "high"]].abs().max(axis=1)
    near = reaches[reaches < reaches.max() / _ZOOM]
    # One collapsed variant would squeeze all other intervals to dots.
    figure, panels = new_figure(
        1, 1 if near.empty else 2, height_inches=0.85 + row_inches * len(rows), sharey=True
    )
    for axes in panels:
        axes.axvspan(-verdicts.margin, verdicts.margin, color=FAINT, linewidth=0)
        axes.axvline(0, color=MUTED, linewidth=0.8)
        axes.spines["left"].set_visible(False)
        axes.tick_params(axis="y", length=0)
        axes.locator_params(axis="x", nbins=8 // len(panels), steps=[1, 2, 5, 10])
    if not near.empty:
        reach = 1.15 * max(near.max(), verdicts.margin)
        panels[0].set_title("Full range")
        panels[1].set(xlim=(-reach, reach), title="Near zero")
    beside = panels[-1].get_yaxis_transform()
    for y, row in enumerate(rows):
        colour, marker = _VERDICT_STYLES.get(row["verdict"], (MUTED, "o"))
        face = colour if row["runs"] == "all" else "white"
        for axes in panels:
            axes.plot([row["low"], row["high"]], [y, y], color=colour, linewidth=1.8)
            axes.plot(row["difference"], y, marker, color=colour, markerfacecolor=face, ms=6)
        panels[-1].text(1.03, y, row["verdict"], color=colour, va="center", transform=beside)
    panels[0].set_yticks(range(len(rows)), labels)
    panels[0].set_ylim(len(rows) - 0.4, -0.6)
    title = f"Difference in {verdicts.metric.label} from {_label(verdicts.baseline, 80)}"
    figure.supxlabel(title, fontsize="medium")
    return figure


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
    _legend(figure, variants, [series_style(index) for index in range(len(variants))])
    return figure


@styled
def dice_against_cost(scores: Scores, variants: Sequence[str]) -> Figure:
    figure, panels = new_figure(1, len(_COSTS), height_inches=2.5, sharey=True)
    dice = scores.over_seeds("dice")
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
    _legend(figure, variants, styles)
    return figure


@styled
def numeric_axes(scores: Scores) -> Figure | None:
    """A panel for each numeric axis, with a line for each setting of the other axes."""
    names = scores.study.axes
    settings = {variant: scores.study.variants[variant] for variant in scores.variants}
    numeric = [
        name
        for name in names
        if all(type(values.get(name)) in (int, float) for values in settings.values())
    ]
    if not numeric:
        return None
    figure, panels = new_figure(1, len(numeric), height_inches=2.7, sharey=True)
    dice = scores.over_seeds("dice")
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
            axes.legend(curves, map(_label, lines), fontsize=7.5)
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
    dice = scores.over_seeds("dice")
    runs = [run.summary for run in scores.study.runs if run.summary.pretraining is None]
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
    _legend(figure, names, [series_style(0), *styles])
    return figure


@styled
def axis_grid(scores: Scores) -> Figure | None:
    if len(scores.study.axes) != 2:
        return None
    names, settings = scores.study.axes, scores.study.variants
    cells = {variant: [str(axes.get(name)) for name in names] for variant, axes in settings.items()}
    rows, columns = (list(dict.fromkeys(values)) for values in zip(*cells.values(), strict=True))
    if len(set(map(tuple, cells.values()))) < len(cells):
        return None  # the two axes do not tell the variants apart
    means, texts = np.full((len(rows), len(columns)), np.nan), {}
    for variant, mean, sd in scores.over_seeds("dice").itertuples():
        cell = rows.index(cells[variant][0]), columns.index(cells[variant][1])
        means[cell] = mean
        texts[cell] = number(mean, 3) + ("" if math.isnan(sd) else f"\n± {number(sd, 3)}")
    figure, [axes] = new_figure(height_inches=0.8 + 0.45 * len(rows))
    _heatmap(axes, means, texts, np.nanmin(means), np.nanmax(means))
    axes.set_yticks(range(len(rows)), map(_label, rows))
    axes.set_xticks(range(len(columns)), [_label(c, 90 // len(columns) + 4) for c in columns])
    axes.set(ylabel=literal(names[0]), xlabel=literal(names[1]))
    return figure


@styled
def confusion_matrices(scores: Scores, variants: Sequence[str]) -> Figure | None:
    counts = {
        variant: np.sum(matrices, axis=0)
        for variant in variants
        if (matrices := [s.pixel.confusion for _, s in scores.scored(variant) if s.pixel])
    }
    if not counts:
        return None
    names = [_label(name) for name in ("background", *scores.study.classes)]
    columns = min(len(counts), 2 if len(names) > 6 or len(counts) == 4 else 3)
    rows = math.ceil(len(counts) / columns)
    row_inches = 0.5 + 0.22 * max(len(names), 5)
    figure, panels = new_figure(rows, columns, height_inches=0.7 + rows * row_inches)
    for index, (axes, (variant, matrix)) in enumerate(zip(panels, counts.items(), strict=False)):
        shares = 100 * matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
        texts = {cell: f"{share:.0f}" for cell, share in np.ndenumerate(shares) if share >= 0.5}
        _heatmap(axes, shares, texts, 0, 100)
        axes.set_title(_label(variant, 84 // columns), fontsize=7.5)
        if index % columns == 0:
            axes.set_yticks(range(len(names)), names)
            axes.set_ylabel("Reference")
        if index >= len(counts) - columns:
            axes.set_xticks(
                range(len(names)), names, rotation=35, ha="right", rotation_mode="anchor"
            )
    for axes in panels[len(counts) :]:
        axes.remove()
    figure.supxlabel("Prediction", fontsize="medium")
    return figure


def _band(logged: pd.DataFrame, column: str) -> pd.DataFrame:
    """The median and range over runs, after averaging long curves down to a plottable length."""
    steps = logged["step"].astype(float)
    window = steps.rank(method="dense") // math.ceil((steps.nunique() + 1) / _CURVE_POINTS)
    points = logged[["step", column]].astype(float)
    runs = points.groupby([window.rename("window"), logged["fold"], logged["seed"]]).mean()
    band = runs[column].groupby("window").agg(["median", "min", "max"])
    return band.assign(step=runs["step"].groupby("window").median())


def _curve(axes: Axes, positions: pd.Series, dice: pd.DataFrame, index: int) -> Any:
    positions = positions.sort_values()
    points = dice.loc[positions.index]
    return axes.errorbar(
        positions, points["mean"], points["sd"], elinewidth=0.9, **series_style(index)
    )


def _heatmap(axes: Axes, values: Any, texts: dict[Any, str], low: float, high: float) -> None:
    rows, columns = values.shape
    edges = np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5
    span = (high - low) or 1
    shades = Normalize(low - 0.04 * span, low + 1.15 * span)
    axes.pcolormesh(*edges, values, cmap="Blues", norm=shades, edgecolors="white", linewidth=1)
    for (y, x), text in texts.items():
        colour = "white" if values[y, x] > low + 0.65 * span else INK
        axes.text(x, y, text, ha="center", va="center", color=colour, size=8, in_layout=False)
    axes.invert_yaxis()
    axes.set(xticks=[], yticks=[], frame_on=False)
    axes.tick_params(length=0)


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


def _shade(index: int) -> dict[str, Any]:
    return {"color": series_style(index)["color"], "alpha": 0.14, "linewidth": 0}


def _legend(figure: Figure, names: Sequence[str], styles: Sequence[dict[str, Any]]) -> None:
    """Put a legend below the figure, and make room for it."""
    labels = [_label(name, 2 * _LABEL_CHARACTERS) for name in names]
    longest = min(max(map(len, labels)), 2 * _LABEL_CHARACTERS)
    columns = max(1, min(len(labels), int(WIDTH_INCHES / (0.65 + 0.068 * longest))))
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.19 * math.ceil(lines / columns))
    handles = [Line2D([], [], **style) for style in styles]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, handlelength=2.6)


def _label(name: str, characters: int = _LABEL_CHARACTERS) -> str:
    # A long name breaks after the commas between its choices.
    spaced = name.replace(",", ", ") if len(name) > characters else name
    return literal(textwrap.fill(spaced, characters))
