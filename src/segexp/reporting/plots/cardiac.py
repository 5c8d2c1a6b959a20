"""Bland-Altman plots of cardiac measurements, and a cine's volume curve."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from segexp.metrics.cardiac import Measures, agreement, cine_phases, ventricular_function
from segexp.reporting.plots.colours import BLUE, GREEN, MUTED, VERMILION

_CURVES = {
    "lv_ml": ("Left ventricle", VERMILION, "o"),
    "rv_ml": ("Right ventricle", BLUE, "s"),
    "myo_ml": ("Myocardium", GREEN, "^"),
}
_TITLES = {
    **{
        f"{side}_{measure}": f"{side.upper()} {title}"
        for side in ("lv", "rv")
        for measure, title in {
            "edv_ml": "end-diastolic volume (mL)",
            "esv_ml": "end-systolic volume (mL)",
            "sv_ml": "stroke volume (mL)",
            "ef_percent": "ejection fraction (%)",
        }.items()
    },
    "myo_mass_g": "Myocardial mass (g)",
    "wall_thickness_mean_mm": "Mean wall thickness (mm)",
    "wall_thickness_max_mm": "Largest wall thickness (mm)",
}
_PANELS_PER_ROW = 4


def bland_altman(rows: Iterable[Mapping[str, Any]], note: str = "") -> Figure:
    """A panel for each measure in the rows of `cardiac.csv`, and a point for each row."""
    rows = list(rows)
    agreements = agreement(rows)
    measures = [measure for measure in _TITLES if measure in agreements]
    n_columns = max(1, min(len(measures), _PANELS_PER_ROW))
    n_rows = max(1, math.ceil(len(measures) / n_columns))
    width, height = 3.1 * n_columns + 0.9, 2.6 * n_rows + 0.7
    # Fixed margins: a layout engine would draw every panel twice.
    figure = Figure(figsize=(width, height))
    figure.subplots_adjust(0.85 / width, 0.85 / height, 1 - 0.15 / width, 1 - 0.55 / height)
    figure.subplots_adjust(wspace=0.22, hspace=0.45)
    for position, measure in enumerate(measures, start=1):
        axes = figure.add_subplot(n_rows, n_columns, position)
        _draw_agreement(axes, [row for row in rows if row["measure"] == measure], measure)
    figure.supxlabel(
        f"Mean of prediction and reference\n{note}Solid: bias. Dashed: 95% limits of agreement.",
        fontsize=10,
    )
    figure.supylabel("Prediction - reference", fontsize=10, x=0.1 / width)
    return figure


def _draw_agreement(axes: Axes, rows: list[Mapping[str, Any]], measure: str) -> None:
    found = agreement(rows)[measure]
    means = [(row["pred"] + row["true"]) / 2 for row in rows]
    errors = [row["pred"] - row["true"] for row in rows]
    axes.axhline(0, color="#CCCCCC", linewidth=0.8)
    axes.plot(means, errors, "o", color=BLUE, markersize=4, alpha=0.7, markeredgewidth=0)
    for name, style in (("bias", "-"), ("low", "--"), ("high", "--")):
        if (level := found[name]) is not None:
            axes.axhline(level, color=VERMILION, linestyle=style, linewidth=1)
    notes = [f"bias {found['bias']:+.1f}"]
    if found["low"] is not None:
        notes[0] += f" [{found['low']:+.1f}, {found['high']:+.1f}]"
    if found["correlation"] is not None:
        notes.append(f"r {found['correlation']:.2f}")
    notes.append(f"n {found['n']}")
    axes.set_title(f"{_TITLES[measure]}\n{', '.join(notes)}", fontsize=9, y=1)
    axes.locator_params(nbins=4)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def volume_curve(frames: Sequence[Measures], note: str = "") -> Figure:
    """Volumes over a cine's frames, which count from 1 as in ACDC, with ED and ES marked."""
    ed, es = cine_phases(frames)
    function = ventricular_function(frames[ed], frames[es])
    figure = Figure(figsize=(7.5, 4.2))
    figure.subplots_adjust(left=0.09, bottom=0.21, right=0.97, top=0.91)
    axes = figure.add_subplot()
    for measure, (label, colour, marker) in _CURVES.items():
        if measure in frames[0]:
            ef_percent = function.get(measure.replace("_ml", "_ef_percent"), math.nan)
            axes.plot(
                range(1, len(frames) + 1),
                [frame[measure] for frame in frames],
                color=colour,
                marker=marker,
                markersize=4,
                label=label if math.isnan(ef_percent) else f"{label}, EF {ef_percent:.0f}%",
            )
    if ed != es:  # a flat curve has no phases
        for phase, index in (("ED", ed), ("ES", es)):
            axes.axvline(index + 1, color=MUTED, linestyle=":", linewidth=1)
            above = axes.get_xaxis_transform()
            axes.text(index + 1, 1.02, f"{phase} ({index + 1})", ha="center", transform=above)
    axes.set(xlabel="Frame", ylabel="Volume (mL)", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    figure.text(0.97, 0.1, note, ha="right", color=MUTED)
    figure.legend(loc="lower center", ncols=len(_CURVES), frameon=False)
    return figure
