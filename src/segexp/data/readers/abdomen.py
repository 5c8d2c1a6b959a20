"""Anatomy as a check on files that say neither which id is which organ nor which way is left."""

import math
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
        "raw": tuple(RAW_NAMES),
    }.items()
}

# Medians over BTCV's 30 labelled scans, largest first.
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
# In root-mean-square log ratios. Among BTCV's scans, wrong orders are 0.59 or more worse than the
# right one, while a single patient's organs can fit a wrong naming better by up to 0.46.
_PLAUSIBLE_MISFIT = 0.5
_PLAINLY_WORSE, _ONE_PATIENTS_SLACK = 0.2, 0.4
_FEWEST_ORGANS = 5


def misnamed_organs(names: Mapping[int, str], surveys: Sequence[Survey]) -> str | None:
    """What is plainly wrong with this naming of the ids, and the known order that fits, if any."""
    if fault := _wrong_sizes(names, _whole(surveys)):
        return fault
    leftward, across = _leftward(names, surveys)
    if _offset(names, surveys, "liver", "spleen")[across] * leftward < 0:
        return "the left kidney would lie on the liver's side, and the right one on the spleen's."
    return None


def _whole(surveys: Sequence[Survey]) -> list[Survey]:
    """The scans whose largest organ is all in view. In others, sizes say nothing."""
    labelled = (survey for survey in surveys if survey.labels)
    return [s for s in labelled if not max(s.labels.values(), key=lambda one: one.voxels).cut_off]


def _wrong_sizes(names: Mapping[int, str], surveys: Sequence[Survey]) -> str | None:
    if not surveys:
        return None
    found = {label for survey in surveys for label in survey.labels}
    sizes = {
        label: float(np.median([s.labels[label].voxels for s in surveys if label in s.labels]))
        for label in found
    }
    known = {order: dict(enumerate(listed, start=1)) for order, listed in CLASS_ORDERS.items()}
    # Only orders that name every id, and leave none of the eight organs out.
    misfits = {
        order: _misfit(naming, sizes)
        for order, naming in known.items()
        if found <= naming.keys() and _TYPICAL_ML.keys() <= {naming[label] for label in found}
    }
    ranked = sorted((i for i in found if names.get(i) in _TYPICAL_ML), key=lambda i: -sizes[i])
    organs = [organ for organ in _TYPICAL_ML if organ in map(names.get, ranked)]
    best = min([*misfits.values(), _misfit(dict(zip(ranked, organs, strict=True)), sizes)])
    tolerated = best + _PLAINLY_WORSE + _ONE_PATIENTS_SLACK / len(surveys)
    fitting = [
        order for order in sorted(misfits, key=misfits.__getitem__) if misfits[order] < tolerated
    ]

    wrong_sizes = tolerated < _misfit(names, sizes) < math.inf
    loses_an_organ = fitting and len(organs) < len(_TYPICAL_ML.keys() & set(names.values()))
    if best < _PLAUSIBLE_MISFIT and (wrong_sizes or loses_an_organ):
        seen = [names.get(i, f"id {i}") for i in sorted(found, key=lambda i: -sizes[i])]
        fault = f"the organs, largest first, would be {', '.join(seen)}."
        return f"{fault} The ids fit the order '{fitting[0]}'." if fitting else fault
    return None


def unchecked(names: Mapping[int, str], surveys: Sequence[Survey]) -> tuple[str, ...]:
    """What `misnamed_organs` had too little to judge."""
    found = {names.get(label) for survey in surveys for label in survey.labels}
    notes = []
    measured = {names.get(label) for survey in _whole(surveys) for label in survey.labels}
    if (count := len(measured & _TYPICAL_ML.keys())) < _FEWEST_ORGANS:
        notes.append(
            f"Which id is which organ could not be checked: that takes {_FEWEST_ORGANS} of the "
            f"eight organs in scans that show the largest whole, and there are {count}. "
            "Look at the contact sheet."
        )
    if not (_leftward(names, surveys)[0] and {"liver", "spleen"} <= found):
        notes.append("Which kidney is the left one could not be checked against liver and spleen.")
    return tuple(notes)


def infer_axes(names: Mapping[int, str], surveys: Sequence[Survey]) -> str | None:
    """The directions of (slice, row, column), from where the organs lie; None if unclear."""
    leftward, across = _leftward(names, surveys)
    along = 3 - across
    # The liver's lower tip alone can lie below the kidney beside it, so both sides must agree.
    on_the_right = _offset(names, surveys, "right_kidney", "liver")[0]
    on_the_left = _offset(names, surveys, "left_kidney", "spleen")[0]
    upward = on_the_right if on_the_right * on_the_left > 0 else 0
    forward = _offset(names, surveys, "left_kidney", "stomach")[along]
    if not (leftward and upward and forward):
        return None
    directions = {
        0: "S" if upward > 0 else "I",
        across: "L" if leftward > 0 else "R",
        along: "A" if forward > 0 else "P",
    }
    return "".join(directions[axis] for axis in range(3))


def _misfit(names: Mapping[int, str], sizes: Mapping[int, float]) -> float:
    """How far the sizes, in any unit, are from typical ones; infinite with too few organs."""
    ratios = [
        size / _TYPICAL_ML[names[i]] for i, size in sizes.items() if names.get(i) in _TYPICAL_ML
    ]
    return float(np.std(np.log(ratios))) if len(ratios) >= _FEWEST_ORGANS else math.inf


def _leftward(names: Mapping[int, str], surveys: Sequence[Survey]) -> tuple[float, int]:
    """From the right kidney to the left, and the axis that this runs along; 0 if along neither."""
    offset = _offset(names, surveys, "right_kidney", "left_kidney")
    across = 1 if abs(offset[1]) > abs(offset[2]) else 2
    return offset[across] if abs(offset[across]) > 3 * abs(offset[3 - across]) else 0.0, across


def _offset(
    names: Mapping[int, str], surveys: Sequence[Survey], start: str, end: str
) -> np.ndarray:
    """The usual step from one organ's centre to another's; zero if no scan has both."""
    ids = {name: label for label, name in names.items()}
    pairs = [(s.labels.get(ids.get(start, 0)), s.labels.get(ids.get(end, 0))) for s in surveys]
    offsets = [np.subtract(b.centre, a.centre) for a, b in pairs if a and b]
    return np.median(offsets, axis=0) if offsets else np.zeros(3)
