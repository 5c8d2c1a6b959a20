"""The numbers of an analysis: rounded for the page, and in full for the CSV files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from segexp.analysis.ablation import Loss
from segexp.analysis.filters import WHOLE_LAYER, similarity
from segexp.analysis.findings import Findings
from segexp.analysis.spectra import RESPONSE_SIDE, box_response, frequencies, mean_response
from segexp.reporting.table import BLANK, MINUS, Table, number
from segexp.training.callbacks.gradients import BIN_EDGES, by_level, layer_record

Record = dict[str, Any]


def _three(value: float) -> str:
    return number(value, 3)


def _count(value: float) -> str:
    return number(value, 0)


def _percent(value: float) -> str:
    return f"{number(100 * value, 1)}%"


def _tiny(value: float) -> str:
    return f"{value:.1e}".replace("-", MINUS)


# A record's key, to its heading and form on the page. Other keys are for the CSV file only.
_SHOWN: dict[str, tuple[str, Callable[[Any], str]]] = {
    "candidate": ("Change", str),
    "layers": ("Layers", str),
    "evidence": ("Evidence", str),
    "layer": ("Layer", str),
    "name": ("Name", str),
    "level": ("Level", str),
    "verdict": ("Verdict", str),
    "gradient_rms": ("RMS gradient", _tiny),
    "gradient_to_weight": ("Gradient / weight", _tiny),
    "near_zero_share": ("Near zero", _percent),
    "dice_lost": ("Dice lost", _three),
    "dice_lost_se": ("Standard error", _three),
    "lateral_dice_lost": ("Dice lost without its lateral", _three),
    "parameters_saved": ("Trainable parameters saved", _count),
    "flops_saved_share": ("Training FLOPs saved", _percent),
    "similarity": ("Similarity", _three),
    "chance": ("Random kernels", _three),
    "against_chance": ("Against those", str),
    "layer_similarity": ("As one filter", _three),
    "high_frequency_share": ("Fine detail in output", _percent),
    "case": ("Case", str),
    "position": ("Position", str),
    "size": ("Area in the slice", str),
    "slices": ("Slices", _count),
    "dice_a": ("Dice of A", _three),
    "dice_b": ("Dice of B", _three),
    "agreement": ("Dice between A and B", _three),
    "disputed_share": ("Share of disputed pixels", _percent),
}


def table(
    caption: str, records: Sequence[Mapping[Any, Any]], most_shown: int | None = None
) -> Table:
    keys = [key for key in dict.fromkeys(k for record in records for k in record) if key in _SHOWN]
    rows = [
        {_SHOWN[k][0]: BLANK if pd.isna(record.get(k)) else _SHOWN[k][1](record[k]) for k in keys}
        for record in records[:most_shown]
    ]
    words = tuple(_SHOWN[key][0] for key in keys if _SHOWN[key][1] is str)
    return Table(caption, rows, records, words)


def candidates(run: Findings) -> list[Record]:
    return [
        {"candidate": one.name, "layers": one.layers, "evidence": ", ".join(one.reasons) or "none"}
        | _lost(one.loss)
        | {"parameters_saved": one.parameters_saved, "flops_saved_share": one.flops_saved_share}
        for one in (*run.suggestion.depths, *run.suggestion.fixed)
    ]


def levels(run: Findings) -> list[Record]:
    flows, ablation = by_level(run.gradients.flows), run.ablation
    records = []
    for level in sorted({layer.level for layer in run.subject.layers}):
        record: Record = {"level": level}
        if ablation.levels:
            record |= {"verdict": run.level_verdicts.get(level)} | _lost(ablation.levels.get(level))
            record |= _lost(ablation.laterals.get(level), "lateral_dice_lost")
        records.append(record | (flows[level].measures() if level in flows else {}))
    return records


def gradients(run: Findings) -> list[Record]:
    return [layer_record(layer) | flow.measures() for layer, flow in run.gradients.flows.items()]


def filters(run: Findings) -> Iterator[Record]:
    for layer, features in run.features.items():
        each, whole = similarity(layer.module.weight), similarity(layer.module.weight, WHOLE_LAYER)
        yield {
            "layer": layer.label,
            "level": layer.level,
            "similarity": each.value,
            "chance": each.chance,
            "chance_low": each.chance_range[0],
            "chance_high": each.chance_range[1],
            "against_chance": each.verdict,
            "layer_similarity": whole.value,
            "layer_chance": whole.chance,
            **_lost(run.ablation.layers.get(layer)),
            "high_frequency_share": features.high_frequency_share,
        }


def histograms(run: Findings) -> Iterator[Record]:
    for layer, flow in run.gradients.flows.items():
        for low, high, count in zip(BIN_EDGES, BIN_EDGES[1:], flow.histogram, strict=False):
            yield {"layer": layer.label, "log10_from": low, "log10_to": high, "count": count}


def responses(run: Findings) -> Iterator[Record]:
    """Each layer's gain and the box filter's, as root mean squares over rings of frequency."""
    steps = RESPONSE_SIDE * frequencies(RESPONSE_SIDE)
    rings = np.rint(np.hypot(steps[:, None], steps))
    for layer in run.features:
        weight = layer.in_plane_kernels
        gains = {"gain": mean_response(weight), "box_gain": box_response(weight.shape[2:])}
        for ring in range(RESPONSE_SIDE // 2 + 1):
            means = {name: np.sqrt(np.mean(g[rings == ring] ** 2)) for name, g in gains.items()}
            yield {"layer": layer.label, "cycles_per_pixel": ring / RESPONSE_SIDE, **means}


def _lost(loss: Loss | None, key: str = "dice_lost") -> Record:
    return {key: loss and loss.dice, f"{key}_se": loss and loss.standard_error}
