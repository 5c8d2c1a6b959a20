"""Resizing class scores to labels without paying for every class at every pixel.

Where a pixel's four sources agree on the likeliest class, so does any weighted mean of them. Only
the others, along the borders, need the scores of all classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# From here on, a pixel's classes fill a vector register, and are best kept side by side.
MANY_CLASSES = 16

_PIXELS_PER_BLOCK = {"cpu": 2**13, "cuda": 2**20}  # on a CPU, as many as its cache holds

Shape = tuple[int, int]


def class_softmax(logits: Tensor) -> Tensor:
    """Over axis 1 of (batch, classes, rows, columns), in float32 and the faster memory layout."""
    if logits.shape[1] < MANY_CLASSES:
        return logits.to(torch.float32, memory_format=torch.contiguous_format).softmax(1)
    return logits.movedim(1, -1).softmax(-1, dtype=torch.float32).movedim(-1, 1)


def resized_argmax(scores: Tensor, shape: Shape) -> Tensor:
    """The argmax of (slices, classes, rows, columns) after bilinear resizing to `shape`."""
    return torch.stack([_resized_slice(one, shape) for one in scores])


def _resized_slice(scores: Tensor, shape: Shape) -> Tensor:
    table = scores.movedim(0, -1).flatten(0, 1).float()  # a row for each pixel
    best = _argmax(table).view(scores.shape[1:])
    if best.shape == shape:
        return best
    # For each target row and column: those of its four sources, and their weights.
    rows, row_weights = _sources(best.shape[0], shape[0], [0, 0, 1, 1], best.device)
    columns, column_weights = _sources(best.shape[1], shape[1], [0, 1, 0, 1], best.device)
    padded = F.pad(best[None], (0, 1, 0, 1), mode="replicate")[0]
    mixed = (best != padded[1:, :-1]) | (best != padded[:-1, 1:]) | (best != padded[1:, 1:])
    labels, mixed = (one[rows[:, 0]].index_select(1, columns[:, 0]) for one in (best, mixed))
    row_starts = rows * best.shape[1]
    for places in mixed.nonzero().split(_PIXELS_PER_BLOCK[best.device.type]):
        y, x = places.T.contiguous()
        sources = row_starts.index_select(0, y) + columns.index_select(0, x)
        weights = row_weights.index_select(0, y) * column_weights.index_select(0, x)
        means = F.embedding_bag(sources, table, per_sample_weights=weights, mode="sum")
        labels[y, x] = _argmax(means)
    return labels


def _sources(
    size: int, resized: int, sides: list[int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Along one axis: each target's source before it (side 0) or after it (1), and its weight."""
    centres = (torch.arange(resized, dtype=torch.float64, device=device) + 0.5) * size / resized
    places = (centres - 0.5).clamp(0, size - 1)[:, None]
    sources = places.long() + torch.tensor(sides, device=device)
    return sources.clamp(max=size - 1), (1 - (places - sources).abs()).float()


def _argmax(table: Tensor) -> Tensor:
    """Of each row. numpy's is vectorised, and torch's on a CPU is not."""
    found = torch.from_numpy(table.numpy().argmax(1)) if table.is_cpu else table.argmax(1)
    return found.to(torch.uint8)
