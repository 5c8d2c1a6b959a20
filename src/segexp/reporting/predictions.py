"""What `predict` draws and measures beside a label map."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segexp.files import write_text
from segexp.metrics.cardiac import Measures, cine_phases, ventricular_function
from segexp.records.tables import write_table
from segexp.reporting.plots.overlays import around_structures, overlay, save_image, sheet

_COLUMNS, _MOST_TILES = 4, 12


def draw_overlay(
    path: Path, images: Sequence[np.ndarray], indices: np.ndarray, title: str, names: Sequence[str]
) -> None:
    """The labelled slices of a volume, or the middle one through a cine. Both take frames first."""
    labelled = np.flatnonzero(indices.any(axis=(0, 2, 3))).tolist() or range(indices.shape[1])
    if len(images) > 1:
        middle = labelled[len(labelled) // 2]
        places = {f"frame {frame + 1}": (frame, middle) for frame in _spread(range(len(images)))}
    else:
        places = {f"slice {index + 1}": (0, index) for index in _spread(labelled)}
    view = around_structures(*indices)[1:]
    tiles = [
        (caption, overlay(images[frame][index][view].astype(float), indices[frame, index][view]))
        for caption, (frame, index) in places.items()
    ]
    rows = [tiles[start : start + _COLUMNS] for start in range(0, len(tiles), _COLUMNS)]
    save_image(sheet(rows, title, names), path)


def write_cine(stem: Path, frames: Sequence[Measures], note: str) -> dict[str, float]:
    """`STEM_volumes.csv`, its plot and `STEM_function.json`. A `note` marks them as synthetic."""
    from segexp.reporting.plots.cardiac import volume_curve
    from segexp.reporting.plots.style import save_figure

    ed, es = cine_phases(frames)
    function = {"ed_frame": ed + 1, "es_frame": es + 1}
    measures = function | ventricular_function(frames[ed], frames[es])
    marks = {"synthetic": True} if note else {}
    rows = [{"frame": number, **frame, **marks} for number, frame in enumerate(frames, start=1)]
    write_table(Path(f"{stem}_volumes.csv"), rows)
    save_figure(volume_curve(frames, note), Path(f"{stem}_volumes"), ("png",))
    record = {name: None if math.isnan(value) else value for name, value in measures.items()}
    write_text(Path(f"{stem}_function.json"), json.dumps(record | marks, indent=2) + "\n")
    return measures


def _spread(items: Sequence[int]) -> list[int]:
    places = np.linspace(0, len(items) - 1, min(len(items), _MOST_TILES))
    return [items[round(place)] for place in places]
