"""From what a label file holds to whole ids."""

from dataclasses import replace

import numpy as np

from segexp.errors import UserError
from segexp.volumes.volume import Volume

MAX_LABEL_ID = 65535
WHITE = 255
GREY_EDGES = (
    "Black and white masks with grey edges, from resizing with interpolation or from JPEG, "
    "were cut at half."
)

_NEAR = 16  # JPEG leaves black and white about this far from 0 and 255
_SAMPLED_VOXELS = 20_000


def whole_ids(volume: Volume) -> Volume:
    path, array = volume.source.path, volume.array
    if len(array) > 1:
        raise UserError(f"{path} has {len(array)} frames or channels; a label map has one.")
    if array.dtype != np.uint8:
        with np.errstate(invalid="ignore"):
            whole = np.rint(array, out=np.empty_like(array, np.uint16), casting="unsafe")
            inexact = whole.T != array.T
            wrong = array.T[inexact][~(np.abs(array.T[inexact] - whole.T[inexact]) <= 1e-3)]
        if len(wrong):
            raise UserError(
                f"{path} holds the label value {wrong[0]:g}. Labels are whole numbers from 0 to "
                f"{MAX_LABEL_ID}; was this map resampled with interpolation?"
            )
        volume = replace(volume, array=whole.astype(np.min_scalar_type(whole.max()), copy=False))
    if volume.array.dtype == np.uint8 and not volume.segments:
        return _without_grey_edges(volume)
    return volume


def _without_grey_edges(volume: Volume) -> Volume:
    """A class fills an area. The greys of a blurred edge each lie next to another grey."""
    labels = volume.array[0]
    if labels.max() <= WHITE // 2 and not volume.source.lossy:
        return volume
    labels = labels.T if labels.flags.f_contiguous else labels
    greys = np.flatnonzero((labels >= _NEAR) & (labels <= WHITE - _NEAR))
    sampled = greys[:: len(greys) // _SAMPLED_VOXELS + 1]
    values, on_edge = labels.ravel()[sampled], _touches_another_id(labels, sampled)
    counts, edge_counts = np.bincount(values), np.bincount(values, on_edge)
    levels = np.count_nonzero(counts)
    if levels < 3 and not volume.source.lossy:
        return volume

    whites = np.count_nonzero(labels > WHITE - _NEAR)
    is_outline = len(greys) <= max(min(labels.size / 4, 20 * whites), labels.size / 100)
    plateaus = np.count_nonzero((edge_counts < 0.7 * counts) & (counts > len(values) / 20))
    if is_outline and on_edge.sum() >= 0.8 * len(values) and not plateaus:
        binary = (volume.array > WHITE // 2).astype(np.uint8) * np.uint8(WHITE)
        return replace(volume, array=binary, remarks=(*volume.remarks, GREY_EDGES))
    edge_levels = np.count_nonzero(edge_counts > 0.9 * counts)
    if volume.source.lossy or edge_levels >= max(16, 0.8 * levels):
        raise UserError(
            f"{volume.source.path} holds {len(np.unique(labels))} shades of grey. Is it an image, "
            "or a mask of several classes that was resized with interpolation or saved as JPEG? "
            "Resize masks with nearest neighbours, and save them without loss."
        )
    return volume


def _touches_another_id(labels: np.ndarray, flat_places: np.ndarray) -> np.ndarray:
    places = np.unravel_index(flat_places, labels.shape)
    own, touches = labels[places], np.zeros(len(flat_places), bool)
    for axis, size in enumerate(labels.shape):
        for step in (-1, 1):
            moved = (*places[:axis], np.clip(places[axis] + step, 0, size - 1), *places[axis + 1 :])
            touches |= (labels[moved] != own) & (labels[moved] != 0)
    return touches
