"""Pixel counts slice by slice, from which the Dice of any group of slices follows."""

from collections.abc import Iterable
from typing import Any

import numpy as np


def shared_pixels(first: np.ndarray, second: np.ndarray, classes: Iterable[int]) -> np.ndarray:
    """(slices, classes): the pixels that both label maps give to a class."""
    agreed = np.where(first == second, first, 0)
    return np.stack([np.count_nonzero(agreed == index, axis=(1, 2)) for index in classes], axis=1)


def dice(shared: Any, first: Any, second: Any) -> Any:
    """From counts. NaN where both are empty."""
    with np.errstate(invalid="ignore"):
        return np.divide(2 * shared, first + second)
