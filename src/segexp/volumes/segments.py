"""Named segments, which may overlap, as one label map."""

from collections.abc import Collection, Iterable, Mapping
from itertools import count
from pathlib import Path

import numpy as np

from segexp.errors import UserError
from segexp.volumes.volume import Segments

# Values from here on were made up on reading; those below are the file's own numbers.
FIRST_UNNUMBERED = 256
_MOST_VALUES = 65535

Mask = tuple[str, int | None, np.ndarray]  # a segment's name, its number if any, and its voxels


def is_wanted(name: str, wanted: Collection[str] | None) -> bool:
    return wanted is None or name.casefold() in {one.casefold() for one in wanted}


def flatten(
    path: Path,
    labels: np.ndarray,
    masks: Iterable[Mask],
    present: Mapping[int, Segments] | None = None,
) -> tuple[np.ndarray, dict[int, Segments]]:
    """Adds masks to 16-bit `labels`, which hold the segments `present` or are empty.

    Returns them with what their values stand for. Each overlap gets a value of its own.
    """
    segments: dict[int, Segments] = {0: frozenset(), **(present or {})}
    values = {names: value for value, names in segments.items()}
    unused = (value for value in count(FIRST_UNNUMBERED) if value not in segments)

    def value_of(names: Segments, number: int | None = None) -> int:
        if names not in values:
            is_free = number is not None and number < FIRST_UNNUMBERED and number not in segments
            values[names] = number if number and is_free else next(unused)
            if values[names] > _MOST_VALUES:
                raise UserError(f"{path} has over {_MOST_VALUES} combinations of segments.")
            segments[values[names]] = names
        return values[names]

    for name, number, mask in masks:
        value_of(frozenset([name]), number)
        beneath = labels[mask]
        table = np.zeros(max(segments) + 1, np.uint16)
        for value in np.flatnonzero(np.bincount(beneath)).tolist():
            table[value] = value_of(segments[value] | {name})
        labels[mask] = table[beneath]
    del segments[0]
    return labels, segments
