"""One look for all figures: fit for a paper, and readable without colour vision.

Draw inside a function decorated with `@styled`. Nothing here touches pyplot or global settings.
"""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from cycler import cycler
from matplotlib import rc_context
from matplotlib.figure import Figure

from segexp.files import replacing

P = ParamSpec("P")
T = TypeVar("T")

# Okabe and Ito's colours, without the yellow that vanishes on white.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")
DASHES = ("-", "--", "-.", ":")
INK = "#1F2933"
MUTED = "#6B7480"
FAINT = "#E7EAEE"
WIDTH_INCHES = 7.2  # a two-column page
DPI = 200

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


def styled(draw: Callable[P, T]) -> Callable[P, T]:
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
    """A user's name as a label: matplotlib would read `$...$` as mathematics."""
    return str(name).replace("$", r"\$")


@styled
def save_figure(figure: Figure, stem: Path, formats: tuple[str, ...] = ("png", "pdf")) -> Path:
    """Write `stem.png` and `stem.pdf`, and return the first one's path."""
    paths = [stem.with_name(f"{stem.name}.{suffix}") for suffix in formats]
    for path in paths:
        with replacing(path, durable=False) as scratch:
            figure.savefig(scratch, dpi=DPI)
        figure.set_layout_engine(None)  # the first format has settled the layout
    return paths[0]
