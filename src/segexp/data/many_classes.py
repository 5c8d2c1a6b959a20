"""Resizing class scores to labels without paying for every class at every pixel.

Where a pixel's four sources agree on the likeliest class, so does any weighted mean of them. Only
the others, along the borders, need the scores of all classes.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

# From here on, a pixel's classes fill a vector register, and are best kept side by side.
MANY_CLASSES = 16

_PIXELS_PER_BLOCK = {"cpu": 2**12, "cuda": 2**20}  # on a CPU, as many as its cache holds

Shape = tuple[int, int]


def class_softmax(logits: Tensor) -> Tensor:
    """Over axis 1 of (batch, classes, *size), in float32 and the faster memory layout."""
    if logits.shape[1] < MANY_CLASSES:
        return logits.to(torch.float32, memory_format=torch.contiguous_format).softmax(1)
    return logits.movedim(1, -1).softmax(-1, dtype=torch.float32).movedim(-1, 1)


def likeliest_classes(scores: Tensor) -> Tensor:
    """`argmax(1)` of float32 probabilities, which a CPU does not vectorise as it does `amax`."""
    if not scores.is_cpu:
        return scores.argmax(1).to(torch.uint8)
    bits = scores.view(torch.int32)  # which sort as positive floats do, and sooner
    shortfalls = bits - bits.amax(1, keepdim=True)  # negative but for the best, whose rank shows
    ranks = 255 - torch.arange(scores.shape[1], dtype=torch.int32)
    return ~shortfalls.movedim(1, -1).bitwise_or_(ranks).amax(-1).to(torch.uint8)


def resized_argmax(scores: Tensor, shape: Shape) -> Tensor:
    """The argmax of (slices, classes, rows, columns) after bilinear resizing to `shape`."""
    return torch.stack([_resized_slice(one, shape) for one in scores])


def _resized_slice(scores: Tensor, shape: Shape) -> Tensor:
    table = scores.movedim(0, -1).flatten(0, 1).float()  # a row for each pixel
    best = likeliest_classes(table).view(scores.shape[1:])
    if best.shape == shape:
        return best
    sources, weights = _bilinear(tuple(best.shape), shape, best.device)
    padded = F.pad(best[None], (0, 1, 0, 1), mode="replicate")[0]
    mixed = (best != padded[1:, :-1]) | (best != padded[:-1, 1:]) | (best != padded[1:, 1:])
    labels, mixed = (one.flatten().index_select(0, sources[:, 0]) for one in (best, mixed))
    places, block = mixed.nonzero()[:, 0], _PIXELS_PER_BLOCK[best.device.type]
    blocks = (one.index_select(0, places).split(block) for one in (sources, weights))
    likeliest = [
        likeliest_classes(F.embedding_bag(pixels, table, per_sample_weights=shares, mode="sum"))
        for pixels, shares in zip(*blocks, strict=True)
    ]
    return labels.index_copy_(0, places, torch.cat(likeliest)).view(shape)


@lru_cache(maxsize=1)
def _bilinear(size: Shape, resized: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each target pixel: its four sources, the top left one first, and their weights."""
    rows, row_weights = _sources(size[0], resized[0], [0, 0, 1, 1], device)
    columns, column_weights = _sources(size[1], resized[1], [0, 1, 0, 1], device)
    sources, weights = rows[:, None] * size[1] + columns, row_weights[:, None] * column_weights
    return sources.flatten(0, 1).int(), weights.flatten(0, 1)


def _sources(
    size: int, resized: int, sides: list[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Along one axis: each target's source before it (side 0) or after it (1), and its weight."""
    centres = (torch.arange(resized, dtype=torch.float64, device=device) + 0.5) * size / resized
    places = (centres - 0.5).clamp(0, size - 1)[:, None]
    sources = places.long() + torch.tensor(sides, device=device)
    return sources.clamp(max=size - 1), (1 - (places - sources).abs()).float()
