"""How each channel is normalised: a window around the structures for CT, and else a z-score."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from segexp.data.intensity import fault_as_ct, has_air
from segexp.data.readers.base import Case, Description
from segexp.data.survey import Survey
from segexp.specs.data import Bulk, DataSpec, Intensity

_NOT_CT = ("mr", "nonct", "zscore")  # the last two are nnU-Net's ways to ask for a z-score
_WINDOW_STEP_HU = 50  # coarse, like the steps of a reach, so that folds agree and share a cache
_LEAST_REACH = (0.25, 1.0)


def plan_intensity(
    spec: DataSpec,
    description: Description,
    channel: int,
    scans: Sequence[Survey],
    training: Sequence[Survey],
    ids: Collection[int],
) -> Intensity:
    """The kind of image is judged from `scans`, and all that needs labels from `training`."""
    bulks = np.array([survey.bulks[channel] for survey in scans])
    usual = Bulk(*np.median(bulks, axis=0))
    declared = spec.modality or (description.modalities and description.modalities[channel])
    is_ct = declared == "ct" or (declared not in _NOT_CT and usual.low < -500)
    # A reader that fixes a window promises these units, and scans in others are then problems.
    hounsfield = is_ct and (description.window_hu is not None or not fault_as_ct(usual))
    method = spec.normalization or ("window" if hounsfield or spec.window_hu else "zscore")

    extremes = bulks.min(axis=0).tolist(), bulks.max(axis=0).tolist()
    if method != "window":
        # Normalised by itself, a scan of another kind is as welcome as it was in training.
        hounsfield &= not any(fault_as_ct(Bulk(*bulk)) for bulk in bulks)
        settings = {"reach": _reach(training, ids, channel)}
    else:
        given = spec.window_hu or description.window_hu
        settings = {"window_hu": given or _window(training, ids, channel)}
    return Intensity.parse(
        {"method": method, "hounsfield": hounsfield, "bulks": extremes, **settings}
    )


def scans_outside_the_window(
    surveys: Mapping[Case, Survey], channel: int, intensity: Intensity
) -> list[str]:
    """A problem for each scan whose values a window in Hounsfield units would misread."""
    if not (intensity.window_hu and intensity.hounsfield and intensity.bulks):
        return []
    usual = Bulk(*np.median([survey.bulks[channel] for survey in surveys.values()], axis=0))
    # Crops without air may begin anywhere.
    cropped = not (fault_as_ct(usual) or has_air(usual))
    most = usual._replace(low=math.inf) if cropped else None
    return [
        f"{case.images[min(channel, len(case.images) - 1)]} {fault} This dataset is read as CT; "
        "to mix kinds of scan, set data.normalization=zscore."
        for case, survey in surveys.items()
        if (fault := fault_as_ct(survey.bulks[channel], most))
    ]


def _window(training: Sequence[Survey], ids: Collection[int], channel: int) -> tuple[float, float]:
    by_class = [[s.labels[i].ranges[channel] for s in training if i in s.labels] for i in ids]
    usual = np.array([np.median(ranges, axis=0) for ranges in by_class if ranges])
    lowest, highest = usual.min(), usual.max()
    margin = max(0.5 * (highest - lowest), 50)  # what surrounds a structure shows its edge
    return (
        _WINDOW_STEP_HU * math.floor((lowest - margin) / _WINDOW_STEP_HU),
        _WINDOW_STEP_HU * math.ceil((highest + margin) / _WINDOW_STEP_HU),
    )


def _reach(training: Sequence[Survey], ids: Collection[int], channel: int) -> tuple[float, float]:
    """Twice as far from the bulk as the structures lie, so that a hot lesion is never a spike."""

    def beyond_bulk(survey: Survey, label: int) -> np.ndarray:
        low, _, high = survey.bulks[channel]
        darkest, brightest = survey.labels[label].ranges[channel]
        return np.array([low - darkest, brightest - high]) / (high - low or 1)

    by_class = [[beyond_bulk(s, i) for s in training if i in s.labels] for i in ids]
    needed = 2 * np.max([np.quantile(some, 0.9, axis=0) for some in by_class if some], axis=0)
    below, above = (4.0 ** np.ceil(np.log2(np.maximum(needed, _LEAST_REACH)) / 2)).tolist()
    return below, above
