"""Keeping one connected piece of a label map (slices, rows, columns), and dropping stray blobs."""

import cc3d
import numpy as np

from segexp.specs.data import Plan

_LEAST_SHARE_OF_LARGEST = 0.2


def keep_structures(labels: np.ndarray, plan: Plan) -> np.ndarray:
    keep = keep_longest_component if plan.lone_ventricle else keep_largest_component
    return keep(labels)


def describe_rule(plan: Plan) -> str:
    """What `keep_structures` does, in words."""
    longest = "through the most slices, of those with a fifth of the most voxels or more"
    chosen = longest if plan.lone_ventricle else "with the most voxels"
    return f"Keep the foreground's 6-connected 3D component {chosen}."


def keep_largest_component(labels: np.ndarray) -> np.ndarray:
    components, sizes = _components(labels)
    return labels * (components == sizes.argmax())


def keep_longest_component(labels: np.ndarray) -> np.ndarray:
    """Of the sizeable pieces, the one that runs through the most slices.

    A contracted ventricle can be smaller than a stomach taken for one, but it is longer.
    """
    components, sizes = _components(labels)
    sizeable = np.flatnonzero(sizes >= _LEAST_SHARE_OF_LARGEST * sizes.max())
    longest = max(sizeable, key=lambda one: ((components == one).any((1, 2)).sum(), sizes[one]))
    return labels * (components == longest)


def _components(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's component, and each component's size. The background is number 0, of size 0."""
    foreground = labels > 0
    components = cc3d.connected_components(foreground, connectivity=6)
    return components, np.bincount(components[foreground], minlength=1)
