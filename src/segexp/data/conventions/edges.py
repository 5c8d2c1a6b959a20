"""Masks whose edges were blurred, by resizing with interpolation or by JPEG.

A class fills an area, whereas each voxel of a blurred edge lies next to yet another value.
"""

from dataclasses import dataclass, replace

import numpy as np

from segexp.errors import UserError
from segexp.volumes.volume import Volume

WHITE = 255
GREY_EDGES = (
    "Black and white masks with grey edges, from resizing with interpolation or from JPEG, "
    "were cut at half."
)

_HALF = 128
_NEAR, _NEAR_IN_JPEG = 16, 40  # values this near to black or white say nothing either way
_JPEG_NOISE = 12
_SAMPLED_VOXELS = 20_000


@dataclass(frozen=True)
class _Levels:
    """The values among some voxels, and how many of each lie on an edge."""

    values: np.ndarray
    counts: np.ndarray
    on_edge: np.ndarray

    @staticmethod
    def among(labels: np.ndarray, chosen: np.ndarray, is_lossy: bool = False) -> _Levels:
        flat_places = np.flatnonzero(chosen)
        flat_places = flat_places[:: len(flat_places) // _SAMPLED_VOXELS + 1]
        places = np.unravel_index(flat_places, labels.shape)
        own, is_on_edge = labels[places].astype(int), np.zeros(len(flat_places), bool)
        for axis, size in enumerate(labels.shape):
            for step in (-1, 1):
                moved = np.clip(places[axis] + step, 0, size - 1)
                other = labels[*places[:axis], moved, *places[axis + 1 :]]
                differs = abs(other - own) > (_JPEG_NOISE if is_lossy else 0)
                is_on_edge |= differs & ((other != 0) | is_lossy)
        values, which, counts = np.unique(own, return_inverse=True, return_counts=True)
        return _Levels(values, counts, np.bincount(which, is_on_edge, len(values)))

    @property
    def fill_no_area(self) -> bool:
        total = self.counts.sum()
        areas = (self.on_edge < 0.7 * self.counts) & (self.counts > total / 20)
        return bool(self.on_edge.sum() >= 0.8 * total and not areas.any())

    @property
    def are_blends(self) -> bool:
        """Whether most of the values occur on edges alone."""
        blends = np.count_nonzero(self.on_edge > 0.9 * self.counts)
        return bool(blends >= max(4, 0.6 * len(self.values)))


def without_grey_edges(volume: Volume) -> Volume:
    """An 8-bit mask of one class is cut at half. With several, nothing tells where each ends."""
    labels, is_lossy = volume.array[0], volume.source.lossy
    if labels.max() < _HALF and not is_lossy:
        return volume
    labels = labels.T if labels.flags.f_contiguous else labels
    near = _NEAR_IN_JPEG if is_lossy else _NEAR
    is_white = labels > WHITE - near
    is_grey = (labels >= near) & ~is_white
    greys = _Levels.among(labels, is_grey, is_lossy)
    spans_the_ramp = len(greys.values) >= 3 and greys.values[0] < _HALF <= greys.values[-1]
    if not (spans_the_ramp or is_lossy):
        return volume

    # The greys of an image, given as a mask by mistake, are far more than an outline has.
    most_greys = np.clip(20 * np.count_nonzero(is_white), labels.size / 100, labels.size / 4)
    if greys.fill_no_area and np.count_nonzero(is_grey) <= most_greys:
        binary = (volume.array >= _HALF) * np.uint8(WHITE)
        return replace(volume, array=binary, remarks=(*volume.remarks, GREY_EDGES))
    if is_lossy or greys.are_blends:
        raise _blurred(volume, f"{len(np.unique(labels))} shades of grey")
    return volume


def refuse_blended_colours(volume: Volume) -> None:
    labels = volume.array[0]
    may_be_blended = volume.source.format == "pictures" and len(volume.segments) >= 4
    if may_be_blended and _Levels.among(labels, labels != 0).are_blends:
        raise _blurred(volume, f"{len(volume.segments)} colours")


def _blurred(volume: Volume, content: str) -> UserError:
    return UserError(
        f"{volume.source.path} holds {content}. Is it an image, or a mask of several classes that "
        "was resized with interpolation or saved as JPEG? Resize masks with nearest neighbours, "
        "and save them without loss."
    )
