"""Named segments, which may overlap, as one label map."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from segexp.errors import UserError
from segexp.volumes.volume import Segments

_MOST_VALUES = 65535


def is_wanted(name: str, wanted: Collection[str] | None) -> bool:
    return wanted is None or name.casefold() in {one.casefold() for one in wanted}


def flatten(
    path: Path, shape: tuple[int, ...], masks: Iterable[tuple[str, int, np.ndarray]]
) -> tuple[np.ndarray, Mapping[int, Segments]]:
    """Each mask has a name and its file's number for it. Each overlap gets a value of its own."""
    labels = np.zeros(shape, np.uint16)
    values: dict[Segments, int] = {frozenset(): 0}
    segments: dict[int, Segments] = {0: frozenset()}

    def value_of(names: Segments, preferred: int) -> int:
        if names not in values:
            value = preferred if 0 < preferred not in segments else _MOST_VALUES - len(segments)
            if value in segments or not 0 < value <= _MOST_VALUES:
                raise UserError(f"{path} has too many segments. Pick some with data.classes.")
            values[names], segments[value] = value, names
        return values[names]

    for name, number, mask in masks:
        value_of(frozenset([name]), number)
        places = np.flatnonzero(mask)
        beneath = labels.ravel()[places]
        table = np.zeros(_MOST_VALUES + 1, np.uint16)
        for value in np.flatnonzero(np.bincount(beneath)):
            table[value] = value_of(segments[value] | {name}, 0)
        labels.ravel()[places] = table[beneath]
    del segments[0]
    return labels, segments
