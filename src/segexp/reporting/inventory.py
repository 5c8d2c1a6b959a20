"""What `check` writes: a row for every scan, and a contact sheet of labels over their images."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from segexp.data.dataset import Dataset
from segexp.data.readers.base import Case
from segexp.data.scans import class_indices, in_threads
from segexp.data.splits import Split
from segexp.records.tables import write_table
from segexp.reporting.plots.overlays import around_structures, overlay, save_image, sheet
from segexp.specs.data import Plan

_TILES_PER_ROW = 6
_AXES = ("si", "ap", "lr")


def write_inventory(
    path: Path, dataset: Dataset, classes: Mapping[int, str], split: Split | None
) -> None:
    sides = split.patients if split else {}
    side_of = {patient: side for side, patients in sides.items() for patient in patients}
    rows = []
    for case, survey in dataset.surveys.items():
        row: dict[str, Any] = {"case": case.name, "patient": case.patient, "group": case.group}
        row["split"] = side_of.get(case.patient)
        row |= zip((f"voxels_{axis}" for axis in _AXES), survey.shape, strict=True)
        spacing_mm = survey.spacing_mm or (None, None, None)
        row |= zip((f"spacing_{axis}_mm" for axis in _AXES), spacing_mm, strict=True)
        for label, name in classes.items():
            voxels = survey.labels[label].voxels if label in survey.labels else 0
            row[f"voxels_of_{name}"] = voxels
            row[f"ml_of_{name}"] = survey.voxel_ml and voxels * survey.voxel_ml
        rows.append(row | {"image": str(case.images[0]), "label": str(case.label)})
    write_table(path, rows)


def draw_contact_sheet(
    path: Path, dataset: Dataset, classes: Mapping[int, str], plan: Plan | None, count: int
) -> None:
    """Cases from all through the dataset. Where they are few, each shows several slices."""
    cases = dataset.cases("all")
    chosen = [cases[i] for i in np.linspace(0, len(cases) - 1, min(count, len(cases)), dtype=int)]
    slices_each = min(count // len(chosen), _TILES_PER_ROW)

    def tiles_of(case: Case) -> list[tuple[str, Image.Image]]:
        volumes = dataset.read(case)
        image, labels = (
            v.sliced(plan.slice_axis if plan else "coarsest").array[0] for v in volumes
        )
        indices = class_indices(labels, classes)
        shown = _telling_slices(indices, slices_each)
        view = around_structures(indices[shown])
        pairs = zip(image[shown][view].astype(np.float32), indices[shown][view], strict=True)
        captions = [f"{case.name}, slice {i}" if len(image) > 1 else case.name for i in shown]
        return [(caption, overlay(*pair)) for caption, pair in zip(captions, pairs, strict=True)]

    tiles = list(chain.from_iterable(in_threads(tiles_of, chosen)))
    rows = [tiles[start : start + _TILES_PER_ROW] for start in range(0, len(tiles), _TILES_PER_ROW)]
    kind = " (synthetic)" if dataset.description.synthetic else ""
    title = f"{dataset.name}{kind}: {len(chosen)} of {len(cases)} cases"
    save_image(sheet(rows, title, list(classes.values())), path)


def _telling_slices(indices: np.ndarray, count: int) -> list[int]:
    """From each of `count` stretches of the labelled slices, the one that shows the most."""
    areas = np.array([np.bincount(one[one > 0], minlength=256) for one in indices])
    labelled = np.flatnonzero(areas.any(axis=1))
    if len(labelled) == 0:
        return [len(indices) // 2]
    merit = np.sqrt(areas / areas.max(axis=0).clip(min=1)).sum(axis=1)
    stretches = np.array_split(labelled, min(count, len(labelled)))
    return [int(stretch[merit[stretch].argmax()]) for stretch in stretches]
