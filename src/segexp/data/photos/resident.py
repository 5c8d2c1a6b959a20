"""A set of photographs that is decoded once and kept on the device, which crops each batch."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from segexp.data.photos.folders import Photos, decode, random_box
from segexp.data.windows import sent

Squares = tuple[Tensor, Tensor]  # uint8 (images, side, side, 3), and each one's width and height


def kept_side(photos: Photos, size: int, smallest_share: float) -> int:
    """Enough for the smallest crop to fill the input, unless the images have fewer pixels."""
    return min(math.ceil(size / math.sqrt(smallest_share)), int(photos.sampled_sizes().max()))


def squares(photos: Photos, side: int, chosen: range) -> Squares:
    """Each image is stretched to a square. Crops are chosen by its own shape."""
    images = [decode(photos.path(index), side) for index in chosen]
    pixels = np.stack([np.asarray(image.resize((side, side))) for image in images])
    return torch.from_numpy(pixels), torch.tensor([image.size for image in images])


class ResidentPhotos:
    def __init__(
        self, parts: Iterable[Squares], count: int, side: int, device: torch.device
    ) -> None:
        self.pixels = torch.empty(count, side, side, 3, dtype=torch.uint8, device=device)
        self.sizes, start = np.empty((count, 2)), 0
        for pixels, sizes in parts:
            stop = start + len(pixels)
            self.pixels[start:stop], self.sizes[start:stop] = pixels, sizes.numpy()
            start = stop
        self.pixel_centres = torch.arange(side, device=device) + 0.5

    def random_crops(
        self, chosen: np.ndarray, size: int, smallest_share: float, draws: np.ndarray
    ) -> Tensor:
        """As `random_crop` cuts them from the files, with Pillow's antialiased bilinear filter."""
        sizes, side = self.sizes[chosen], len(self.pixel_centres)
        box = random_box(sizes.T, smallest_share, draws.T)
        start, stop = (np.transpose(box).reshape(-1, 2, 2) * side / sizes[:, None]).swapaxes(0, 1)
        step = (stop - start)[..., None] / size
        centres = start[..., None] + step * (np.arange(size) + 0.5)  # (batch, x and y, size)
        mirrored = draws[:, -1] < 0.5
        centres[mirrored, 0] = centres[mirrored, 0, ::-1]

        indices, places, reach = (
            sent(torch.from_numpy(array), self.pixels.device)
            for array in (chosen, centres.astype("float32"), np.maximum(step, 1).astype("float32"))
        )
        distances = (places[..., None] - self.pixel_centres).abs()
        weights = (reach[..., None] - distances).clamp_(min=0)
        across, down = (weights / weights.sum(-1, keepdim=True)).unbind(1)
        rows = torch.einsum("byi,bijc->byjc", down, self.pixels[indices].float())
        crops = torch.einsum("bxj,byjc->byxc", across, rows)
        return crops.round_().to(torch.uint8, memory_format=torch.contiguous_format)
