"""Windows of the training size that overlap by half, each trusted most at its centre.

A Gaussian is the product of its axes' own, so blending along one axis after another is blending
along all at once. Along the slices, that lets a scan of any length pass in constant memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Predict = Callable[[Tensor], Tensor]


def slide(predict: Predict, images: Tensor, size: int, axis: int) -> Iterator[Tensor]:
    """The blended prediction, in stretches along `axis` as they are finished.

    `axis` counts from the end, and is at least `size` long.
    """
    length = images.shape[axis]
    starts = np.linspace(0, length - size, math.ceil(2 * (length - size) / size) + 1).astype(int)
    bell = torch.signal.windows.gaussian(size, std=size / 6, device=images.device)
    totals = bell.new_zeros(length)
    for start in starts:
        totals[start : start + size] += bell
    unfinished = None
    for start, next_start in pairwise([*starts.tolist(), length]):
        weights = (bell / totals[start : start + size]).view(-1, *[1] * (-axis - 1))
        window = predict(images.narrow(axis, start, size)) * weights
        if unfinished is not None:
            window.narrow(axis, 0, unfinished.shape[axis]).add_(unfinished)
        finished, unfinished = window.tensor_split([next_start - start], axis)
        yield finished


def sliding_window(predict: Predict, images: Tensor, size: Sequence[int]) -> Tensor:
    """The whole prediction, from windows over the last axes. Zeros fill up a short axis."""
    if not size:
        return predict(images)
    axis = -len(size)
    length = images.shape[axis]
    padded = F.pad(images, (0, 0) * (len(size) - 1) + (0, max(size[0] - length, 0)))
    stretches = slide(partial(sliding_window, predict, size=size[1:]), padded, size[0], axis)
    return torch.cat(list(stretches), axis).narrow(axis, 0, length)


def interpolated(stretches: Iterator[Tensor], places: Iterable[np.ndarray]) -> Iterator[Tensor]:
    """From consecutive stretches of slices, those at each array of `places`, which only rise.

    A place between two slices gets their weighted mean.
    """
    held, first = next(stretches), 0
    for wanted in places:
        before, after = np.floor(wanted).astype(int), np.ceil(wanted).astype(int)
        while first + len(held) <= after[-1]:
            needed = held[before[0] - first :]
            first += len(held) - len(needed)
            held = torch.cat([needed, next(stretches)]) if len(needed) else next(stretches)
        if np.array_equal(wanted, np.arange(before[0], after[-1] + 1)):
            yield held[before[0] - first : after[-1] + 1 - first]
        else:
            shares = torch.from_numpy(wanted - before).to(held)[:, None, None, None]
            yield held[before - first].lerp_(held[after - first], shares)
