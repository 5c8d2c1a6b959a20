"""From what a label file holds to whole ids."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

from segexp.errors import UserError
from segexp.volumes.segments import flatten
from segexp.volumes.volume import Volume

MAX_LABEL_ID = 65535
WHITE = 255
GREY_EDGES = (
    "Black and white masks with grey edges, from resizing with interpolation or from JPEG, "
    "were cut at half."
)

_NEAR, _NEAR_IN_JPEG = 16, 40  # values this near to black or white say nothing either way
_JPEG_NOISE = 12
_SAMPLED_VOXELS = 20_000


def whole_ids(volume: Volume) -> Volume:
    path, array = volume.source.path, volume.array
    if volume.segments:
        return volume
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
    return _without_grey_edges(volume) if volume.array.dtype == np.uint8 else volume


def united(masks: Sequence[Volume]) -> Volume:
    """One scan's several label files, already on one grid, as one label map."""
    first = masks[0]
    remarks = tuple(dict.fromkeys(remark for mask in masks for remark in mask.remarks))
    if not any(mask.segments for mask in masks):
        array = reduce(np.maximum, (mask.array for mask in masks))
        for mask in masks:
            if ((mask.array != 0) & (mask.array != array)).any():
                raise UserError(f"{mask.source.path} overlaps another class in a further mask.")
        return replace(first, array=array, remarks=remarks)
    owners: dict[str, Volume] = {}
    for mask in masks:
        for name in sorted(frozenset().union(*mask.segments.values())):
            if (owner := owners.setdefault(name, mask)) is not mask and not mask.is_picture:
                raise UserError(
                    f"{owner.source.path} and {mask.source.path} both outline '{name}'. Keep one."
                )
    layers = (
        (name, None, mask.array[0] == value)
        for mask in masks
        for value, names in mask.segments.items()
        for name in names
    )
    array, segments = flatten(first.source.path, np.zeros(first.shape, np.uint16), layers)
    return replace(first, array=array[None], segments=segments, remarks=remarks)


def check_binary_conventions(
    ids: Mapping[Path, Collection[int]],
    remedy: str = """Name their one class in dataset.json, as in {"labels": {"lesion": 1}}""",
) -> None:
    """Unnamed masks of 0/1 among masks of 0/255 may be one class or two."""
    kinds = {tuple(own): path for path, own in sorted(ids.items(), reverse=True) if own}
    if kinds.keys() == {(1,), (WHITE,)}:
        raise UserError(
            f"Some masks are 0/1, such as {kinds[1,]}, and others 0/255, such as {kinds[WHITE,]}. "
            f"{remedy}, and both are read as that. If they are two classes, name both."
        )


def _without_grey_edges(volume: Volume) -> Volume:
    """A class fills an area. The greys of a blurred edge each lie next to another grey."""
    labels = volume.array[0]
    if labels.max() <= WHITE // 2 and not volume.source.lossy:
        return volume
    labels = labels.T if labels.flags.f_contiguous else labels
    near = _NEAR_IN_JPEG if volume.source.lossy else _NEAR
    greys = np.flatnonzero((labels >= near) & (labels <= WHITE - near))
    sampled = greys[:: len(greys) // _SAMPLED_VOXELS + 1]
    values, on_edge = labels.ravel()[sampled], _is_on_edge(labels, sampled, volume.source.lossy)
    counts, edge_counts = np.bincount(values), np.bincount(values, on_edge)
    levels = np.count_nonzero(counts)
    if levels < 3 and not volume.source.lossy:
        return volume

    whites = np.count_nonzero(labels > WHITE - near)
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


def _is_on_edge(labels: np.ndarray, flat_places: np.ndarray, is_lossy: bool) -> np.ndarray:
    places = np.unravel_index(flat_places, labels.shape)
    own, touches = labels[places].astype(int), np.zeros(len(flat_places), bool)
    for axis, size in enumerate(labels.shape):
        for step in (-1, 1):
            moved = (*places[:axis], np.clip(places[axis] + step, 0, size - 1), *places[axis + 1 :])
            other = labels[moved]
            touches |= abs(other - own) > _JPEG_NOISE if is_lossy else (other != own) & (other != 0)
    return touches
