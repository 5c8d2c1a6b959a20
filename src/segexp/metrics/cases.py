"""Overlap and surface scores for one case, a row per class, under a named protocol."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from segexp.data.labels import annotated_part
from segexp.errors import UserError, unknown_name
from segexp.metrics.distances import nearest_distances
from segexp.metrics.inputs import checked_classes, checked_labels, checked_spacing
from segexp.metrics.regions import Region, Regions

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
Classes = Mapping[int, str] | Mapping[tuple[int, ...], str] | Mapping[int | tuple[int, ...], str]

NSD_TOLERANCE_MM = 2.0
SCORE_COLUMNS = ("dice", "iou", "hd_mm", "hd95_mm", "assd_mm", "nsd")
PIXEL_COLUMNS = ("hd_px", "hd95_px", "assd_px")  # of pictures, which have no millimetres
VOLUME_COLUMNS = ("volume_pred_ml", "volume_true_ml")
CASE_COLUMNS = ("case", "patient", "split", "class", *SCORE_COLUMNS, *VOLUME_COLUMNS, "empty")

_DEFAULT_PROTOCOL = (
    "Per case in 3D and in mm: HD95 is the larger of the two directed 95th percentiles, surface "
    "Dice has a tolerance of {:g} mm, a class empty in both masks is left out, and a class empty "
    "in one scores Dice 0 and the image diagonal as its distance."
)
PICTURE_PROTOCOL = _DEFAULT_PROTOCOL.replace("in 3D and in mm", "in 2D and in pixels").replace(
    "{:g} mm", f"{NSD_TOLERANCE_MM:g} pixels"
)
PROTOCOLS = {
    "default": _DEFAULT_PROTOCOL.format(NSD_TOLERANCE_MM),
    "transunet": (
        "TransUNet's rules, per case in 3D and in voxels: HD95 pools both directions, and "
        "(Dice, HD95) is (1, 0) for a class predicted but absent, and (0, 0) for a class missed "
        "or empty in both masks."
    ),
    "pooled": (
        "One Dice per class over all the voxels of the split, so that a case counts by the size "
        "of its two masks."
    ),
    "slicewise": (
        "Per slice in 2D and in pixels, averaged over slices: the distance is the full Hausdorff "
        "distance, a slice empty in both masks is left out, and a slice empty in one scores Dice "
        "0 and the slice diagonal (hd_matched_px leaves those out too)."
    ),
}


def score(
    pred: ArrayLike,
    truth: ArrayLike,
    spacing_mm: ArrayLike | None = None,
    classes: Classes | None = None,
    protocol: str = "default",
    nsd_tolerance_mm: float = NSD_TOLERANCE_MM,
    ignore_label: int | None = None,
) -> pd.DataFrame:
    """Score a 2D or 3D label map against its reference, with a row per class.

    `spacing_mm` has a value per axis; without it, all that needs millimetres is NaN. `classes`
    maps label ids to names, and defaults to every id but 0 in either map; a tuple of ids is scored
    as their union. Where `truth` is `ignore_label`, nothing counts. The frame's
    `attrs["protocol"]` states the conventions in words.
    """
    import pandas as pd

    pred, truth = checked_labels(pred, "pred"), checked_labels(truth, "truth")
    if pred.shape != truth.shape:
        raise UserError(
            f"pred has shape {pred.shape} and truth has {truth.shape}. Put both on the same grid."
        )
    if not 0 <= nsd_tolerance_mm < math.inf:
        raise UserError(f"nsd_tolerance_mm is {nsd_tolerance_mm}. Give 0 or more millimetres.")
    spacing = checked_spacing(spacing_mm, pred.ndim)
    pred, truth = annotated_part(pred, truth, ignore_label)
    classes = checked_classes(classes, pred, truth)
    frame = pd.DataFrame(score_classes(pred, truth, spacing, classes, protocol, nsd_tolerance_mm))
    frame.attrs["protocol"] = (
        _DEFAULT_PROTOCOL.format(nsd_tolerance_mm) if protocol == "default" else PROTOCOLS[protocol]
    )
    return frame


def score_classes(
    pred: np.ndarray,
    truth: np.ndarray,
    spacing_mm: Sequence[float] | None,
    classes: Classes,
    protocol: str = "default",
    nsd_tolerance_mm: float = NSD_TOLERANCE_MM,
) -> list[Row]:
    """`score` for integer label maps of one shape, slice axis first. Safe to call from threads."""
    if protocol not in PROTOCOLS:
        raise unknown_name("protocol", protocol, PROTOCOLS)
    if pred.shape != truth.shape:
        raise ValueError(f"Cannot score shape {pred.shape} against {truth.shape}.")
    if protocol == "default":
        spacing = np.full(pred.ndim, np.nan) if spacing_mm is None else np.array(spacing_mm, float)
        voxel_ml = float(spacing.prod()) / 1000 if pred.ndim == 3 else math.nan
        pairs = _pairs(pred, truth, spacing, classes)
        rows = [_default_row(pair, voxel_ml, nsd_tolerance_mm) for pair in pairs]
    elif protocol == "transunet":
        rows = [_transunet_row(pair) for pair in _pairs(pred, truth, np.ones(pred.ndim), classes)]
    elif protocol == "pooled":
        rows = [_pooled_row(pair) for pair in _pairs(pred, truth, np.ones(pred.ndim), classes)]
    else:
        rows = _slicewise_rows(pred, truth, classes)
    return [{"class": name, **row} for name, row in zip(classes.values(), rows, strict=True)]


def score_picture(pred: np.ndarray, truth: np.ndarray, classes: Classes) -> list[Row]:
    """The default protocol for one slice without a spacing, with distances in pixels."""
    rows = score_classes(
        np.atleast_2d(pred.squeeze()), np.atleast_2d(truth.squeeze()), (1, 1), classes
    )
    for row in rows:
        for column in PIXEL_COLUMNS:
            in_mm = column.replace("_px", "_mm")
            row[column], row[in_mm] = row[in_mm], math.nan
    return rows


class _Pair:
    """One class in the prediction and in the reference."""

    def __init__(self, pred: Region, truth: Region, spacing: np.ndarray) -> None:
        self.pred, self.truth, self.spacing = pred, truth, spacing
        self.empty = _emptiness(pred.size, truth.size)
        total = pred.size + truth.size
        self.dice = 2 * pred.overlap(truth) / total if total else math.nan

    def distances(self) -> tuple[np.ndarray, np.ndarray]:
        """From each surface to the other. Against an empty mask it is the image's diagonal."""
        if self.empty:
            worst = np.array([math.hypot(*self.spacing * self.truth.labels.shape)])
            return worst, worst
        return (
            nearest_distances(self.pred.surface, self.truth.surface, self.spacing),
            nearest_distances(self.truth.surface, self.pred.surface, self.spacing),
        )


def _pairs(
    pred: np.ndarray, truth: np.ndarray, spacing: np.ndarray, classes: Classes
) -> Iterator[_Pair]:
    # No score depends on the order of axes, so take them in the order they have in memory.
    axes = sorted(range(truth.ndim), key=lambda axis: -abs(truth.strides[axis]))
    pred, truth, spacing = pred.transpose(axes), truth.transpose(axes), spacing[axes]
    if truth.ndim == 3 and 1 in truth.shape:  # a lone slice has a contour; in 3D it is all surface
        thin = truth.shape.index(1)
        pred, truth, spacing = pred.squeeze(thin), truth.squeeze(thin), np.delete(spacing, thin)
    pred_regions, true_regions = Regions(pred), Regions(truth)
    return (_Pair(pred_regions[ids], true_regions[ids], spacing) for ids in classes)


def _emptiness(pred_size: int, true_size: int) -> str:
    if pred_size:
        return "" if true_size else "truth"
    return "pred" if true_size else "both"


def _default_row(pair: _Pair, voxel_ml: float, nsd_tolerance_mm: float) -> Row:
    row: Row = dict.fromkeys(SCORE_COLUMNS, math.nan)
    row.update(dice=pair.dice, iou=pair.dice / (2 - pair.dice))
    if pair.empty != "both" and not np.isnan(pair.spacing).any():
        directed = pair.distances()
        pooled = np.concatenate(directed)
        # Headers hold spacing in single precision, where five voxels of 0.4 mm exceed 2 mm.
        within = np.count_nonzero(pooled <= nsd_tolerance_mm * (1 + 1e-7))
        row.update(
            hd_mm=float(pooled.max()),
            hd95_mm=max(map(_percentile_95, directed)),
            assd_mm=float(pooled.mean()),
            nsd=0.0 if pair.empty else int(within) / len(pooled),
        )
    return row | {
        "volume_pred_ml": pair.pred.size * voxel_ml,
        "volume_true_ml": pair.truth.size * voxel_ml,
        "empty": pair.empty,
    }


def _transunet_row(pair: _Pair) -> Row:
    if pair.empty:
        dice, hd95_px = float(pair.empty == "truth"), 0.0
    else:
        dice, hd95_px = pair.dice, _percentile_95(np.concatenate(pair.distances()))
    return {"protocol": "transunet", "dice": dice, "hd95_px": hd95_px, "empty": pair.empty}


def _pooled_row(pair: _Pair) -> Row:
    """Pooled Dice is the mean of the cases' Dice, weighted by their `voxels`."""
    voxels = pair.pred.size + pair.truth.size
    return {"protocol": "pooled", "dice": pair.dice, "voxels": voxels, "empty": pair.empty}


def _slicewise_rows(pred: np.ndarray, truth: np.ndarray, classes: Classes) -> list[Row]:
    stack = (-1, *truth.shape[-2:])
    by_class: list[list[Row]] = [[] for _ in classes]
    for pred_slice, true_slice in zip(pred.reshape(stack), truth.reshape(stack), strict=True):
        pairs = _pairs(pred_slice, true_slice, np.ones(2), classes)
        for slices, pair in zip(by_class, pairs, strict=True):
            if pair.empty != "both":
                hd_px = float(np.concatenate(pair.distances()).max())
                slices.append({"dice": pair.dice, "hd_px": hd_px, "empty": pair.empty})
    return [_mean_over_slices(slices) for slices in by_class]


def _mean_over_slices(slices: list[Row]) -> Row:
    def mean(rows: list[Row], column: str) -> float:
        return sum(row[column] for row in rows) / len(rows) if rows else math.nan

    matched = [row for row in slices if not row["empty"]]
    return {
        "protocol": "slicewise",
        "dice": mean(slices, "dice"),
        "hd_px": mean(slices, "hd_px"),
        "hd_matched_px": mean(matched, "hd_px"),
        "slices": len(slices),
        "matched_slices": len(matched),
        "empty": _emptiness(
            sum(row["empty"] != "pred" for row in slices),
            sum(row["empty"] != "truth" for row in slices),
        ),
    }


def _percentile_95(distances: np.ndarray) -> float:
    return float(np.percentile(distances, 95))
