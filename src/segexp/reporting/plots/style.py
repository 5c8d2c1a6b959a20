"""One look for all figures: fit for a paper, and readable without colour vision.

Draw inside a function decorated with `@styled`. Nothing here touches pyplot or global settings.
"""

import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
from cycler import cycler
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from segexp.files import replacing, write_text
from segexp.reporting.plots.colours import FAINT, INK, MUTED, PALETTE
from segexp.reporting.plots.names import Key, key_file

MARKERS = ("o", "s", "^", "D", "v", "P", "X")
DASHES = ("-", "--", "-.", ":")
WIDTH_INCHES = 7.2  # a two-column page
DPI = 200

_LABEL_CHARACTERS = 36
_SETTINGS: dict[Any, Any] = {
    "font.size": 8.5,
    "text.color": INK,
    "axes.titlesize": 9,
    "axes.labelcolor": INK,
    "axes.edgecolor": MUTED,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=PALETTE),
    "grid.color": FAINT,
    "grid.linewidth": 0.6,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


def styled[**P, T](draw: Callable[P, T]) -> Callable[P, T]:
    @wraps(draw)
    def with_settings(*args: P.args, **kwargs: P.kwargs) -> T:
        with rc_context(_SETTINGS):
            return draw(*args, **kwargs)

    return with_settings


@styled
def new_figure(
    rows: int = 1,
    columns: int = 1,
    *,
    height_inches: float = 3.0,
    width_inches: float = WIDTH_INCHES,
    **subplot_options: Any,
) -> tuple[Figure, list[Any]]:
    """A figure and its axes as a flat list, row by row."""
    figure = Figure(figsize=(width_inches, height_inches), dpi=DPI, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **subplot_options).flat)


def series_style(index: int) -> dict[str, Any]:
    """Colour, marker and dashes for the index-th series, so that colour is never the only cue."""
    return {
        "color": PALETTE[index % len(PALETTE)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": DASHES[index % len(DASHES)],
    }


def literal(name: object) -> str:
    """A user's name as a label. Matplotlib reads `$...$` as mathematics, and hides `_name`."""
    text = str(name).replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text


def wrapped(name: str, characters: int = _LABEL_CHARACTERS) -> str:
    """`literal`, on several lines. A long name breaks between its choices, and a long choice
    before its value."""
    spaced = re.sub(", ?", ", ", name) if len(name) > characters else name
    words = (w.replace("=", "=\n") if len(w) > characters else w for w in spaced.split())
    lines = " ".join(words).split("\n")
    return literal("\n".join(textwrap.fill(line, characters) for line in lines))


def legend_below(figure: Figure, names: Sequence[str], styles: Sequence[dict[str, Any]]) -> None:
    """Put a legend below the figure, and make room for it."""
    labels = [wrapped(name, 2 * _LABEL_CHARACTERS) for name in names]
    longest = min(max(map(len, labels)), 2 * _LABEL_CHARACTERS)
    columns = max(1, min(len(labels), int(figure.get_figwidth() / (0.65 + 0.068 * longest))))
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.19 * math.ceil(lines / columns))
    handles = [Line2D([], [], **style) for style in styles]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, handlelength=2.6)


def heatmap(
    axes: Axes, values: np.ndarray, texts: Mapping[Any, str], low: float, high: float
) -> None:
    """Shaded cells without ticks. `texts` are by (row, column)."""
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


@styled
def save_figure(figure: Figure, stem: Path, formats: tuple[str, ...] = ("png", "pdf")) -> Path:
    """Write `stem.png` and `stem.pdf`, and return the first one's path.

    Text that the font lacks is numbered, and its key is written beside the figure.
    """
    paths = [stem.with_name(f"{stem.name}.{suffix}") for suffix in formats]
    if key := _number_missing_text(figure).sentence():
        write_text(key_file(paths[0]), f"{key}\n")
    for path in paths:
        # Without a date, a PDF has the same bytes each time.
        metadata = {"CreationDate": None} if path.suffix == ".pdf" else None
        with replacing(path, durable=False) as scratch:
            figure.savefig(scratch, dpi=DPI, metadata=metadata)
        figure.set_layout_engine(None)  # the first format has settled the layout
    return paths[0]


def _number_missing_text(figure: Figure) -> Key:
    key = Key()
    for text in figure.findobj(Text):
        text.set_text(key.numbered(text.get_text()))
    if key.sentence():
        for axis in figure.findobj(Axis):  # it writes its tick labels anew when it is drawn
            labels = [label.get_text() for label in axis.get_majorticklabels()]
            if (numbered := list(map(key.numbered, labels))) != labels:
                axis.set_ticks(axis.get_majorticklocs(), numbered)
    return key
