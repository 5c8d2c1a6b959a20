"""Each level's kernel and stride, from the patch and the shape of its voxels.

The rules are nnU-Net's. Slices that are far apart are neither mixed nor pooled until pooling in
the plane has caught up with them, and an axis that is used up is left alone. 2D always halves both.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from segexp.specs.data import Plan

Axes = tuple[int, ...]  # (rows, columns), or (slices, rows, columns)

_THICK = 2  # an axis whose voxels are this many times the finest waits for the others
_LEAST_SIDE = 3  # what pooling must leave, so that a kernel still has something to span


@dataclass(frozen=True)
class Geometry:
    """The grid of one feature map."""

    spatial_dims: int = 2
    anisotropy: float = 1.0  # the input's slice gap over its pixel size
    patch_size: Axes | None = None  # the input's; if unknown, no axis is ever used up
    flat_levels: int = 0  # how many levels, from this one down, keep their kernels in the plane
    shrinkings: tuple[Axes, ...] = ()  # the strides that lead here

    @property
    def scale(self) -> Axes:
        """How many of the input's voxels make one here."""
        axes = range(self.spatial_dims)
        return tuple(math.prod(stride[axis] for stride in self.shrinkings) for axis in axes)

    @property
    def kernel(self) -> Axes:
        if self.spatial_dims == 2:
            return (3, 3)
        gap, *pixel = self._spacing
        flat = self.flat_levels > 0 or gap >= _THICK * min(pixel) or self._size[0] < _LEAST_SIDE
        return (1 if flat else 3, 3, 3)

    @property
    def stride(self) -> Axes:
        """That leads to the level below."""
        if self.spatial_dims == 2:
            return (2, 2)
        axes = zip(self._spacing, self._size, strict=True)
        gaps = [gap if side >= 2 * _LEAST_SIDE else math.inf for gap, side in axes]
        return tuple(2 if gap < _THICK * min(gaps) else 1 for gap in gaps)

    def per_axis(self, sizes: int | Axes) -> Axes:
        return (sizes,) * self.spatial_dims if isinstance(sizes, int) else tuple(sizes)

    def shrunk(self, stride: int | Axes) -> Self:
        """The same level, after a stem."""
        return replace(self, shrinkings=(*self.shrinkings, self.per_axis(stride)))

    def below(self) -> Self:
        return replace(self.shrunk(self.stride), flat_levels=max(self.flat_levels - 1, 0))

    def levels(self, count: int) -> list[Self]:
        """This one, and those below it."""
        return [self, *self.below().levels(count - 1)] if count > 1 else [self]

    @property
    def _spacing(self) -> tuple[float, ...]:
        slices, rows, columns = self.scale
        return self.anisotropy * slices, rows, columns

    @property
    def _size(self) -> list[float]:
        sides = self.patch_size or [math.inf] * self.spatial_dims
        return [side / scale for side, scale in zip(sides, self.scale, strict=True)]


def suit(levels: Sequence[Geometry], plan: Plan) -> bool:
    """Whether that plan gives these levels the same kernels, and the same strides between them."""
    if plan.spatial_dims != levels[0].spatial_dims:
        return False
    grid: dict[str, Any] = {"anisotropy": plan.anisotropy, "patch_size": plan.patch_size}
    pairs = [(level, replace(level, **grid)) for level in levels]
    same_kernels = all(own.kernel == planned.kernel for own, planned in pairs)
    return same_kernels and all(own.stride == planned.stride for own, planned in pairs[:-1])
