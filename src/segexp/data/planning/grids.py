"""The grids that scans could be resampled to, and the patch that suits each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from segexp.data.survey import Survey
from segexp.specs.data import DataSpec, SliceAxis

_LONGEST_SIDE = 256  # larger slices are shrunk to about this, to keep runs cheap
_WIDEST_STRUCTURES = 160  # and until a patch shows over half of their width
_WORTH_SHRINKING = 1.25
_LONGEST_PATCH_SIDE = {2: 128, 3: 96}
_PATCH_STEP = {2: 32, 3: 16}
_DEEPEST_PATCH = 32
_NEIGHBOURS_APART = 3  # in the pixels at which the structures fit


@dataclass(frozen=True)
class Measures:
    """A row for each case, of (slices, rows, columns)."""

    shapes: np.ndarray
    extents: np.ndarray  # of its structures
    spacings_mm: np.ndarray | None

    @staticmethod
    def of(surveys: Sequence[Survey], slice_axis: SliceAxis) -> Measures:
        axes = np.array([survey.axis_order(slice_axis) for survey in surveys])

        def pick(values: list) -> np.ndarray:
            return np.take_along_axis(np.array(values, float), axes, axis=1)

        spacings = [survey.spacing_mm for survey in surveys]
        return Measures(
            pick([survey.shape for survey in surveys]),
            pick([survey.foreground_extent for survey in surveys]),
            pick(spacings) if all(spacings) else None,
        )

    def widest(self, sizes: np.ndarray) -> float:
        """The median of each case's longer in-plane side: in mm, or without a spacing in pixels."""
        lengths = sizes if self.spacings_mm is None else sizes * self.spacings_mm
        return float(np.median(lengths[:, 1:].max(axis=1)))


@dataclass(frozen=True)
class _Resampling:
    """In-plane to a spacing, to a size, or not at all; and the slices to a spacing, or not."""

    spacing_mm: float | None = None
    resize: tuple[int, ...] | None = None
    slice_spacing_mm: float | None = None

    def scales(self, cases: Measures) -> np.ndarray:
        scales = np.ones_like(cases.shapes)
        if self.resize:
            scales[:, 1:] = np.array(self.resize) / cases.shapes[:, 1:]
        if cases.spacings_mm is not None:
            for axis, mm in enumerate([self.slice_spacing_mm, self.spacing_mm, self.spacing_mm]):
                if mm:
                    scales[:, axis] = cases.spacings_mm[:, axis] / mm
        return scales

    def anisotropy(self, everyone: Measures, trained: Measures) -> float:
        """Without a spacing, structures are taken to be about as long as they are wide."""
        if everyone.spacings_mm is None:
            extents = trained.extents * self.scales(trained)
            extents = extents[extents[:, 0] > 0]
            return max(round(np.median(extents[:, 1:].min(axis=1) / extents[:, 0])), 1)
        spacings_mm = everyone.spacings_mm / self.scales(everyone)
        return _rounded(np.median(spacings_mm[:, 0] / spacings_mm[:, 1:].mean(axis=1)))


def candidate_grids(
    spec: DataSpec, everyone: Measures, trained: Measures
) -> Iterator[dict[str, Any]]:
    """A plan's fields for each grid that the user leaves open, from the cheapest to the finest."""
    for in_plane in _in_plane(spec, everyone, trained):
        for gap_mm in _slice_spacings_mm(spec, everyone, in_plane.spacing_mm):
            grid = replace(in_plane, slice_spacing_mm=gap_mm)
            patch_size = _patch(spec, grid, everyone, trained)
            anisotropy = grid.anisotropy(everyone, trained) if spec.spatial_dims == 3 else 1
            yield vars(grid) | {"patch_size": patch_size, "anisotropy": anisotropy}


def neighbouring_slices(spec: DataSpec, everyone: Measures, trained: Measures) -> dict[str, Any]:
    """A plan's `context` and `context_mm`.

    Next slices show little that is new of structures that are many gaps wide. Those get two a side,
    further apart.
    """
    if spec.spatial_dims == 3 or everyone.shapes[:, 0].max() == 1:
        return {"context": 0, "context_mm": None}
    if spec.context != "auto":
        return {"context": spec.context, "context_mm": spec.context_mm}
    apart_mm = _rounded(_NEIGHBOURS_APART * _pixel_to_fit(trained))
    if everyone.spacings_mm is None or apart_mm < np.median(everyone.spacings_mm[:, 0]):
        return {"context": 1, "context_mm": spec.context_mm}
    return {"context": 2, "context_mm": spec.context_mm or apart_mm}


def _in_plane(spec: DataSpec, everyone: Measures, trained: Measures) -> Iterator[_Resampling]:
    """The user's choice, or else the candidates from the cheapest to the scans' own pixels."""
    if spec.resize or spec.spacing_mm == "native":
        yield _Resampling(resize=spec.resize)
    elif everyone.spacings_mm is None:
        shape = np.median(everyone.shapes[:, 1:], axis=0)
        for factor in _shrinkings(max(shape.max() / _LONGEST_SIDE, _pixel_to_fit(trained))):
            yield _Resampling(resize=tuple(max(round(side / factor), 8) for side in shape))
        yield _Resampling()
    elif spec.spacing_mm:
        yield _Resampling(spec.spacing_mm)
    else:
        median_mm = np.median(everyone.spacings_mm[:, 1:])
        field_mm = everyone.widest(everyone.shapes)
        most = max(field_mm / _LONGEST_SIDE, _pixel_to_fit(trained), median_mm) / median_mm
        for factor in dict.fromkeys([most, *_shrinkings(most), 1]):
            yield _Resampling(_rounded(factor * median_mm))
        yield _Resampling()


def _pixel_to_fit(trained: Measures) -> float:
    """The pixel size at which a patch shows enough. It goes in steps, so that folds agree."""
    size = trained.widest(trained.extents) / _WIDEST_STRUCTURES
    return 2 ** (round(6 * math.log2(size)) / 6) if size else 0


def _shrinkings(factor: float) -> Iterator[float]:
    """Each leaves twice the pixels of the one before."""
    while factor > _WORTH_SHRINKING:
        yield factor
        factor /= math.sqrt(2)


def _slice_spacings_mm(
    spec: DataSpec, everyone: Measures, pixel_mm: float | None
) -> list[float | None]:
    """In 3D no finer than the pixels, then the median gap, and last each scan's own."""
    if isinstance(spec.slice_spacing_mm, float):
        return [spec.slice_spacing_mm]
    if spec.slice_spacing_mm or spec.spatial_dims == 2 or everyone.spacings_mm is None:
        return [None]
    median_mm = _rounded(np.quantile(everyone.spacings_mm[:, 0], 0.5, method="lower"))
    return [pixel_mm, median_mm, None] if pixel_mm and pixel_mm > median_mm else [median_mm, None]


def _patch(
    spec: DataSpec, grid: _Resampling, everyone: Measures, trained: Measures
) -> tuple[int, ...]:
    """By default, room for the structures with some surroundings, and no more than the scan."""
    shapes = everyone.shapes * grid.scales(everyone)
    planes = np.rint([spec.crop] if spec.crop else shapes[:, 1:])
    if spec.patch_size == "whole":
        sides = tuple(int(side) for side in planes.max(axis=0))
    elif spec.patch_size:
        sides = spec.patch_size
    else:
        extents = np.median(trained.extents * grid.scales(trained), axis=0)[1:]
        wanted = np.clip(1.2 * extents, 96, _LONGEST_PATCH_SIDE[spec.spatial_dims])
        step = _PATCH_STEP[spec.spatial_dims]
        fitting = np.minimum(wanted, np.median(planes, axis=0) - step / 2)
        sides = tuple(max(math.ceil(side / step), 2) * step for side in fitting)
    if len(sides) == spec.spatial_dims:
        return sides
    depth = 8 * round(np.median(shapes[:, 0]) / 8)
    return min(max(depth, 4), _DEEPEST_PATCH), *sides


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
