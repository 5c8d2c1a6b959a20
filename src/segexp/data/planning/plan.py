"""Classes, grid and normalisation: the user's choice, else the reader's, else the data's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from segexp.data.labels import MAX_CLASSES, LabelScheme
from segexp.data.planning.normalisation import plan_intensity
from segexp.data.planning.trials import TrainingLabels
from segexp.data.readers.base import Description
from segexp.data.survey import Survey
from segexp.errors import UserError
from segexp.specs.data import DataSpec, Plan, SliceAxis
from segexp.volumes.volume import plane_of

LEAST_CEILING = 0.95  # the Dice that each class must keep on a grid that nobody asked for
_LONGEST_SIDE = 256  # larger slices are shrunk to about this, to keep runs cheap
_WORTH_SHRINKING = 1.25
_PATCH_STEP = 32
_IN_PLANE_AXES = {"axial": [1, 2], "coronal": [0, 2], "sagittal": [0, 1]}


@dataclass(frozen=True)
class _InPlane:
    """Each case's (rows, columns) measures."""

    shapes: np.ndarray
    extents: np.ndarray
    spacings_mm: np.ndarray | None


@dataclass(frozen=True)
class _Resampling:
    """To a spacing, to a size, or not at all."""

    spacing_mm: float | None = None
    resize: tuple[int, ...] | None = None

    def scales(self, in_plane: _InPlane) -> np.ndarray:
        if self.resize:
            return np.array(self.resize) / in_plane.shapes
        if self.spacing_mm and in_plane.spacings_mm is not None:
            return in_plane.spacings_mm / self.spacing_mm
        return np.ones_like(in_plane.shapes)


def make_plan(
    spec: DataSpec, description: Description, scans: Sequence[Survey], labels: TrainingLabels
) -> Plan:
    """`scans` are all outside the test set. They give the list of classes, and what is read from
    headers and images, so that folds agree on it. Of label maps, only `labels` have a say."""
    training = list(labels.surveys.values())
    scheme = _label_scheme(spec, description, scans)
    if not any(survey.labels.keys() & scheme.classes for survey in training):
        raise UserError("No training label map holds any of the classes to segment.")
    planes = [plane_of(survey.shape, survey.spacing_mm) for survey in scans]
    common: SliceAxis = planes[0] if len(set(planes)) == 1 else "coarsest"
    slice_axis = spec.slice_axis or description.slice_axis or common
    has_neighbours = any(survey.sliced(slice_axis)[0][0] > 1 for survey in scans)
    settled = {
        "dataset": description.name,
        "synthetic": description.synthetic,
        "classes": scheme.classes,
        "regions": scheme.regions,
        "ignore_label": scheme.ignore,
        "intensity": [
            plan_intensity(spec, description, channel, scans, training, scheme.classes)
            for channel in range(len(scans[0].bulks))
        ],
        "slice_axis": slice_axis,
        "crop": spec.crop,
        "whole_slices": spec.patch_size == "whole",
        "rare_share": spec.rare_share,
        "context": spec.context if has_neighbours else 0,
        "repeat_channels": spec.repeat_channels,
        "headerless_axes": description.headerless_axes,
        "headerless_windowed": description.headerless_windowed,
        "oriented": description.oriented,
        "cardiac": description.cardiac,
    }

    everyone, trained = _in_plane(scans, slice_axis), _in_plane(training, slice_axis)
    *coarser, finest = (
        Plan.parse(settled | vars(grid) | {"patch_size": _patch(spec, grid, everyone, trained)})
        for grid in _resamplings(spec, everyone)
    )
    plan = next((plan for plan in coarser if _labels_survive(labels, plan)), finest)
    if plan.cardiac:
        plan = plan.model_copy(update={"in_one_piece": labels.in_one_piece(plan)})
    return plan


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


def _resamplings(spec: DataSpec, in_plane: _InPlane) -> Iterator[_Resampling]:
    """The user's choice, or else the candidates from the cheapest to the scans' own pixels."""
    if spec.resize or spec.spacing_mm == "native":
        yield _Resampling(resize=spec.resize)
    elif in_plane.spacings_mm is None:
        if spec.spacing_mm:
            raise UserError("data.spacing_mm cannot apply: these files hold no spacing.")
        shape = np.median(in_plane.shapes, axis=0)
        for factor in _shrinkings(shape.max() / _LONGEST_SIDE):
            yield _Resampling(resize=tuple(max(round(side / factor), 8) for side in shape))
        yield _Resampling()
    elif spec.spacing_mm:
        yield _Resampling(spec.spacing_mm)
    else:
        median_mm = np.median(in_plane.spacings_mm)
        field_mm = np.median((in_plane.shapes * in_plane.spacings_mm).max(axis=1))
        most = max(field_mm / _LONGEST_SIDE / median_mm, 1)
        for factor in dict.fromkeys([most, *_shrinkings(most), 1]):
            yield _Resampling(float(f"{factor * median_mm:.5g}"))
        yield _Resampling()


def _shrinkings(factor: float) -> Iterator[float]:
    """Each leaves twice the pixels of the one before."""
    while factor > _WORTH_SHRINKING:
        yield factor
        factor /= math.sqrt(2)


def _labels_survive(labels: TrainingLabels, plan: Plan) -> bool:
    uncropped = plan.model_copy(update={"crop": None})  # no spacing makes up for a user's crop
    return min(labels.ceilings(uncropped).values()) >= LEAST_CEILING


def _patch(
    spec: DataSpec, grid: _Resampling, everyone: _InPlane, trained: _InPlane
) -> tuple[int, ...]:
    """By default, room for the structures with some surroundings, and no more than the slice."""
    shapes = np.rint([spec.crop] if spec.crop else everyone.shapes * grid.scales(everyone))
    if spec.patch_size == "whole":
        return tuple(int(side) for side in shapes.max(axis=0))
    if spec.patch_size:
        return spec.patch_size
    wanted = np.clip(1.2 * np.median(trained.extents * grid.scales(trained), axis=0), 96, 160)
    sides = np.minimum(wanted, np.median(shapes, axis=0) - _PATCH_STEP / 2)
    return tuple(max(math.ceil(side / _PATCH_STEP), 2) * _PATCH_STEP for side in sides)


def _label_scheme(spec: DataSpec, description: Description, scans: Sequence[Survey]) -> LabelScheme:
    scheme = description.labels
    if not scheme.classes:
        found = sorted({label for survey in scans for label in survey.labels})
        scheme = replace(scheme, classes={label: f"class_{label}" for label in found})
    wanted = spec.classes or description.default_classes or "all"
    if wanted != "all":
        scheme = scheme.select(wanted)
    if len(scheme.classes) > MAX_CLASSES:
        raise UserError(
            f"The label maps hold {len(scheme.classes)} different values; the limit is "
            f"{MAX_CLASSES}. Are images and labels swapped?"
        )
    return scheme
