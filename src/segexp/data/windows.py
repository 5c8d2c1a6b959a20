"""Cutting out the windows that patches are sampled from.

Windows are (batch, slices, image channels and labels, rows, columns), and zero off the slice.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from segexp.data.batches import Slices

_RESIDENT_SHARE = 0.25  # of the GPU's free memory


class StreamedWindows:
    """Reads each window from the cache, on the host."""

    def __init__(self, slices: Slices, size: tuple[int, int], device: torch.device) -> None:
        self.slices, self.size, self.device = slices, np.array(size), device

    def sent(self, places: np.ndarray) -> Iterable[Tensor]:
        """What the device needs for each step, from the places of several."""
        return (sent(self.read(one), self.device) for one in places)

    def cut(self, windows: Tensor) -> Tensor:
        return windows

    def read(self, places: np.ndarray) -> Tensor:
        slices = self.slices
        planes = slices.cases[0].shape[1]
        windows = np.zeros((len(places), places.shape[1] - 2, planes, *self.size), np.float16)
        for window, centre, stack in zip(windows, places[:, :2], places[:, 2:], strict=True):
            case = slices.case_of[stack[0]]
            corner = centre - self.size // 2
            start, stop = corner.clip(min=0), np.minimum(corner + self.size, slices.sizes[stack[0]])
            source = map(slice, start, stop, strict=True)
            part = slices.cases[case].read(stack - slices.starts[case], slice(None), *source)
            window[..., *map(slice, start - corner, stop - corner, strict=True)] = part
        return torch.from_numpy(windows)


class ResidentWindows:
    """Keeps every slice on the device, so that a step sends only a few indices."""

    def __init__(self, slices: Slices, size: tuple[int, int], device: torch.device) -> None:
        self.canvas = _canvas(slices, device)
        self.offsets = [torch.arange(side, device=device) - side // 2 for side in size]
        self.plane_starts = torch.arange(self.canvas.shape[1], device=device)
        self.plane_starts *= self.canvas.stride(1)

    def sent(self, places: np.ndarray) -> Iterable[Tensor]:
        return sent(torch.from_numpy(places), self.canvas.device)

    def cut(self, places: Tensor) -> Tensor:
        rows, columns = (
            (places[:, axis, None] + self.offsets[axis]).clamp(-1, side - 1) % side
            for axis, side in enumerate(self.canvas.shape[2:])
        )
        # One flat index, since a GPU would write out each axis's at the windows' full size.
        planes = places[:, 2:, None] * self.canvas.stride(0) + self.plane_starts
        pixels = rows[:, :, None] * self.canvas.stride(2) + columns[:, None]
        return self.canvas.take(planes[..., None, None] + pixels[:, None, None])


def windows_of(
    slices: Slices, size: tuple[int, int], device: torch.device
) -> ResidentWindows | StreamedWindows:
    resident = device.type == "cuda" and (
        2 * _canvas_shape(slices).numel() < _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]
    )
    return (ResidentWindows if resident else StreamedWindows)(slices, size, device)


def sent(values: Tensor, device: torch.device) -> Tensor:
    """On the device, without waiting for it."""
    pinned = values.contiguous().pin_memory() if device.type == "cuda" else values
    return pinned.to(device, non_blocking=True)


def _canvas_shape(slices: Slices) -> torch.Size:
    # A last row and column of zeros stand for everything off the slice.
    rows, columns = (slices.sizes.max(axis=0) + 1).tolist()
    return torch.Size([len(slices), slices.cases[0].shape[1], rows, columns])


def _canvas(slices: Slices, device: torch.device) -> Tensor:
    canvas = torch.zeros(_canvas_shape(slices), dtype=torch.float16, device=device)
    for start, case in zip(slices.starts, slices.cases, strict=True):
        count, _, rows, columns = case.shape
        canvas[start : start + count, :, :rows, :columns] = torch.from_numpy(case.read())
    return canvas
