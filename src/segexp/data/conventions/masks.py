"""From what a label file holds to whole ids."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

from segexp.data.conventions.edges import WHITE, refuse_blended_colours, without_grey_edges
from segexp.errors import UserError
from segexp.volumes.segments import flatten
from segexp.volumes.volume import Volume

MAX_LABEL_ID = 65535


def whole_ids(volume: Volume) -> Volume:
    path, array = volume.source.path, volume.array
    if volume.segments:
        refuse_blended_colours(volume)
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
    return without_grey_edges(volume) if volume.array.dtype == np.uint8 else volume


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
