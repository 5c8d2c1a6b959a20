"""Post-processing: dropping stray components from class indices (slices, rows, columns)."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import cc3d
import numpy as np

from segexp.specs.data import Plan
from segexp.volumes.boxes import flat_steps, foreground_box

_SIZEABLE = 0.2  # as a share of the largest component's voxels
_NEAR = 0.25  # a gap between bounding boxes, as a share of the largest component's side


@dataclass(frozen=True)
class Postprocessing:
    plan: Plan
    one_component: bool  # of all classes together
    compact_classes: tuple[int, ...]  # the ids of those that lose their strays

    @staticmethod
    def of(plans: Sequence[Plan], largest_component: bool | None) -> Postprocessing:
        """The user's choice, or else what the plans of an ensemble agree on."""
        first = plans[0]
        if largest_component is not None:
            return Postprocessing(first, largest_component, ())
        agreed = [i for i in first.classes if all(i in plan.compact_classes for plan in plans)]
        return Postprocessing(first, all(p.filters_components for p in plans), tuple(agreed))

    def apply(self, labels: np.ndarray) -> np.ndarray:
        if self.one_component:
            return keep_structures(labels, self.plan)
        indices = [list(self.plan.classes).index(label) + 1 for label in self.compact_classes]
        return drop_strays(labels, indices) if indices else labels

    def describe(self) -> str:
        """Empty if nothing is done."""
        if self.one_component:
            longest = "through the most slices, of those with a fifth of the most voxels or more"
            chosen = longest if self.plan.lone_ventricle else "with the most voxels"
            return f"Keep the foreground's 6-connected 3D component {chosen}."
        if not self.compact_classes:
            return ""
        names = [self.plan.classes[label] for label in self.compact_classes]
        if len(others := [n for n in self.plan.class_names if n not in names]) < len(names):
            names = [f"every class but {', '.join(others)}" if others else "every class"]
        return (
            f"Give the surrounding label to the stray 26-connected components of {', '.join(names)}"
            f": those under {_SIZEABLE:.0%} of their class's largest, or outside its bounding box "
            f"grown by {_NEAR:.0%} a side."
        )


def keep_structures(labels: np.ndarray, plan: Plan) -> np.ndarray:
    keep = keep_longest_component if plan.lone_ventricle else keep_largest_component
    return keep(labels)


def keep_largest_component(labels: np.ndarray) -> np.ndarray:
    components, sizes = _components(labels)
    return labels * (components == sizes.argmax())


def keep_longest_component(labels: np.ndarray) -> np.ndarray:
    """Of the sizeable pieces, the one that runs through the most slices.

    A contracted ventricle can be smaller than a stomach taken for one, but it is longer.
    """
    components, sizes = _components(labels)
    sizeable = np.flatnonzero(sizes >= _SIZEABLE * sizes.max())
    longest = max(sizeable, key=lambda one: ((components == one).any((1, 2)).sum(), sizes[one]))
    return labels * (components == longest)


def drop_strays(labels: np.ndarray, indices: Collection[int]) -> np.ndarray:
    """These classes without the components that are small beside their largest, or far from it.

    A stray takes the commonest label around it, so that it leaves no hole in another structure.
    """
    if not labels.any():
        return labels
    box = foreground_box(labels)
    inside = np.ascontiguousarray(np.pad(labels[box], 1))
    components, count = cc3d.connected_components(inside, connectivity=26, return_N=True)
    classes = np.zeros(count + 1, labels.dtype)
    for numbers, one_slice in zip(components, inside, strict=True):
        classes[numbers] = one_slice
    is_stray = _small_or_far(components, classes) & np.isin(classes, list(indices))
    classes[is_stray] = _commonest_neighbours(components, classes, is_stray)[is_stray]
    cleaned = labels.copy()
    for one_slice, numbers in zip(cleaned[box], components[1:-1, 1:-1, 1:-1], strict=True):
        one_slice[:] = classes.take(numbers)
    return cleaned


def _small_or_far(components: np.ndarray, classes: np.ndarray) -> np.ndarray:
    statistics = cc3d.statistics(components, no_slice_conversion=True)
    sizes, boxes = statistics["voxel_counts"], statistics["bounding_boxes"].astype(np.int32)
    low, high = boxes[:, 0::2], boxes[:, 1::2] + 1
    largest_first = np.argsort(sizes, kind="stable")[::-1]
    present, places = np.unique(classes[largest_first], return_index=True)
    largest = largest_first[places][np.searchsorted(present, classes)]  # of each one's class
    gaps = np.maximum(low - high[largest], low[largest] - high)
    is_far = (gaps > _NEAR * (high - low)[largest]).any(axis=1)
    return is_far | (sizes < _SIZEABLE * sizes[largest])


def _commonest_neighbours(
    components: np.ndarray, classes: np.ndarray, is_stray: np.ndarray
) -> np.ndarray:
    """For each stray component, the class that most of its faces touch, other strays apart."""
    flat, steps, pairs = components.ravel(), flat_steps(components), []
    for index, numbers in enumerate(components):  # all at once would take 30 bytes a voxel
        strays = np.flatnonzero(is_stray.take(numbers)) + index * numbers.size
        for neighbours in (flat[strays + side * step] for step in steps for side in (-1, 1)):
            stays = ~is_stray[neighbours]
            pairs.append(flat[strays[stays]].astype(np.int64) * 256 + classes[neighbours[stays]])
    found, faces = np.unique(np.concatenate(pairs), return_counts=True)
    owners, labels = np.divmod(found[np.argsort(-faces, kind="stable")], 256)
    owners, commonest = np.unique(owners, return_index=True)
    around = np.zeros_like(classes)
    around[owners] = labels[commonest]
    return around


def _components(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's component, and each component's size. The background is number 0, of size 0."""
    foreground = labels > 0
    components = cc3d.connected_components(foreground, connectivity=6)
    return components, np.bincount(components[foreground], minlength=1)
