"""What `segexp.score` accepts from its caller."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from segexp.errors import UserError


def checked_labels(values: ArrayLike, name: str) -> np.ndarray:
    """A label map in the narrowest integer type, which is also the fastest to score."""
    try:
        labels = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:  # ragged, or a tensor on a GPU
        raise UserError(f"{name} must be an array of label ids: {error}") from error
    if labels.dtype.kind not in "biuf":
        raise UserError(f"{name} must be an array of label ids, not {type(values).__name__}.")
    if labels.ndim not in (2, 3) or not labels.size:
        raise UserError(
            f"{name} has shape {labels.shape}. Give one 2D or 3D label map, "
            "without a batch or class axis."
        )
    if labels.dtype.itemsize == 1:
        return labels.astype(np.uint8) if labels.dtype == bool else labels
    low, high = labels.min(), labels.max()
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.uint8 if 0 <= low <= high <= 255 else np.int64)
    if (changed := whole != labels).any():
        raise UserError(
            f"{name} holds {labels[changed][0]}, which is not a label id. "
            "Threshold probabilities or take their argmax first."
        )
    return whole


def checked_spacing(spacing_mm: ArrayLike | None, n_axes: int) -> list[float] | None:
    if spacing_mm is None:
        return None
    error = UserError(
        f"spacing_mm is {spacing_mm!r}. Give {n_axes} positive numbers in the order of the "
        "array's axes, or None if the spacing is unknown."
    )
    try:
        spacing = np.asarray(spacing_mm, float)
    except (TypeError, ValueError) as cause:
        raise error from cause
    if spacing.shape != (n_axes,) or not (np.isfinite(spacing) & (spacing > 0)).all():
        raise error
    return spacing.tolist()


def checked_classes(
    classes: Mapping[Any, str] | None, pred: np.ndarray, truth: np.ndarray
) -> dict[tuple[int, ...], str]:
    if classes is None:
        # Two empty masks still get their row, which says so.
        labels = sorted((label_ids(pred) | label_ids(truth)) - {0}) or [1]
        return {(label,): str(label) for label in labels}
    named = classes.items() if isinstance(classes, Mapping) else ()
    by_ids = {key if isinstance(key, tuple) else (key,): name for key, name in named}
    if not (
        by_ids
        and all(by_ids)
        and all(isinstance(label, Integral) and label != 0 for ids in by_ids for label in ids)
    ):
        raise UserError(
            f"classes is {classes!r}. Map label ids to names, as in {{1: 'liver'}}, "
            "and leave out the background, 0."
        )
    return {tuple(map(int, ids)): name for ids, name in by_ids.items()}


def label_ids(labels: np.ndarray) -> set[int]:
    flat = labels.ravel(order="K")
    run_starts = flat[1:][flat[1:] != flat[:-1]]  # far fewer values to sort than voxels
    return {int(flat[0]), *np.unique(run_starts).tolist()}
