"""A scan's label map, with the probabilities and uncertainty behind it on request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from segexp.data.grid import Grid
from segexp.inference.segmenter import Segmenter
from segexp.volume import Volume


@dataclass(frozen=True)
class Prediction:
    """Arrays are (frames, slices, rows, columns), on the scan's own grid."""

    frames: Sequence[Volume]
    indices: np.ndarray  # the network's classes: 0, 1, 2, ...
    entropy: np.ndarray | None
    grid: Grid
    # Chunks on the network's grid, in half precision: all classes at full size may not fit.
    grid_probabilities: Sequence[Tensor]

    def probability(self, index: int) -> np.ndarray:
        """One class's, the background being 0."""
        planes = []
        for chunk in self.grid_probabilities:
            own = chunk[:, index].float()
            # What lies outside a crop goes to the first of the two.
            pair = torch.stack([1 - own, own] if index else [own, 1 - own], dim=1)
            planes.append(self.grid.native_probabilities(pair)[:, min(index, 1)].clone())
        return torch.cat(planes).clamp_(0, 1).numpy().reshape(self.indices.shape)


def predict_frames(
    segmenter: Segmenter, frames: Sequence[Volume], probabilities: bool, uncertainty: bool
) -> Prediction:
    grid = Grid.of(frames[0], segmenter.plan)
    chunks, entropies = [], []

    def watch(_: slice, chunk: Tensor) -> None:
        if probabilities:
            chunks.append(chunk.half().cpu())
        if uncertainty:
            nats = torch.special.entr(grid.native_probabilities(chunk).clamp(0, 1)).sum(1)
            entropies.append((nats / math.log(chunk.shape[1])).clamp(0, 1).cpu())

    indices = np.stack([segmenter.predict_volume(frame, watch) for frame in frames])
    entropy = torch.cat(entropies).numpy().reshape(indices.shape) if uncertainty else None
    return Prediction(frames, indices, entropy, grid, chunks)
