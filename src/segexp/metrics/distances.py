"""Exact distances from each voxel of one set to the nearest voxel of another.

Most of a predicted surface lies within a few voxels of the true one, where looking around on the
grid is much cheaper than searching a tree. Only the rest is searched for.
"""

import numpy as np
from pykdtree.kdtree import KDTree

from segexp.volumes.boxes import flat_steps

_REACH_VOXELS = 8
_PIXELS_PER_SEARCH = 100  # a distance transform covers this many in the time of one tree search


def nearest_distances(points: np.ndarray, targets: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Both sets are (axes, voxels) indices and not empty. The result has `spacing`'s unit."""
    distances = _look_around(points, targets, spacing)
    far = np.flatnonzero(np.isinf(distances))
    if far.size:
        distances[far] = _search(points.take(far, axis=1), targets, spacing)
    return distances


def _look_around(points: np.ndarray, targets: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The distances that are within reach; the others are infinite."""
    reach = _REACH_VOXELS * spacing.min()
    margin = (reach / spacing).astype(int)
    low = np.maximum(points.min(axis=1), targets.min(axis=1)) - margin
    high = np.minimum(points.max(axis=1), targets.max(axis=1)) + margin + 1
    squared = np.full(points.shape[1], np.inf)
    if (low >= high).any():
        return squared

    # Each cell holds how close the nearest target in its own row is, so that one look-up covers
    # a whole row. 0 is out of reach.
    closeness = np.zeros(high - low + 2 * margin, np.uint8)
    cells, steps = closeness.ravel(), np.array(flat_steps(closeness))
    _, marks = _cells_within(targets, low, high, steps)
    marks += margin @ steps
    for gap in range(margin[-1], -1, -1):
        cells[marks - gap] = cells[marks + gap] = margin[-1] + 1 - gap
    along_row = np.append(np.inf, (np.arange(margin[-1], -1, -1) * spacing[-1]) ** 2)

    rows = np.indices(2 * margin[:-1] + 1).reshape(len(margin) - 1, -1).T
    across_rows = (((rows - margin[:-1]) * spacing[:-1]) ** 2).sum(axis=1)
    row_starts = rows @ steps[:-1] + margin[-1]
    pending, at = _cells_within(points, low, high, steps)
    best = np.full(len(pending), np.inf)
    rings = np.unique(across_rows[across_rows < reach**2])
    for ring, next_ring in zip(rings, [*rings[1:], reach**2], strict=True):
        closest = np.zeros(len(pending), np.uint8)
        for start in row_starts[across_rows == ring]:
            np.maximum(closest, cells[start:].take(at), out=closest)
        np.minimum(best, (along_row + ring).take(closest), out=best)
        settled = best <= next_ring
        squared[pending[settled]] = best[settled]
        keep = np.flatnonzero(~settled)
        if not keep.size:
            break
        pending, at, best = pending[keep], at[keep], best[keep]
    return np.sqrt(squared)


def _cells_within(
    voxels: np.ndarray, low: np.ndarray, high: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which voxels lie in the box, and their flat offsets from its low corner."""
    inside = np.ones(voxels.shape[1], bool)
    for index, start, stop in zip(voxels, low.tolist(), high.tolist(), strict=True):
        inside &= (index >= start) & (index < stop)
    which = np.flatnonzero(inside)
    cells = np.full(len(which), -(low @ steps))
    for index, step in zip(voxels, steps, strict=True):
        cells += index[which] * step
    return which, cells


def _search(points: np.ndarray, targets: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """A tree serves a few stray points; a collapsed network scatters them everywhere."""
    low = np.minimum(points.min(axis=1), targets.min(axis=1))[:, None]
    shape = np.maximum(points.max(axis=1), targets.max(axis=1)) - low[:, 0] + 1
    pixels = shape[-2:].prod() * (np.ptp(targets[:-2], axis=1) + 1).prod()
    if points.shape[1] * _PIXELS_PER_SEARCH > pixels:
        return _sweep_slices(points - low, targets - low, shape[-2:], spacing)
    # SciPy's tree is up to 100 times slower from inside a large surface.
    return KDTree(targets.T * spacing, leafsize=32).query(points.T * spacing)[0]


def _sweep_slices(
    points: np.ndarray, targets: np.ndarray, plane: np.ndarray, spacing: np.ndarray
) -> np.ndarray:
    """A 2D distance transform for each slice of targets: far less time and memory than a 3D one."""
    from scipy.ndimage import distance_transform_edt

    # The sums give the slice index in 3D, and 0 in 2D.
    point_slices, target_slices = points[:-2].sum(axis=0), targets[:-2].sum(axis=0)
    depths = np.arange(point_slices.max() + 1)
    pixels = np.ravel_multi_index(tuple(points[-2:]), tuple(plane))
    squared = np.full(len(pixels), np.inf)
    for depth in np.unique(target_slices):
        free = np.ones(plane, bool)
        free[tuple(targets[-2:, target_slices == depth])] = False
        candidates = (distance_transform_edt(free, spacing[-2:]) ** 2).take(pixels)
        candidates += (((depths - depth) * spacing[0]) ** 2).take(point_slices)
        np.minimum(squared, candidates, out=squared)
    return np.sqrt(squared)
