"""Spectra of kernels and of feature maps. Zero frequency is at the centre of each."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from segexp.analysis.subject import Subject
from segexp.data.grid import Grid, as_input, stacks_around
from segexp.models.anatomy import Layer
from segexp.volumes.volume import Volume

RESPONSE_SIDE = 49  # odd, so that zero frequency has a sample of its own
_SHOWN_CHANNELS = 4
_HIGH_CYCLES_PER_PIXEL = 0.25


@dataclass(frozen=True)
class FeatureMaps:
    """A layer's output for one slice, before its norm and activation."""

    maps: np.ndarray  # the few channels that vary most
    spectra: np.ndarray
    high_frequency_share: float  # of the power of all channels


def frequencies(side: int) -> np.ndarray:
    """In cycles per pixel."""
    return np.fft.fftshift(np.fft.fftfreq(side))


def frequency_response(kernels: Tensor) -> np.ndarray:
    """The gain of each kernel (..., rows, columns) at `frequencies(RESPONSE_SIDE)`."""
    return _magnitudes(kernels.detach().cpu().double(), (RESPONSE_SIDE, RESPONSE_SIDE)).numpy()


def box_response(shape: Sequence[int]) -> np.ndarray:
    return frequency_response(torch.full(tuple(shape), 1 / (shape[0] * shape[1])))


def mean_response(weight: Tensor) -> np.ndarray:
    """The root mean square of all a layer's responses."""
    kernels = weight.detach().cpu().flatten(0, 1).flatten(1).double()
    # Their principal components have the same total power, and a million kernels have only nine.
    powers, components = torch.linalg.eigh(kernels.T @ kernels / len(kernels))
    responses = frequency_response(components.T.unflatten(1, weight.shape[2:]))
    return np.sqrt(np.tensordot(powers.clamp(min=0).numpy(), responses**2, 1))


def spectrum(maps: Tensor) -> Tensor:
    """Of maps less their mean, under a Hann window. The edges of a bare map would draw a cross
    in every spectrum, much like the bars of a box filter's."""
    rows, columns = (torch.hann_window(side, device=maps.device) for side in maps.shape[-2:])
    centred = maps - maps.mean((-2, -1), keepdim=True)
    return _magnitudes(centred * torch.outer(rows, columns), maps.shape[-2:])


def describe_maps(maps: Tensor) -> FeatureMaps:
    spectra = spectrum(maps)
    power = spectra.square().sum(0).cpu()
    rows, columns = (frequencies(side) for side in power.shape)
    high = torch.from_numpy(np.hypot(rows[:, None], columns) > _HIGH_CYCLES_PER_PIXEL)
    shown = maps.var((1, 2), correction=0).argsort(descending=True, stable=True)[:_SHOWN_CHANNELS]
    share = float(power[high].sum() / power.sum())
    return FeatureMaps(maps[shown].cpu().numpy(), spectra[shown].cpu().numpy(), share)


@torch.no_grad()
def feature_maps(subject: Subject, image: Volume, index: int) -> dict[Layer, FeatureMaps]:
    segmenter, plan = subject.segmenter, subject.segmenter.plan
    grid = Grid.of(image, plan)
    centre = np.array([int((index + 0.5) * grid.slices / image.shape[0])])
    depth = plan.patch[0] + 2 * plan.context  # a 3D patch's slices, or a slice and its neighbours
    chosen = stacks_around(centre, grid.slices, depth, grid.context_step)
    stack = grid.images(image, plan)[chosen].flatten(1, 2)
    if segmenter.network.needs_sliding_window():  # it sees only patches, and may take nothing else
        stack = _central_patch(stack, plan.patch[1:])
    found: dict[Layer, FeatureMaps] = {}

    def look(layer: Layer, _module: object, _input: object, output: Tensor) -> None:
        maps = output[0]
        found[layer] = describe_maps(maps[:, maps.shape[1] // 2] if maps.ndim == 4 else maps)

    with ExitStack() as hooks:
        for layer in subject.layers:
            if layer.is_spatial:
                hooks.enter_context(layer.module.register_forward_hook(partial(look, layer)))
        segmenter.network(as_input(stack.to(segmenter.hardware.device), plan))
    return found


def _central_patch(images: Tensor, size: Sequence[int]) -> Tensor:
    rows, columns = (wanted - side for wanted, side in zip(size, images.shape[-2:], strict=True))
    margins = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    return torch.nn.functional.pad(images, margins)  # a negative margin crops


def _magnitudes(values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.fft.fftshift(torch.fft.fft2(values, tuple(shape)).abs(), (-2, -1))
