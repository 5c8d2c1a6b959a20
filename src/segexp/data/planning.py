"""Classes, grid and normalisation: the user's choice, else the reader's, else the data's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segexp.data.readers.base import Reader
from segexp.data.survey import Survey, looks_like_hounsfield
from segexp.errors import UserError, unknown_name
from segexp.specs.data import Intensity, Plan, SliceAxis
from segexp.volumes.volume import plane_of

MAX_CLASSES = 255
_LONGEST_SIDE = 256  # larger slices are shrunk to about this, to keep runs cheap
_PATCH_STEP = 32
_IN_PLANE_AXES = {"axial": [1, 2], "coronal": [0, 2], "sagittal": [0, 1]}


@dataclass(frozen=True)
class _InPlane:
    """Each case's (rows, columns) measures."""

    shapes: np.ndarray
    extents: np.ndarray
    spacings_mm: np.ndarray | None


def make_plan(reader: Reader, surveys: Sequence[Survey]) -> Plan:
    spec = reader.spec
    planes = [plane_of(survey.shape, survey.spacing_mm) for survey in surveys]
    common: SliceAxis = planes[0] if len(set(planes)) == 1 else "coarsest"
    slice_axis = spec.slice_axis or reader.slice_axis or common
    in_plane = _in_plane(surveys, slice_axis)
    spacing_mm, resize = _grid(reader, in_plane)

    scales = np.ones_like(in_plane.shapes)
    if resize:
        scales = np.array(resize) / in_plane.shapes
    elif spacing_mm and in_plane.spacings_mm is not None:
        scales = in_plane.spacings_mm / spacing_mm
    shapes = np.array([spec.crop]) if spec.crop else np.rint(in_plane.shapes * scales)
    if spec.patch_size == "whole":
        patch_size = tuple(int(side) for side in shapes.max(axis=0))
    else:
        patch_size = spec.patch_size or _patch_size(shapes, in_plane.extents * scales)

    return Plan.parse(
        {
            "dataset": spec.name,
            "classes": _classes(reader, surveys),
            "intensity": [_intensity(reader, surveys, c) for c in range(len(surveys[0].ranges))],
            "slice_axis": slice_axis,
            "spacing_mm": spacing_mm,
            "resize": resize,
            "crop": spec.crop,
            "patch_size": patch_size,
            "whole_slices": spec.patch_size == "whole",
            "context": spec.context,
            "repeat_channels": spec.repeat_channels,
            "headerless_axes": reader.headerless_axes,
            **reader.plan_facts,
        }
    )


def default_batch_size(plan: Plan) -> int:
    """About as many pixels as eight patches of 128 x 128, in a multiple of 4 from 8 to 16."""
    return min(max(4 * (2 * 128**2 // math.prod(plan.patch_size)), 8), 16)


def _in_plane(surveys: Sequence[Survey], slice_axis: SliceAxis) -> _InPlane:
    axes = np.array([_IN_PLANE_AXES[plane_of(s.shape, s.spacing_mm, slice_axis)] for s in surveys])

    def pick(values: list) -> np.ndarray:
        return np.take_along_axis(np.array(values, float), axes, axis=1)

    spacings = [survey.spacing_mm for survey in surveys]
    return _InPlane(
        pick([survey.shape for survey in surveys]),
        pick([survey.foreground_extent for survey in surveys]),
        pick(spacings) if all(spacings) else None,
    )


def _grid(reader: Reader, in_plane: _InPlane) -> tuple[float | None, tuple[int, ...] | None]:
    spec = reader.spec
    if spec.resize or spec.spacing_mm == "native":
        return None, spec.resize
    if in_plane.spacings_mm is None:
        if spec.spacing_mm:
            raise UserError("data.spacing_mm cannot apply: these files hold no spacing.")
        shape = np.median(in_plane.shapes, axis=0)
        shrunk = tuple(round(side * _LONGEST_SIDE / shape.max()) for side in shape)
        return None, shrunk if shape.max() > 1.25 * _LONGEST_SIDE else None
    if spec.spacing_mm:
        return spec.spacing_mm, None
    median_mm = np.median(in_plane.spacings_mm)
    field_mm = np.median((in_plane.shapes * in_plane.spacings_mm).max(axis=1))
    return float(f"{max(median_mm, field_mm / _LONGEST_SIDE):.5g}"), None


def _patch_size(shapes: np.ndarray, extents: np.ndarray) -> tuple[int, ...]:
    """Room for the structures with some surroundings, and no more than the slice."""
    wanted = np.clip(1.2 * np.median(extents, axis=0), 96, 160)
    sides = np.minimum(wanted, np.median(shapes, axis=0) - _PATCH_STEP / 2)
    return tuple(max(math.ceil(side / _PATCH_STEP), 2) * _PATCH_STEP for side in sides)


def _classes(reader: Reader, surveys: Sequence[Survey]) -> dict[int, str]:
    found = sorted({label for survey in surveys for label in survey.labels})
    names = reader.label_names or {label: f"class_{label}" for label in found}
    ids = {name.lower(): label for label, name in names.items()}
    ids |= {str(label): label for label in names}
    wanted = reader.spec.classes or reader.default_classes or "all"
    chosen = list(names.values() if wanted == "all" else wanted)
    for name in chosen:
        if name.lower() not in ids:
            raise unknown_name("class", name, names.values())
    classes = {ids[name.lower()]: names[ids[name.lower()]] for name in chosen}
    if not classes.keys() & set(found):
        raise UserError("No label map holds any of the classes to segment.")
    if len(classes) > MAX_CLASSES:
        raise UserError(
            f"The label maps hold {len(classes)} different values; the limit is {MAX_CLASSES}. "
            "Are images and labels swapped?"
        )
    return classes


def _intensity(reader: Reader, surveys: Sequence[Survey], channel: int) -> Intensity:
    spec = reader.spec
    low, high = np.median([survey.ranges[channel] for survey in surveys], axis=0)
    declared = spec.modality or (reader.modalities and reader.modalities[channel])
    is_ct = declared == "ct" if declared else low < -500
    hounsfield = bool(is_ct and looks_like_hounsfield(low, high))
    hounsfield |= "headerless_windowed" in reader.plan_facts
    method = spec.normalization or ("window" if hounsfield or spec.window_hu else "zscore")
    if method != "window":
        return Intensity(method=method, hounsfield=hounsfield)
    if "headerless_windowed" in reader.plan_facts and spec.window_hu not in (
        None,
        reader.window_hu,
    ):
        raise UserError("data.window_hu cannot apply: these files are already windowed.")
    window = spec.window_hu or reader.window_hu
    if window is None:
        ranges = [s.foreground_ranges[channel] for s in surveys if s.foreground_ranges]
        lowest, highest = np.median(ranges, axis=0)
        margin = max(0.25 * (highest - lowest), 50)  # what surrounds a structure shows its edge
        window = (round(lowest - margin), round(highest + margin))
    return Intensity(method=method, window_hu=window, hounsfield=hounsfield)
