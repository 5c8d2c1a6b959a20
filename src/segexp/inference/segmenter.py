"""Volume in, label map out: the one path behind validation, test and `predict`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from segexp.data.grid import Grid, as_input, neighbours, stacks_around
from segexp.data.labels import LabelScheme, places_among
from segexp.data.many_classes import MANY_CLASSES, class_softmax
from segexp.data.planning.components import Postprocessing
from segexp.errors import UserError
from segexp.hardware import Hardware
from segexp.inference.domain import read_frames, require_geometry
from segexp.inference.folding import folded
from segexp.inference.sliding_window import interpolated, slide, sliding_window
from segexp.models.network import Network
from segexp.records.predictions import SegmenterRecord
from segexp.specs.data import Plan
from segexp.specs.train import ScoringSpec, TrainSpec
from segexp.volumes.volume import Volume, as_stored

_PIXELS_PER_PASS = {"cpu": 2**18, "cuda": 2**22}

# Receives a few of the scan's slices at a time, and their probabilities in the network's pixels.
Watcher = Callable[[slice, Tensor], None]


@dataclass(frozen=True)
class Member:
    """One trained network of an ensemble."""

    network: Network
    plan: Plan
    spec: TrainSpec
    folder: Path = Path()
    train_scans: Sequence[str] = ()  # hashes of the images that it trained on


class Segmenter:
    def __init__(
        self,
        members: Sequence[Member],
        hardware: Hardware,
        scoring: ScoringSpec,
        check_intensities: bool = True,
    ) -> None:
        self.check_intensities = check_intensities
        self.members, self.hardware, self.scoring = members, hardware, scoring
        self.plan, self.spec, self.network = members[0].plan, members[0].spec, members[0].network
        self._networks = [member.network for member in members]
        self._tiles = [network.needs_sliding_window() for network in self._networks]
        plans = [member.plan for member in members]
        self.postprocessing = Postprocessing.of(plans, scoring.largest_component)
        if scoring.flips and not all(m.spec.augment.mirrors(m.plan) for m in members):
            raise UserError(
                "Test-time flips need a run that trained with flips; without them it would mistake "
                "left for right. Train with augment.flips=always."
            )
        self.flips: list[list[int]] = [[], [-2], [-1], [-2, -1]] if scoring.flips else [[]]

    def freeze(self) -> Self:
        """From now on use faster copies of the networks, which further training leaves alone."""
        self._networks = [
            folded(member.network).place(self.hardware.device) for member in self.members
        ]
        return self

    def record(self) -> SegmenterRecord:
        return SegmenterRecord(
            runs=[_run_name(member.folder) for member in self.members],
            dataset=self.plan.dataset,
            synthetic=self.plan.synthetic,
            classes=self.plan.classes,
            regions=self.plan.regions,
            flips=self.scoring.flips,
            largest_component=self.postprocessing.one_component,
            postprocessing=self.postprocessing.describe(),
        )

    def read(self, paths: Sequence[Path]) -> list[Volume]:
        """A scan's frames, each sliced as in training. `paths` are one file, or one per channel."""
        return read_frames(paths, self.plan, self.check_intensities)

    def predict(self, path: str | Path, *other_channels: str | Path) -> np.ndarray:
        """A scan's label map, under the dataset's ids and with the axes of its file."""
        frames = self.read([Path(file).expanduser() for file in (path, *other_channels)])
        labels = np.stack([self.predict_volume(frame) for frame in frames])
        return as_stored(self.label_ids(labels), frames[0])

    def predict_volume(self, image: Volume, watch: Watcher | None = None) -> np.ndarray:
        """Class indices for a sliced volume, on its own grid."""
        return self.filtered(self.predict_unfiltered(image, watch))

    @torch.inference_mode()
    def predict_unfiltered(self, image: Volume, watch: Watcher | None = None) -> np.ndarray:
        inputs = self._inputs(image)
        grid, count = inputs[0][0], image.shape[0]
        labels = np.empty(image.shape, np.uint8)
        # A few slices at a time, so that a whole volume of probabilities is never held.
        pixels = max(math.prod(grid.final), math.prod(grid.native) // 4)
        chunk = max(self._pixels_per_pass // pixels, 1)
        parts = [slice(start, min(start + chunk, count)) for start in range(0, count, chunk)]
        streams = [self._stream(index, *own, parts) for index, own in enumerate(inputs)]
        for part in parts:
            probabilities = _mean(
                grid.taken_from(own, next(stream))
                for (own, _), stream in zip(inputs, streams, strict=True)
            )
            labels[part] = grid.native_labels(probabilities).cpu().numpy()
            if watch:
                watch(part, probabilities)
        return labels

    def filtered(self, labels: np.ndarray) -> np.ndarray:
        return self.postprocessing.apply(labels)

    def label_ids(self, indices: np.ndarray) -> np.ndarray:
        return LabelScheme.of(self.plan).ids(indices)

    @property
    def _pixels_per_pass(self) -> int:
        most = _PIXELS_PER_PASS["cuda" if self.hardware.device.type == "cuda" else "cpu"]
        return most // max((len(self.plan.classes) + 1) // MANY_CLASSES, 1)

    def _inputs(self, image: Volume) -> list[tuple[Grid, Tensor]]:
        """Each member's slices. Plans follow from training labels, so folds' may differ."""
        prepared: dict[object, tuple[Grid, Tensor]] = {}
        inputs = []
        for plan in (member.plan for member in self.members):
            require_geometry(image, plan)  # the scan was read by the first plan alone
            grid = Grid.of(image, plan)
            if (key := (grid, repr(plan.intensity))) not in prepared:
                prepared[key] = grid, grid.images(image, plan).to(self.hardware.device)
            inputs.append(prepared[key])
        return inputs

    def _stream(
        self, member_index: int, grid: Grid, slices: Tensor, parts: Sequence[slice]
    ) -> Iterator[Tensor]:
        """One member's probabilities (slices, classes, rows, columns) for each part of the scan."""
        plan, vote = self.members[member_index].plan, partial(self._vote, member_index)
        places, depth = places_among(grid.slices, parts[-1].stop), plan.patch[0]
        if plan.spatial_dims == 2:
            every = np.arange(grid.slices)
            stacks = neighbours(every, grid.slices, plan.context, grid.context_step)
            batches = torch.from_numpy(stacks).split(parts[0].stop)
            stretches: Iterator[Tensor] = (vote(slices[batch]) for batch in batches)
        else:
            if grid.slices < depth:
                slices = slices[stacks_around(np.array([grid.slices // 2]), grid.slices, depth)[0]]
                places += depth // 2 - grid.slices // 2
            stretches = slide(lambda slab: vote(slab[None])[0].transpose(0, 1), slices, depth, -4)
        return interpolated(stretches, (places[part] for part in parts))

    def _vote(self, member_index: int, stacks: Tensor) -> Tensor:
        """From (batch, slices, channels, rows, columns), the mean over the flips."""
        network, plan = self._networks[member_index], self.members[member_index].plan
        tile, stacks = plan.patch[1:] if self._tiles[member_index] else (), stacks.flatten(1, 2)

        def softmax(images: Tensor) -> Tensor:
            with self.hardware.autocast():
                logits = network(as_input(images, plan))
            return class_softmax(logits)

        def flipped(axes: list[int]) -> Tensor:
            images = stacks.flip(axes) if axes else stacks
            vote = sliding_window(softmax, images, tile, self._pixels_per_pass)
            return vote.flip(axes) if axes else vote

        return _mean(map(flipped, self.flips))


def _mean(votes: Iterator[Tensor]) -> Tensor:
    total, count = next(votes), 1
    for vote in votes:
        total, count = total + vote, count + 1
    return total.div_(count) if count > 1 else total


def _run_name(path: Path) -> str:
    """`study/variant/folder`, or an exported file's name."""
    return path.name if path.is_file() else "/".join(path.resolve().parts[-3:])
