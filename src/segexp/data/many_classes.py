"""Resizing class scores to labels without paying for every class at every pixel.

Where a pixel's four sources agree on the likeliest class, so does any weighted mean of them. Only
the others, along the borders, need the scores of all classes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

# From here on, a pixel's classes fill a vector register, and are best kept side by side.
MANY_CLASSES = 16

_PIXELS_PER_BLOCK = {"cpu": 2**12, "cuda": 2**20}  # on a CPU, as many as its cache holds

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
    top, bottom, down = _sources(best.shape[0], shape[0], best.device)
    left, right, across = _sources(best.shape[1], shape[1], best.device)
    upper, lower = best[top], best[bottom]
    labels, mixed = upper.index_select(1, left), upper != lower
    mixed = mixed.index_select(1, left) | mixed.index_select(1, right)
    mixed |= labels != upper.index_select(1, right)
    for places in mixed.nonzero().split(_PIXELS_PER_BLOCK[best.device.type]):
        y, x = places.T.contiguous()
        rows = [(top.take(y), 1 - down.take(y)), (bottom.take(y), down.take(y))]
        columns = [(left.take(x), 1 - across.take(x)), (right.take(x), across.take(x))]
        corners = [(r * best.shape[1] + c, u * v) for r, u in rows for c, v in columns]
        sources, weights = (torch.stack(part, dim=1) for part in zip(*corners, strict=True))
        means = F.embedding_bag(sources, table, per_sample_weights=weights, mode="sum")
        labels[y, x] = _argmax(means)
    return labels


def _sources(size: int, resized: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis: each target's two sources, and the weight of the second."""
    centres = (torch.arange(resized, dtype=torch.float64, device=device) + 0.5) * size / resized
    places = (centres - 0.5).clamp(0, size - 1)
    first = places.long()
    return first, (first + 1).clamp(max=size - 1), (places - first).float()


def _argmax(table: Tensor) -> Tensor:
    """Of each row. numpy's is vectorised, and torch's on a CPU is not."""
    found = torch.from_numpy(table.numpy().argmax(1)) if table.is_cpu else table.argmax(1)
    return found.to(torch.uint8)
