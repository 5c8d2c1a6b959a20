"""Trying a plan on the training labels: what would a perfect network score? Imports no torch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from segexp.data.labels import IGNORED, LabelScheme, annotated_part, resized_labels, resliced_labels
from segexp.data.planning.components import drop_strays, keep_structures
from segexp.data.readers.base import Case
from segexp.data.scans import in_threads, resampled_size, resampled_slices
from segexp.data.survey import Survey, remembered
from segexp.files import digest
from segexp.specs.data import Plan
from segexp.volumes.volume import Volume

_CASES_FOR_A_CEILING = 12
_CASES_FOR_THE_RULE = 200
_LEAST_MEAN_DICE_UNDER_THE_RULE = 0.995
_LEAST_DICE_UNDER_THE_RULE = 0.8
# A class is compact if it loses only crumbs with its strays: 1% at worst, and 0.04% on average.
_LEAST_COMPACT_DICE, _LEAST_MEAN_COMPACT_DICE = 0.995, 0.9998
_LEAST_COMPACT_CASES = 10
_LEAST_COMPACT_PRESENCE = 0.75  # what many scans lack may be a lesion, and the next may have two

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
            gap_mm = spacing_mm[0] if spacing_mm else None
            count = resampled_slices(case.images[0], shape[0], gap_mm, plan)
            if [count, *size] == shape and not plan.crop:
                return dict.fromkeys(holders, 1.0)

            def measure(indices: np.ndarray) -> Dice:
                returned = round_trip(resliced_labels(indices, count), size, plan.crop)
                return _dice(resliced_labels(returned, len(indices)), indices, scheme)

            return self._measured(case, plan, ("grid", count, size, plan.crop), measure)

        cases = list(dict.fromkeys(case for some in holders.values() for case in some))
        dice = dict(zip(cases, in_threads(trial, cases), strict=True))
        return {n: fmean(dice[case][n] for case in some) for n, some in holders.items() if some}

    def with_postprocessing(self, plan: Plan) -> Plan:
        """The plan with the strictest rule that leaves the training labels whole."""
        if plan.cardiac:
            plan = plan.model_copy(update={"in_one_piece": self._in_one_piece(plan)})
        if plan.filters_components:
            return plan
        return plan.model_copy(update={"compact_classes": self._compact_classes(plan)})

    def _in_one_piece(self, plan: Plan) -> bool:
        scheme = LabelScheme.of(plan)
        by_class = self._dice_under(plan, scheme, "one", lambda one: keep_structures(one, plan))
        return all(
            fmean(dice) >= _LEAST_MEAN_DICE_UNDER_THE_RULE
            and min(dice) >= _LEAST_DICE_UNDER_THE_RULE
            for dice in by_class.values()
        )

    def _compact_classes(self, plan: Plan) -> tuple[int, ...]:
        # A scan that is annotated only in part may hide a second piece.
        complete = [survey for survey in self.surveys.values() if not survey.ignored_voxels]
        least = max(_LEAST_COMPACT_CASES, _LEAST_COMPACT_PRESENCE * len(complete))
        common = [i for i in plan.classes if sum(i in s.labels for s in complete) >= least]
        if not common:
            return ()
        indices, scheme = range(1, len(plan.classes) + 1), LabelScheme(plan.classes)
        by_class = self._dice_under(plan, scheme, "strays", lambda one: drop_strays(one, indices))
        return tuple(
            label
            for label in common
            if (dice := by_class.get(plan.classes[label]))
            and min(dice) >= _LEAST_COMPACT_DICE
            and fmean(dice) >= _LEAST_MEAN_COMPACT_DICE
        )

    def _dice_under(
        self, plan: Plan, scheme: LabelScheme, name: str, rule: Callable[[np.ndarray], np.ndarray]
    ) -> dict[str, list[float]]:
        """What each class's labels score against themselves after a rule, case by case."""

        def measure(indices: np.ndarray) -> Dice:
            annotated = indices[(indices != IGNORED).any(axis=(1, 2))]
            truth, _ = annotated_part(annotated, annotated)
            return _dice(rule(truth), truth, scheme)

        cases = self._cases_with(plan.classes)[:_CASES_FOR_THE_RULE]
        by_class = defaultdict(list)
        for trial in in_threads(lambda case: self._measured(case, plan, name, measure), cases):
            for class_name, dice in trial.items():
                by_class[class_name].append(dice)
        return by_class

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
