"""Trying a plan on the training labels: what would a perfect network score? Imports no torch."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from segexp.data.labels import IGNORED, LabelScheme, annotated_part, resized_labels
from segexp.data.planning.components import keep_structures
from segexp.data.readers.base import Case
from segexp.data.scans import in_threads, resampled_size
from segexp.data.survey import Survey, remembered
from segexp.files import digest
from segexp.specs.data import Plan
from segexp.volumes.volume import Volume

_CASES_FOR_A_CEILING = 12
_CASES_FOR_THE_RULE = 200
_LEAST_MEAN_DICE_UNDER_THE_RULE = 0.995
_LEAST_DICE_UNDER_THE_RULE = 0.8

Dice = dict[str, float]  # by class, for those that a case has


@dataclass(frozen=True)
class TrainingLabels:
    surveys: Mapping[Case, Survey]
    read: Callable[[Case], tuple[Volume, Volume]]

    def ceilings(self, plan: Plan) -> Dice:
        """Each class's mean Dice after a round trip to the plan's grid, in some of its cases."""
        scheme = LabelScheme.of(plan)
        holders = {
            name: self._cases_with(ids)[:_CASES_FOR_A_CEILING]
            for ids, name in scheme.scored.items()
        }

        def trial(case: Case) -> Dice:
            shape, spacing_mm = self.surveys[case].sliced(plan.slice_axis)
            size = resampled_size(case.images[0], shape[1:], spacing_mm and spacing_mm[1:], plan)
            if list(size) == shape[1:] and not plan.crop:
                return dict.fromkeys(holders, 1.0)

            def measure(indices: np.ndarray) -> Dice:
                return _dice(round_trip(indices, size, plan.crop), indices, scheme)

            return self._measured(case, plan, ("grid", size, plan.crop), measure)

        cases = list(dict.fromkeys(case for some in holders.values() for case in some))
        dice = dict(zip(cases, in_threads(trial, cases), strict=True))
        return {n: fmean(dice[case][n] for case in some) for n, some in holders.items() if some}

    def in_one_piece(self, plan: Plan) -> bool:
        """Whether dropping stray components leaves every class whole, but for crumbs."""
        scheme = LabelScheme.of(plan)

        def measure(indices: np.ndarray) -> Dice:
            annotated = indices[(indices != IGNORED).any(axis=(1, 2))]
            truth, _ = annotated_part(annotated, annotated)
            return _dice(keep_structures(truth, plan), truth, scheme)

        cases = self._cases_with(plan.classes)[:_CASES_FOR_THE_RULE]
        trials = list(in_threads(lambda case: self._measured(case, plan, "rule", measure), cases))
        by_class = [[dice[name] for dice in trials if name in dice] for name in plan.scored_names]
        return all(
            fmean(dice) >= _LEAST_MEAN_DICE_UNDER_THE_RULE
            and min(dice) >= _LEAST_DICE_UNDER_THE_RULE
            for dice in by_class
            if dice
        )

    def _cases_with(self, ids: Iterable[int]) -> list[Case]:
        """In an order that looks random, and that all folds share."""
        cases = [case for case, survey in self.surveys.items() if survey.labels.keys() & ids]
        return sorted(cases, key=lambda case: digest(case.name))

    def _measured(
        self, case: Case, plan: Plan, trial: object, measure: Callable[[np.ndarray], Dice]
    ) -> Dice:
        def read_and_measure() -> Dice:
            labels = self.read(case)[1].sliced(plan.slice_axis).array[0]
            return measure(LabelScheme.of(plan).indices(labels))

        settings = plan.slice_axis, list(plan.classes.items()), plan.regions
        return remembered(digest(self.surveys[case].stamp, settings, trial), Dice, read_and_measure)


def round_trip(
    indices: np.ndarray, size: tuple[int, int], crop: tuple[int, int] | None = None
) -> np.ndarray:
    """Class indices as they come back from slices of this size, as `Grid` takes them there."""
    kept = np.ones(size, bool)
    if crop:
        margins = (max(side - wanted, 0) // 2 for side, wanted in zip(size, crop, strict=True))
        top, left = margins
        kept[:] = False
        kept[top : top + crop[0], left : left + crop[1]] = True
    return resized_labels(resized_labels(indices, size) * kept, indices.shape[1:])


def _dice(pred: np.ndarray, truth: np.ndarray, scheme: LabelScheme) -> Dice:
    pred, truth = annotated_part(pred, truth)
    anywhere = (pred | truth) != 0
    pairs = pred[anywhere].astype(np.uint16) * 256 + truth[anywhere]
    confusion = np.bincount(pairs, minlength=256**2).reshape(256, 256)
    dice = {}
    for indices, name in scheme.indexed().scored.items():
        predicted, true = confusion[list(indices)], confusion[:, list(indices)]
        if true.any():
            dice[name] = float(2 * true[list(indices)].sum() / (predicted.sum() + true.sum()))
    return dice
