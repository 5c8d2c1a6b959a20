"""Predicting a dataset's cases and scoring them on their untouched label volumes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from segexp.data.dataset import Dataset
from segexp.data.grid import Grid
from segexp.data.labels import LabelScheme, annotated_part
from segexp.data.planning.components import keep_largest_component
from segexp.data.readers.base import Case
from segexp.data.scans import one_ahead
from segexp.evaluation.scorecard import Example, Scorecard
from segexp.inference.archive import KeepLabelMap
from segexp.inference.domain import conform
from segexp.inference.segmenter import Segmenter
from segexp.metrics.pixel import PixelMetrics
from segexp.specs.data import Plan
from segexp.volumes.volume import Volume

_EXAMPLE_SLICES = 4
_KEPT_EXAMPLES = 32


@dataclass(frozen=True)
class LabelledScan:
    image: Volume
    truth: np.ndarray  # the network's class indices, or `IGNORED`


def read_scan(
    dataset: Dataset, case: Case, plan: Plan, check_intensities: bool = True
) -> LabelledScan:
    """A case as a run needs it. Another dataset's classes are matched to the run's by name."""
    image, labels = dataset.read(case)
    # The run's own dataset has been checked as a whole, which single scans need not survive.
    image = conform(image, plan, check_intensities and dataset.plan != plan)
    labels = labels.reoriented(image.axes)
    ours, theirs = LabelScheme.of(plan), LabelScheme.of(dataset.plan)
    as_the_runs = ours.matched_to(theirs, dataset.surveys[case].labels)
    truth = theirs.indices(labels.array[0])
    return LabelledScan(image, np.stack([as_the_runs.take(one) for one in truth]))


def score_split(
    segmenter: Segmenter,
    dataset: Dataset,
    split: str,
    protocols: Sequence[str] = (),
    keep: KeepLabelMap | None = None,
    check_intensities: bool = True,
) -> Scorecard:
    """Where predictions are filtered, they are also scored `unfiltered`, to show what that does."""
    plan = segmenter.plan
    card = Scorecard.of(plan, split)
    card.synthetic |= dataset.description.synthetic
    card.pictures = dataset.is_pictures
    if segmenter.postprocessing.describe() and "unfiltered" not in protocols:
        protocols = [*protocols, "unfiltered"]
    pixels = PixelMetrics(len(plan.classes) + 1)
    seconds = slices = 0.0
    cases = dataset.cases(split)
    readings = one_ahead(lambda case: read_scan(dataset, case, plan, check_intensities), cases)
    for case, reading in zip(cases, readings, strict=True):
        scan = reading.result()
        seconds += _score_case(segmenter, case, scan, card, pixels, protocols, keep)
        slices += len(scan.truth)
    card.pixel, card.predict_ms_per_slice = pixels.compute(), 1000 * seconds / slices
    return card


def _score_case(
    segmenter: Segmenter,
    case: Case,
    scan: LabelledScan,
    card: Scorecard,
    pixels: PixelMetrics,
    protocols: Sequence[str],
    keep: KeepLabelMap | None,
) -> float:
    """Returns the seconds spent predicting."""
    grid, spacing_mm = Grid.of(scan.image, segmenter.plan), scan.image.spacing_mm
    grid_truth = grid.labels(scan.truth)
    grid_pred = torch.empty_like(grid_truth)
    seconds = -time.perf_counter()

    def watch(part: slice, probabilities: Tensor) -> None:
        nonlocal seconds
        seconds += time.perf_counter()
        pixels.update(probabilities, grid_truth[part])
        if "grid" in protocols:
            grid_pred[part] = probabilities.max(1).indices
        seconds -= time.perf_counter()

    unfiltered = segmenter.predict_unfiltered(scan.image, watch)
    pred = segmenter.filtered(unfiltered)
    seconds += time.perf_counter()
    if keep:
        keep(case.name, pred, scan.image)

    dice = card.add(case, pred, scan.truth, spacing_mm)
    card.examples.append(_example(case, dice, scan, pred))
    if len(card.examples) > _KEPT_EXAMPLES:  # the worst, the best and the middle stay
        card.examples.sort(key=lambda example: example.dice)
        del card.examples[1], card.examples[-2]
    for protocol in protocols:
        if protocol == "grid":
            arrays = segmenter.filtered(grid_pred.numpy()), grid_truth.numpy()
            card.add_protocol(protocol, case, *arrays, grid.spacing_mm(spacing_mm))
        elif protocol.startswith("largest"):
            largest = keep_largest_component(unfiltered)
            card.add_protocol(protocol, case, largest, scan.truth, spacing_mm)
        elif protocol == "unfiltered" and np.array_equal(unfiltered, pred):
            card.repeat_as(protocol)
        else:
            labels = unfiltered if protocol == "unfiltered" else pred
            card.add_protocol(protocol, case, labels, scan.truth, spacing_mm)
    return seconds


def _example(case: Case, dice: float, scan: LabelledScan, pred: np.ndarray) -> Example:
    """Slices spread over the structures, the one with the most errors among them."""
    pred, truth = annotated_part(pred, scan.truth)
    labelled = np.flatnonzero((truth | pred).any(axis=(1, 2)))
    worst = int(np.count_nonzero(truth != pred, axis=(1, 2)).argmax())
    places = np.linspace(0, 1, 2 * _EXAMPLE_SLICES - 1)[1::2]
    spread = np.quantile(labelled, places, method="nearest") if len(labelled) else ()
    chosen = sorted({worst, *map(int, spread)})
    image = scan.image.array[0, chosen].astype(np.float32)
    return Example(dice, image, truth[chosen], pred[chosen], case.name, chosen)
