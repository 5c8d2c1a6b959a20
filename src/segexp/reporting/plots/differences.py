"""Differences from the baseline. A function returns None where its figure does not apply."""

import math
from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from segexp.reporting.plots.colours import BLUE, FAINT, GREEN, MUTED, VERMILION
from segexp.reporting.plots.style import new_figure, styled, wrapped
from segexp.reporting.verdicts.baseline import Question, Row

_VERDICT_STYLES = {"better": (BLUE, "^"), "worse": (VERMILION, "v"), "equivalent": (GREEN, "s")}
_ZOOM = 5  # intervals this many times shorter than the longest get a panel of their own
_PANELS_PER_ROW = 4


@styled
def forest(rows: Sequence[Row], question: Question) -> Figure | None:
    """`rows` are verdicts, each with a `label`."""
    rows = [row for row in rows if pd.notna(row["difference"])]
    if not rows:
        return None
    labels = [wrapped(row["label"]) for row in rows]
    row_inches = 0.14 + 0.14 * max(label.count("\n") + 1 for label in labels)
    reaches = pd.DataFrame(rows)[["low", "difference", "high"]].abs().max(axis=1)
    near = reaches[reaches < reaches.max() / _ZOOM]
    # One collapsed variant would squeeze all other intervals to dots.
    figure, panels = new_figure(
        1, 1 if near.empty else 2, height_inches=0.85 + row_inches * len(rows), sharey=True
    )
    for axes in panels:
        axes.axvspan(-question.margin, question.margin, color=FAINT, linewidth=0)
        axes.axvline(0, color=MUTED, linewidth=0.8)
        axes.spines["left"].set_visible(False)
        axes.tick_params(axis="y", length=0)
        axes.locator_params(axis="x", nbins=8 // len(panels), steps=[1, 2, 5, 10])
    if not near.empty:
        reach = 1.15 * max(near.max(), question.margin)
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
    title = f"Difference in {question.metric.label} from {wrapped(question.baseline, 80)}"
    figure.supxlabel(title, fontsize="medium")
    return figure


@styled
def against_budget(verdicts: pd.DataFrame, question: Question) -> Figure:
    """A panel for each variant. `verdicts` has a row for each variant and `budget`."""
    count, shares = verdicts["variant"].nunique(), sorted(verdicts["budget"].unique())
    columns = min(count, _PANELS_PER_ROW)
    rows = math.ceil(count / columns)
    figure, panels = new_figure(rows, columns, height_inches=0.6 + 1.9 * rows)
    for axes, (variant, points) in zip(
        panels, verdicts.groupby("variant", sort=False), strict=False
    ):
        axes.axhspan(-question.margin, question.margin, color=FAINT, linewidth=0)
        axes.axhline(0, color=MUTED, linewidth=0.8)
        places = [shares.index(share) for share in points["budget"]]
        axes.plot(places, points["difference"], ":", color=MUTED, linewidth=1)
        for x, row in zip(places, points.to_dict("records"), strict=True):
            colour, marker = _VERDICT_STYLES.get(row["verdict"], (MUTED, "o"))
            axes.plot([x, x], [row["low"], row["high"]], color=colour, linewidth=1.8)
            axes.plot(x, row["difference"], marker, color=colour, ms=6)
        axes.set_xticks(range(len(shares)), [f"{share:.0%}" for share in shares])
        axes.set_xlim(-0.4, len(shares) - 0.6)
        axes.set_title(wrapped(str(variant), 96 // columns), fontsize=8)
    for axes in panels[count:]:
        axes.remove()
    figure.supxlabel("Share of the training budget", fontsize="medium")
    figure.supylabel(f"Difference in {question.metric.label}", fontsize="medium")
    return figure
