"""Finding one's way in a label array."""

import numpy as np


def foreground_box(labels: np.ndarray) -> tuple[slice, ...]:
    """The bounding box of all that is not 0; it has no extent if there is nothing."""
    occupied = np.flatnonzero(np.bitwise_or.reduce(labels, axis=tuple(range(1, labels.ndim))))
    if not occupied.size:
        return (slice(0, 0),) * labels.ndim
    side = slice(occupied[0], occupied[-1] + 1)
    if labels.ndim == 1:
        return (side,)
    return (side, *foreground_box(np.bitwise_or.reduce(labels[side], axis=0)))


def flat_steps(array: np.ndarray) -> list[int]:
    """How far a step along each axis moves in the flattened array."""
    return [stride // array.itemsize for stride in array.strides]
