"""Anatomy as a check on files that say neither which id is which organ nor which way is left."""

from collections.abc import Mapping, Sequence

import numpy as np

from segexp.data.survey import Survey

RAW_NAMES = {
    1: "spleen",
    2: "right_kidney",
    3: "left_kidney",
    4: "gallbladder",
    5: "oesophagus",
    6: "liver",
    7: "stomach",
    8: "aorta",
    9: "inferior_vena_cava",
    10: "portal_and_splenic_vein",
    11: "pancreas",
    12: "right_adrenal",
    13: "left_adrenal",
}
CLASS_ORDERS = {
    order: tuple(RAW_NAMES[raw_id] for raw_id in raw_ids)
    for order, raw_ids in {
        "transunet": (8, 4, 3, 2, 6, 11, 1, 7),
        "emcad": (1, 2, 3, 4, 11, 6, 7, 8),
        "samed": (1, 2, 3, 4, 6, 7, 8, 11),
    }.items()
}

# Medians over BTCV's 30 labelled scans.
_TYPICAL_ML = {
    "liver": 1660,
    "stomach": 429,
    "spleen": 225,
    "left_kidney": 161,
    "right_kidney": 152,
    "aorta": 86,
    "pancreas": 85,
    "gallbladder": 18,
}
# In root-mean-square log ratios: real patients fit within the first, swapped organs add the second.
_PLAUSIBLE_MISFIT = 0.5
_PLAINLY_WORSE = 0.2


def check_class_order(names: Mapping[int, str], surveys: Sequence[Survey]) -> str | None:
    """A message if another naming of the ids explains the organs' sizes far better."""
    sizes = {
        label: float(np.median(voxels))
        for label in names
        if names[label] in _TYPICAL_ML
        and (voxels := [s.labels[label].voxels for s in surveys if label in s.labels])
    }
    if len(sizes) < 4:
        return None

    def misfit(naming: Mapping[int, str]) -> float:
        return float(np.std([np.log(sizes[i] / _TYPICAL_ML[naming[i]]) for i in sizes]))

    largest_first = sorted(sizes, key=lambda label: -sizes[label])
    organs = sorted((names[label] for label in sizes), key=lambda name: -_TYPICAL_ML[name])
    by_size = dict(zip(largest_first, organs, strict=True))
    if misfit(by_size) > _PLAUSIBLE_MISFIT or misfit(names) < misfit(by_size) + _PLAINLY_WORSE:
        return None
    fitting = [
        order
        for order, listed in CLASS_ORDERS.items()
        if max(sizes) <= len(listed)
        and misfit(dict(enumerate(listed, start=1))) < misfit(by_size) + _PLAINLY_WORSE
    ]
    fix = f"They fit data.class_order={fitting[0]}." if fitting else "List the organs in id order."
    seen = ", ".join(names[label] for label in largest_first)
    return f"under this data.class_order the organs, largest first, would be {seen}. {fix}"


def infer_axes(names: Mapping[int, str], surveys: Sequence[Survey]) -> str | None:
    """The directions of (slice, row, column), from where the organs lie; None if unclear."""
    ids = {name: label for label, name in names.items()}

    def offset(start: str, end: str) -> np.ndarray:
        pairs = [(s.labels.get(ids.get(start, 0)), s.labels.get(ids.get(end, 0))) for s in surveys]
        offsets = [np.subtract(b.centre, a.centre) for a, b in pairs if a and b]
        return np.median(offsets, axis=0) if offsets else np.zeros(3)

    leftward = offset("right_kidney", "left_kidney")
    upward = offset("right_kidney", "liver")[0]
    across, along = (1, 2) if abs(leftward[1]) > abs(leftward[2]) else (2, 1)
    forward = offset("left_kidney", "stomach")[along]
    kidneys_level = abs(leftward[across]) > 3 * abs(leftward[along])
    spleen_is_left = offset("liver", "spleen")[across] * leftward[across] > 0
    if not (kidneys_level and spleen_is_left and upward and forward):
        return None
    directions = {
        0: "S" if upward > 0 else "I",
        across: "L" if leftward[across] > 0 else "R",
        along: "A" if forward > 0 else "P",
    }
    return "".join(directions[axis] for axis in range(3))
