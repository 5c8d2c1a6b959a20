"""A scan's label map, with the probabilities and uncertainty behind it on request."""

import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from isal import isal_zlib
from torch import Tensor

from segexp.data.grid import Grid
from segexp.files import file_error
from segexp.inference.segmenter import Segmenter
from segexp.volumes.volume import Volume

# Probabilities are kept in so many steps: unlikely classes become zeros, which take no room.
_LEVELS = 2**16 - 1
_WRITTEN_LEVELS = 2**18  # more digits than that are noise, which would not compress
_MOST_BYTES_IN_MEMORY = 2**27

Place = tuple[int, int]  # a frame and a slice


class Prediction:
    """Arrays are (frames, slices, rows, columns), on the scan's own grid.

    With a `spill_folder`, the probabilities are kept, there if they are many.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        frames: Sequence[Volume],
        spill_folder: Path | None = None,
        uncertainty: bool = False,
    ) -> None:
        self.frames, self._grid = frames, Grid.of(frames[0], segmenter.plan)
        shape = (len(frames), *frames[0].shape)
        self._store = _ProbabilityStore(spill_folder) if spill_folder else None
        self.entropy = np.empty(shape, np.float32) if uncertainty else None
        self.indices = np.empty(shape, np.uint8)  # the network's classes: 0, 1, 2, ...
        for number, frame in enumerate(frames):
            self.indices[number] = segmenter.predict_volume(frame, partial(self._keep, number))

    def probability(self, index: int) -> np.ndarray:
        """One class's, the background being 0."""
        assert self._store is not None
        native = np.zeros(self.indices.shape, np.float32)
        for place, own in self._store.slices_of(index):
            # What lies outside a crop goes to the first of the two.
            pair = torch.stack([1 - own, own] if index else [own, 1 - own])
            resized = self._grid.native_probabilities(pair[None])[0, min(index, 1)]
            rounded = resized.clamp_(0, 1).mul_(_WRITTEN_LEVELS).round_().div_(_WRITTEN_LEVELS)
            native[place] = rounded.numpy()
        return native

    def close(self) -> None:
        if self._store:
            self._store.file.close()

    def _keep(self, frame: int, slices: slice, chunk: Tensor) -> None:
        for index, probabilities in enumerate(chunk, start=slices.start):
            if self._store:
                self._store.add((frame, index), probabilities)
            if self.entropy is not None:
                native = self._grid.native_probabilities(probabilities[None])[0].clamp_(min=1e-12)
                entropy = native.log().mul_(native).sum(0) / -math.log(len(native))
                self.entropy[frame, index] = entropy.clamp_(0, 1).cpu().numpy()


class _ProbabilityStore:
    """Takes all classes slice by slice, and gives all slices class by class.

    900 slices of 117 classes are 14 GB even on the network's grid, so they wait compressed in a
    file. That lies in the output's folder, because the system's temporary one may be memory.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        self._blocks: dict[int, list[tuple[Place, int, int]]] = defaultdict(list)

    def add(self, place: Place, probabilities: Tensor) -> None:
        """`probabilities` are (classes, rows, columns)."""
        levels = probabilities.mul(_LEVELS).round_().cpu().numpy().astype(np.uint16, order="C")
        self._shape = levels.shape[1:]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for index, plane in enumerate(levels):
                if index == 0 or plane.any():  # the background also fills what a crop leaves out
                    start = self.file.seek(0, os.SEEK_END)
                    size = self.file.write(isal_zlib.compress(plane.data, 1))
                    self._blocks[index].append((place, start, size))
        except OSError as error:
            raise file_error("write to", self.folder, error) from error

    def slices_of(self, index: int) -> Iterator[tuple[Place, Tensor]]:
        """Those that are left out are zero throughout."""
        for place, start, size in self._blocks[index]:
            self.file.seek(start)
            levels = np.frombuffer(isal_zlib.decompress(self.file.read(size)), np.uint16)
            yield place, torch.from_numpy(levels.reshape(self._shape) / np.float32(_LEVELS))
