"""What `predict` draws and measures beside a label map."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from segexp.files import write_text
from segexp.metrics.cardiac import VENTRICLES, Measures, cine_phases, ventricular_function
from segexp.records.tables import write_table
from segexp.reporting.plots.colours import CLASS_COLOURS
from segexp.reporting.plots.overlays import around_structures, overlay, save_image, sheet
from segexp.volumes.volume import Volume

_COLUMNS, _MOST_TILES = 4, 12


def draw_overlay(
    path: Path,
    frames: Sequence[Volume],
    indices: np.ndarray,
    reference: np.ndarray | None,
    title: str,
    names: Sequence[str],
) -> None:
    """The labelled slices of a volume, or the middle one through a cine.

    Both label maps are (frames, slices, rows, columns). Each row of the reference's tiles lies
    above the prediction's.
    """
    maps = (
        {"": indices} if reference is None else {"reference, ": reference, "prediction, ": indices}
    )
    is_labelled = np.any([labels.any(axis=(0, 2, 3)) for labels in maps.values()], axis=0)
    labelled = np.flatnonzero(is_labelled).tolist() or range(indices.shape[1])
    if len(frames) > 1:
        middle = labelled[len(labelled) // 2]
        title += f", slice {middle}"
        places = {f"frame {frame + 1}": (frame, middle) for frame in _spread(range(len(frames)))}
    else:
        places = {f"slice {index}": (0, index) for index in _spread(labelled)}
    shown = {
        kind: np.stack([labels[at] for at in places.values()]) for kind, labels in maps.items()
    }
    view = around_structures(*shown.values())
    images = [_picture(frames[frame], index)[view[1:]] for frame, index in places.values()]
    rows = []
    for start in range(0, len(places), _COLUMNS):
        for kind, stack in shown.items():
            tiles = list(zip(places, images, stack[view], strict=True))[start : start + _COLUMNS]
            rows.append([(kind + place, overlay(image, labels)) for place, image, labels in tiles])
    if len(names) > len(CLASS_COLOURS):  # colours repeat, so the legend names only what is drawn
        drawn = set(np.unique(list(shown.values())))
        names = [name if index in drawn else "" for index, name in enumerate(names, start=1)]
    save_image(sheet(rows, title, names), path)


def write_cine(stem: Path, frames: Sequence[Measures], note: str) -> dict[str, float | None]:
    """`STEM_volumes.csv`, its plot and `STEM_function.json`. A `note` marks them as synthetic.

    A ventricle that is missing from a frame would seem to eject all its blood, so it gets no
    measures and no curve, and has no say in which frames are ED and ES.
    """
    from segexp.reporting.plots.cardiac import volume_curve
    from segexp.reporting.plots.style import save_figure

    marks = {"synthetic": True} if note else {}
    rows = [{"frame": number, **frame, **marks} for number, frame in enumerate(frames, start=1)]
    write_table(Path(f"{stem}_volumes.csv"), rows)
    volumes = [name for side in VENTRICLES if (name := f"{side}_ml") in frames[0]]
    missed = [name for name in volumes if not all(frame[name] for frame in frames)]
    names = ["ed_frame", "es_frame", *ventricular_function(frames[0], frames[0])]
    function: dict[str, float | None] = dict.fromkeys(names)
    if missed != volumes:
        sound = [{k: value for k, value in frame.items() if k not in missed} for frame in frames]
        ed, es = cine_phases(sound)
        measures = ventricular_function(sound[ed], sound[es])
        function |= {"ed_frame": ed + 1, "es_frame": es + 1}
        function |= {name: value for name, value in measures.items() if not math.isnan(value)}
        save_figure(volume_curve(sound, note), Path(f"{stem}_volumes"), ("png",))
    write_text(Path(f"{stem}_function.json"), json.dumps(function | marks, indent=2) + "\n")
    return function


def _picture(frame: Volume, index: int) -> np.ndarray:
    channels = frame.array[:, index].astype(np.float32)
    return np.moveaxis(channels, 0, -1) if frame.is_picture and len(channels) == 3 else channels[0]


def _spread(items: Sequence[int]) -> list[int]:
    places = np.linspace(0, len(items) - 1, min(len(items), _MOST_TILES))
    return [items[round(place)] for place in places]
