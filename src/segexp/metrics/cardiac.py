"""Ventricular volumes and function from short-axis label maps, and agreement with a reference."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pykdtree.kdtree import KDTree

from segexp.volumes.boxes import foreground_box

Measures = Mapping[str, float]

CARDIAC_COLUMNS = ("patient", "split", "group", "measure", "pred", "true")
VENTRICLES = ("lv", "rv")
MYOCARDIUM_G_PER_ML = 1.05

_WALL_THICKNESS = ("wall_thickness_mean_mm", "wall_thickness_max_mm")
_NORMAL_95 = 1.96


def measure_frame(
    labels: np.ndarray, spacing_mm: Sequence[float] | None, classes: Mapping[int, str]
) -> dict[str, float]:
    """What the classes named `lv`, `rv` and `myo` allow to measure in one frame."""
    spacing = np.full(labels.ndim, np.nan) if spacing_mm is None else np.array(spacing_mm, float)
    voxel_ml = float(spacing.prod()) / 1000 if labels.ndim == 3 else math.nan
    stack = labels.reshape(-1, *labels.shape[-2:])
    heart = stack[foreground_box(stack)]
    masks = {name.lower(): heart == label for label, name in classes.items()}
    measures = {
        f"{name}_ml": int(np.count_nonzero(masks[name])) * voxel_ml
        for name in (*VENTRICLES, "myo")
        if name in masks
    }
    if "myo" in masks:
        measures["myo_mass_g"] = measures["myo_ml"] * MYOCARDIUM_G_PER_ML
    if "myo" in masks and "lv" in masks:
        wall_mm = _wall_thickness_mm(masks["lv"], masks["myo"], spacing[-2:])
        measures |= zip(_WALL_THICKNESS, (float(wall_mm.mean()), float(wall_mm.max())), strict=True)
    return measures


def ventricular_function(ed: Measures, es: Measures) -> dict[str, float]:
    """Clinical measures from `measure_frame` at end-diastole and end-systole; either may be {}."""
    function = {}
    for side in VENTRICLES:
        edv_ml, esv_ml = ed.get(f"{side}_ml"), es.get(f"{side}_ml")
        if edv_ml is not None:
            function[f"{side}_edv_ml"] = edv_ml
        if esv_ml is not None:
            function[f"{side}_esv_ml"] = esv_ml
        if edv_ml is not None and esv_ml is not None:
            function[f"{side}_sv_ml"] = edv_ml - esv_ml
            function[f"{side}_ef_percent"] = 100 * (1 - esv_ml / edv_ml) if edv_ml else math.nan
    return function | {name: ed[name] for name in ("myo_mass_g", *_WALL_THICKNESS) if name in ed}


def cine_phases(frames: Sequence[Measures]) -> tuple[int, int]:
    """The indices of ED and ES: where the left ventricle (else the right) is largest and least."""
    volumes_ml = [frame["lv_ml" if "lv_ml" in frame else "rv_ml"] for frame in frames]
    return int(np.argmax(volumes_ml)), int(np.argmin(volumes_ml))


def patient_rows(frames: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The rows of `cardiac.csv`: one for each patient and measure that the reference defines.

    A frame holds `patient`, `split`, `group`, `phase` (ED or ES), and `pred` and `true` measures.
    """
    patients: dict[tuple[Any, ...], dict[str, Mapping[str, Any]]] = {}
    for frame in frames:
        patient = frame["patient"], frame["split"], frame["group"]
        patients.setdefault(patient, {})[frame["phase"]] = frame
    rows = []
    for patient, phases in patients.items():
        ed, es = phases.get("ED", {}), phases.get("ES", {})
        pred = ventricular_function(ed.get("pred", {}), es.get("pred", {}))
        for measure, true in ventricular_function(ed.get("true", {}), es.get("true", {})).items():
            if not math.isnan(true):
                # A missed ventricle ejects nothing. Leaving it out would flatter the agreement.
                found = 0.0 if math.isnan(pred[measure]) else pred[measure]
                values = (*patient, measure, found, true)
                rows.append(dict(zip(CARDIAC_COLUMNS, values, strict=True)))
    return rows


def agreement(rows: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, float | None]]:
    """For each measure: `bias` (pred - true), its `low` and `high` 95% limits of agreement,
    Pearson's `correlation`, `mae` and `n`."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        pairs.setdefault(row["measure"], []).append((row["pred"], row["true"]))
    return {measure: _agreement(*np.array(values, float).T) for measure, values in pairs.items()}


def _agreement(pred: np.ndarray, true: np.ndarray) -> dict[str, float | None]:
    error = pred - true
    bias = float(error.mean())
    spread = _NORMAL_95 * float(error.std(ddof=1)) if len(error) > 1 else None
    # Any two points lie on a line.
    correlated = len(error) > 2 and np.ptp(pred) > 0 and np.ptp(true) > 0
    return {
        "bias": bias,
        "low": None if spread is None else bias - spread,
        "high": None if spread is None else bias + spread,
        "correlation": float(np.corrcoef(pred, true)[0, 1]) if correlated else None,
        "mae": float(np.abs(error).mean()),
        "n": len(error),
    }


def _wall_thickness_mm(cavity: np.ndarray, wall: np.ndarray, pixel_mm: np.ndarray) -> np.ndarray:
    """From each point of the endocardium to the epicardium in its slice; [0] without a wall."""
    if np.isnan(pixel_mm).any():
        return np.array([np.nan])
    cavity, wall = (np.pad(mask, [(0, 0), (1, 1), (1, 1)]) for mask in (cavity, wall))
    endocardium, epicardium = _border(wall, cavity), _border(wall, ~(wall | cavity))
    endocardium = endocardium[np.isin(endocardium[:, 0], epicardium[:, 0])]
    if not len(endocardium):
        return np.zeros(1)
    # One search for all slices, set so far apart that each point finds its own.
    scale = np.array([math.hypot(*pixel_mm * wall.shape[1:]), *pixel_mm])
    return KDTree(epicardium * scale).query(endocardium * scale)[0]


def _border(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The (slice, row, column) midpoints of the in-plane pixel edges between two padded masks."""
    shape, a, b = a.shape, a.ravel(), b.ravel()
    midpoints = []
    for step, half in ((shape[2], (0, 0.5, 0)), (1, (0, 0, 0.5))):
        edges = np.flatnonzero(a[:-step] & b[step:] | b[:-step] & a[step:])
        midpoints.append(np.column_stack(np.unravel_index(edges, shape)) + half)
    return np.concatenate(midpoints)
