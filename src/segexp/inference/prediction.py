"""A scan's label map, with the probabilities and uncertainty behind it on request."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from segexp.data.grid import Grid
from segexp.inference.segmenter import Segmenter
from segexp.volumes.volume import Volume


class Prediction:
    """Arrays are (frames, slices, rows, columns), on the scan's own grid."""

    def __init__(
        self,
        segmenter: Segmenter,
        frames: Sequence[Volume],
        probabilities: bool = False,
        uncertainty: bool = False,
    ) -> None:
        self.frames, self._grid = frames, Grid.of(frames[0], segmenter.plan)
        shape = (len(frames), *frames[0].shape)
        # On the network's grid and in half precision: all classes at full size may not fit.
        kept = (*shape[:2], len(segmenter.plan.classes) + 1, *self._grid.final)
        self._probabilities = np.empty(kept, np.float16) if probabilities else None
        self.entropy = np.empty(shape, np.float32) if uncertainty else None
        self.indices = np.empty(shape, np.uint8)  # the network's classes: 0, 1, 2, ...
        for number, frame in enumerate(frames):
            self.indices[number] = segmenter.predict_volume(frame, partial(self._keep, number))

    def probability(self, index: int) -> np.ndarray:
        """One class's, the background being 0."""
        assert self._probabilities is not None
        native = np.empty(self.indices.shape, np.float32)
        for place in np.ndindex(native.shape[:2]):
            own = torch.from_numpy(self._probabilities[place][index]).float()
            # What lies outside a crop goes to the first of the two.
            pair = torch.stack([1 - own, own] if index else [own, 1 - own])
            native[place] = self._grid.native_probabilities(pair[None])[0, min(index, 1)].numpy()
        return native.clip(0, 1, out=native)

    def _keep(self, frame: int, slices: slice, chunk: Tensor) -> None:
        if self._probabilities is not None:
            self._probabilities[frame, slices] = chunk.half().cpu().numpy()
        if self.entropy is not None:
            native = self._grid.native_probabilities(chunk).clamp(min=1e-12)
            entropy = native.log().mul_(native).sum(1) / -math.log(chunk.shape[1])
            self.entropy[frame, slices] = entropy.clamp(0, 1).cpu().numpy()
