"""The charts of an analysis. Each takes the findings of one run or of two."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from segexp.analysis.disagreement import Disagreement
from segexp.analysis.filters import similarity
from segexp.analysis.findings import Findings
from segexp.models.anatomy import Layer
from segexp.reporting.plots.colours import FAINT, INK, MUTED, PALETTE
from segexp.reporting.plots.style import new_figure, series_style, styled
from segexp.training.callbacks.gradients import BIN_EDGES, NEAR_ZERO, by_level

_MOST_TICKS = 32


@styled
def first_and_bottom(runs: Sequence[Findings]) -> Figure:
    """Charmchi's Figures 4.18 to 4.21."""
    figure, axes = new_figure(len(runs), 2, height_inches=2.1 * len(runs))
    for index, run in enumerate(runs):
        samples = run.gradients.samples
        bottom = max(samples, key=lambda layer: (layer.level, layer.is_spatial))
        layers = {"first": next(iter(samples)), "deepest": bottom}
        for panel, (word, layer) in zip(axes[2 * index :], layers.items(), strict=False):
            values = samples[layer][np.isfinite(samples[layer])]
            reach = float(np.abs(values).max(initial=0)) or 1
            counts, edges = np.histogram(values, 61, (-reach, reach))
            panel.stairs(counts / len(samples[layer]), edges, fill=True, color=PALETTE[index])
            title = run.heading(f"{layer.label}, the {word} layer that learns")
            panel.set(title=title, xlabel="Gradient", ylabel="Share of weights")
            panel.ticklabel_format(axis="x", scilimits=(-2, 3), useMathText=True)
    return figure


@styled
def histograms(runs: Sequence[Findings]) -> Figure:
    """A ridge per layer, all on one scale."""
    most = max(len(run.gradients.flows) for run in runs)
    figure, axes = new_figure(1, len(runs), height_inches=min(0.9 + 0.16 * most, 14), sharex=True)
    for index, (panel, run) in enumerate(zip(axes, runs, strict=True)):
        flows = run.gradients.flows
        for row, flow in enumerate(flows.values()):
            heights = row - 0.9 * flow.histogram / flow.histogram.max()
            panel.stairs(heights, 10**BIN_EDGES, baseline=row, fill=True, color=PALETTE[index])
        panel.axvline(NEAR_ZERO, color=MUTED, linewidth=0.8, linestyle="--")
        labels = [f"{layer.label}, level {layer.level}" for layer in flows]
        panel.set_yticks(range(len(flows)), labels, fontsize=7)
        panel.set(xscale="log", xlabel="Size of the gradient", ylim=(len(flows) - 0.7, -1.1))
        panel.set(title=_name(run), xlim=10 ** BIN_EDGES[[0, -1]])
        panel.grid(axis="y")
    return figure


@styled
def levels(runs: Sequence[Findings]) -> Figure:
    figure, (ratio, share) = new_figure(1, 2, height_inches=2.5)
    ticks = sorted({layer.level for run in runs for layer in run.gradients.flows})
    for index, run in enumerate(runs):
        flows, style = by_level(run.gradients.flows), series_style(index)
        ratio.plot(list(flows), [flow.ratio for flow in flows.values()], label=_name(run), **style)
        share.plot(list(flows), [100 * f.near_zero / f.count for f in flows.values()], **style)
    if (ratio.dataLim.intervaly > 0).any():
        ratio.set_yscale("log", nonpositive="mask")
    ratio.set(xlabel="Level", ylabel="Gradient norm / weight norm", xticks=ticks)
    share.set(xlabel="Level", ylabel="Near-zero gradients (%)", xticks=ticks, ylim=(-3, 103))
    if len(runs) > 1:
        ratio.legend()
    return figure


@styled
def recorded_levels(recorded: pd.DataFrame) -> Figure:
    """From a run's gradients.csv."""
    figure, axes = new_figure(1, 2, height_inches=2.6)
    columns = {
        "gradient_to_weight": "Gradient norm / weight norm",
        "near_zero_share": "Share of near-zero gradients",
    }
    for index, (level, rows) in enumerate(recorded.groupby("level")):
        medians = rows.groupby("step")[list(columns)].median()
        for panel, (column, label) in zip(axes, columns.items(), strict=True):
            panel.plot(
                medians[column], label=f"Level {level}", markersize=2.5, **series_style(index)
            )
            panel.set(xlabel="Step", ylabel=label)
    axes[0].set_yscale("log", nonpositive="mask")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


@styled
def uniformity(run: Findings, colour: str) -> Figure:
    figure, (alike, lost) = new_figure(2, 1, height_inches=3.8, sharex=True)
    layers = [layer for layer in run.subject.layers if layer.is_spatial]
    found, places = [similarity(layer.module.weight) for layer in layers], range(len(layers))
    low, high = np.array([one.chance_range for one in found]).T
    alike.bar(places, high - low, 0.8, low, color=FAINT, edgecolor=MUTED, label="Random kernels")
    alike.plot(places, [one.value for one in found], "o", color=colour, label="This layer")
    alike.set(ylabel="Similarity to uniform", ylim=(0, 1.05), title=_name(run))
    alike.legend(ncols=2)
    losses = run.ablation.layers
    lost.bar(places, [losses[k].dice if k in losses else np.nan for k in layers], color=colour)
    lost.axhline(0, color=INK, linewidth=0.6)
    lost.set(ylabel="Dice lost if made uniform")
    _label_layers(lost, layers)
    return figure


@styled
def disagreement(found: Disagreement) -> Figure:
    figure, (cases, *groups) = new_figure(1, 3, height_inches=2.7)
    by_case = found.by_case()
    cases.plot(by_case["dice_a"], by_case["dice_b"], "o", markersize=3.5, color=INK, alpha=0.7)
    limits = [*cases.get_xlim(), *cases.get_ylim()]
    ends = (min(limits), min(max(limits), 1.005))
    cases.plot(ends, ends, color=MUTED, linewidth=0.8)
    cases.set(xlabel="Dice of run A", ylabel="Dice of run B", title="By case", xlim=ends, ylim=ends)
    series = {"dice_a": "A and reference", "dice_b": "B and reference", "agreement": "A and B"}
    for panel, column in zip(groups, ("position", "size"), strict=True):
        rows = found.by(column).query("true_px > 0")
        for index, (name, label) in enumerate(series.items()):
            panel.plot(rows[column].astype(str), rows[name], label=label, **series_style(index))
        panel.set(ylabel="Dice", title=f"By {column}")
        panel.set_xticks(range(len(rows)), rows[column], rotation=30, ha="right", size=7)
    figure.legend(*groups[0].get_legend_handles_labels(), loc="outside lower right", ncols=3)
    return figure


def _name(run: Findings) -> str:
    return f"Run {run.letter}" if run.letter else ""


def _label_layers(panel: Any, layers: Sequence[Layer]) -> None:
    places = range(0, len(layers), -(-len(layers) // _MOST_TICKS))
    panel.set_xticks(places, [layers[place].label for place in places], fontsize=7)
