"""Windows of the training size that overlap by half, each trusted most at its centre.

A Gaussian is the product of its axes' own, so blending along one axis after another is blending
along all at once. Along the slices, that lets a scan of any length pass in constant memory.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Predict = Callable[[Tensor], Tensor]


def slide(
    predict: Predict, images: Tensor, size: int, axis: int, at_once: int = 1
) -> Iterator[Tensor]:
    """The blended prediction, in stretches along `axis` as they are finished.

    `axis` counts from the end, and is at least `size` long. `at_once` windows make one batch.
    """
    length = images.shape[axis]
    starts = np.linspace(0, length - size, math.ceil(2 * (length - size) / size) + 1).astype(int)
    bell, totals = torch.signal.windows.gaussian(size, std=size / 6), torch.zeros(length)
    for start in starts:
        totals[start : start + size] += bell
    weights = torch.stack([bell / totals[start : start + size] for start in starts])
    weights = weights.to(images.device, non_blocking=True).view(-1, size, *[1] * (-axis - 1))

    def predictions() -> Iterator[Tensor]:
        for first in range(0, len(starts), at_once):
            windows = [images.narrow(axis, at, size) for at in starts[first : first + at_once]]
            yield from predict(torch.cat(windows)).chunk(len(windows))

    unfinished, strides = None, np.diff([*starts, length]).tolist()
    for prediction, weight, stride in zip(predictions(), weights, strides, strict=True):
        window = prediction * weight
        if unfinished is not None:
            window.narrow(axis, 0, unfinished.shape[axis]).add_(unfinished)
        finished, unfinished = window.tensor_split([stride], axis)
        yield finished


def sliding_window(
    predict: Predict, images: Tensor, size: Sequence[int], pixels_per_pass: int = 0
) -> Tensor:
    """The whole prediction, from windows over the last axes. Zeros fill up a short axis."""
    if not size:
        return predict(images)
    axis = -len(size)
    length = images.shape[axis]
    padded = F.pad(images, (0, 0) * (len(size) - 1) + (0, max(size[0] - length, 0)))
    inner = partial(sliding_window, predict, size=size[1:], pixels_per_pass=pixels_per_pass)
    at_once = max(pixels_per_pass // (math.prod(images.shape[:axis]) * math.prod(size)), 1)
    stretches = slide(inner, padded, size[0], axis, at_once)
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
