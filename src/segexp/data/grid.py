"""To the network's grid and back. Training and prediction share every line of it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segexp.data.intensity import remove_outliers
from segexp.data.labels import resized_labels
from segexp.data.many_classes import MANY_CLASSES, resized_argmax
from segexp.data.scans import resampled_size, resampled_slices
from segexp.specs.data import Intensity, Plan
from segexp.volumes.volume import Volume

Shape = tuple[int, int]


@dataclass(frozen=True)
class Grid:
    """One scan's slices: `native`, resampled to `resampled`, then cut or padded to `final`.

    The network sees `slices` of them. Labels and probabilities here are in the scan's own slices.
    """

    native: Shape
    resampled: Shape
    final: Shape
    slices: int = 1
    context_step: int = 1

    @staticmethod
    def of(volume: Volume, plan: Plan) -> Grid:
        (count, rows, columns), path = volume.shape, volume.source.path
        gap_mm = volume.spacing_mm[0] if volume.spacing_mm else None
        in_plane_mm = volume.spacing_mm and volume.spacing_mm[1:]
        resampled = resampled_size(path, (rows, columns), in_plane_mm, plan)
        slices, step = resampled_slices(path, count, gap_mm, plan), plan.context_step(gap_mm)
        return Grid((rows, columns), resampled, plan.crop or resampled, slices, step)

    def images(self, volume: Volume, plan: Plan) -> Tensor:
        """Normalised slices, (slices, channels, rows, columns)."""
        images = torch.empty(self.slices, len(plan.intensity), *self.final)
        for index, (channel, intensity) in enumerate(
            zip(volume.array, plan.intensity, strict=True)
        ):
            values = torch.from_numpy(np.array(channel, np.float32, order="C"))
            _normalise(values, intensity)
            values = _centred(_resized(values, self.resampled), self.final).flatten(1)
            values = _resized(values[None], (self.slices, values.shape[1]))
            images[:, index] = values.view(-1, *self.final)
        return images

    def labels(self, native_indices: np.ndarray) -> Tensor:
        """Class indices, (slices, rows, columns), resampled as probabilities would be."""
        if self.resampled != self.native:
            native_indices = resized_labels(native_indices, self.resampled)
        return _centred(torch.from_numpy(native_indices), self.final)

    def native_labels(self, probabilities: Tensor) -> Tensor:
        """(slices, classes, rows, columns) on this grid to class indices on the scan's own."""
        resize = resized_argmax if probabilities.shape[1] >= MANY_CLASSES else _likeliest
        return resize(self._uncropped(probabilities), self.native)

    def native_probabilities(self, probabilities: Tensor) -> Tensor:
        return F.interpolate(self._uncropped(probabilities), self.native, mode="bilinear")

    def taken_from(self, other: Grid, probabilities: Tensor) -> Tensor:
        """Probabilities on another plan's grid of the same scan, brought to this one."""
        if (other.resampled, other.final) == (self.resampled, self.final):
            return probabilities
        whole = other._uncropped(probabilities)
        return _with_background(F.interpolate(whole, self.resampled, mode="bilinear"), self.final)

    def spacing_mm(self, native_mm: tuple[float, ...] | None) -> tuple[float, ...] | None:
        scales = (1, *np.divide(self.native, self.resampled))
        return native_mm and tuple(np.multiply(native_mm, scales).tolist())

    def _uncropped(self, probabilities: Tensor) -> Tensor:
        return _with_background(probabilities, self.resampled)


def neighbours(
    index: np.ndarray, count: int | np.ndarray, context: int, step: int | np.ndarray = 1
) -> np.ndarray:
    """For each slice, the slices of its input in 2D."""
    return stacks_around(index, count, 2 * context + 1, step)


def stacks_around(
    index: np.ndarray, count: int | np.ndarray, depth: int, step: int | np.ndarray = 1
) -> np.ndarray:
    """`depth` slices about each one. The first and the last stand in beyond the ends."""
    offsets = (np.arange(depth) - depth // 2) * np.reshape(step, (-1, 1))
    return np.clip(index[:, None] + offsets, 0, np.reshape(count, (-1, 1)) - 1)


def as_input(stacks: Tensor, plan: Plan) -> Tensor:
    """(batch, slices x channels, rows, columns) in the form that the network takes."""
    if plan.spatial_dims == 3:
        stacks = stacks.unflatten(1, (-1, len(plan.intensity))).transpose(1, 2)
    if plan.repeat_channels > 1:
        stacks = torch.cat([stacks] * plan.repeat_channels, dim=1)
    layout = torch.channels_last if plan.spatial_dims == 2 else torch.channels_last_3d
    return stacks.contiguous(memory_format=layout)


def _resized(planes: Tensor, shape: Shape) -> Tensor:
    if planes.shape[1:] == shape:
        return planes
    shrinks = bool(np.less(shape, planes.shape[1:]).any())
    return F.interpolate(planes[:, None], shape, mode="bilinear", antialias=shrinks)[:, 0]


def _normalise(values: Tensor, intensity: Intensity) -> None:
    counted = values
    if intensity.reach:
        counted = torch.from_numpy(remove_outliers(values.numpy(), intensity.reach))
    if intensity.method == "zscore":
        offset = float(counted.mean())
        scale = float((counted - offset).square_().mean().sqrt())
    else:
        low, high = intensity.window_hu or map(float, counted.aminmax())
        values.clamp_(low, high)
        offset, scale = low, high - low
    values.sub_(offset).div_(scale or 1.0)


def _with_background(probabilities: Tensor, shape: Shape) -> Tensor:
    """Cut about the centre, or padded with background."""
    if probabilities.shape[-2:] == shape:
        return probabilities
    foreground = _centred(probabilities[:, 1:], shape)
    return torch.cat([1 - foreground.sum(1, keepdim=True), foreground], dim=1)


def _centred(x: Tensor, shape: Shape) -> Tensor:
    """Cut or zero-pad about the centre. Doing it in reverse puts every pixel back in its place."""
    rows, columns = (wanted - size for wanted, size in zip(shape, x.shape[-2:], strict=True))
    top, left = int(rows / 2), int(columns / 2)
    return F.pad(x, (left, columns - left, top, rows - top))


def _likeliest(scores: Tensor, shape: Shape) -> Tensor:
    """The argmax of bilinearly resized class scores, computed only where foreground could win."""
    labels = torch.zeros(len(scores), *shape, dtype=torch.uint8, device=scores.device)
    contested = scores[:, 0] <= 0.5
    slices = contested.flatten(1).any(1).nonzero()[:, 0]
    if len(slices) == 0:
        return labels
    anywhere = contested.any(0)
    rows, row_sources, row_places = _reach(anywhere.any(1), shape[0])
    columns, column_sources, column_places = _reach(anywhere.any(0), shape[1])
    places = torch.stack(torch.meshgrid(column_places, row_places, indexing="xy"), dim=-1)
    box = scores[:, :, row_sources, column_sources][slices].float()
    places = places.to(box).expand(len(box), -1, -1, -1)
    resized = F.grid_sample(box, places, padding_mode="border", align_corners=False)
    labels[slices, rows, columns] = resized.max(1).indices.to(torch.uint8)
    return labels


def _reach(active: Tensor, size: int) -> tuple[slice, slice, Tensor]:
    """Along one axis: the targets that active sources touch, the sources that those targets
    read, and each target's place among those sources, from -1 to 1."""
    first, last = active.nonzero()[[0, -1], 0].tolist()
    start, stop = max(first - 1, 0), min(last + 2, len(active))
    scale = size / len(active)
    targets = slice(math.floor(start * scale), min(math.ceil(stop * scale), size))
    centres = (torch.arange(targets.start, targets.stop, dtype=torch.float64) + 0.5) / scale
    return targets, slice(start, stop), 2 * (centres - start) / (stop - start) - 1
