"""Where two runs differ: by case, by position in the volume, and by the structure's size."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from segexp.analysis.subject import Subject
from segexp.data.labels import LabelScheme, annotated_part
from segexp.data.readers.base import Case
from segexp.data.scans import class_indices
from segexp.specs.data import Plan

GALLERY_SIZE = 4
BEYOND, ABSENT = "beyond the ends", "absent"
CARDIAC_THIRDS = ("base", "middle", "apex")
THIRDS = ("first third", "middle third", "last third")
# The pixels that two label maps share; a map shares all its pixels with itself.
_COUNTS = {
    "true_px": ("truth", "truth"),
    "a_px": ("a", "a"),
    "b_px": ("b", "b"),
    "a_correct_px": ("a", "truth"),
    "b_correct_px": ("b", "truth"),
    "agreed_px": ("a", "b"),
}


@dataclass(frozen=True)
class Exhibit:
    """One slice, as a stack of one."""

    pixels: int  # that earned it its place
    case: str
    index: int
    image: np.ndarray
    labels: dict[str, np.ndarray]  # by `truth`, `a` and `b`


@dataclass(frozen=True)
class Disagreement:
    classes: list[str]  # of the label maps
    slices: pd.DataFrame  # a row per case, slice and class: `position`, `size` and the counts
    differences: list[Exhibit]  # the most pixels on which the runs differ, one slice a case
    failures: list[Exhibit]  # the most pixels that both have wrong

    def by_case(self) -> pd.DataFrame:
        """Means over classes of 3D Dice, most disputed case first."""
        cases = _scored(self.slices, ["case", "class"]).groupby("case")
        rules = dict.fromkeys(("dice_a", "dice_b", "agreement"), "mean") | {"disputed_share": "sum"}
        return cases.agg(rules).sort_values("agreement").reset_index()

    def by(self, column: str) -> pd.DataFrame:
        """Dice of all the pixels in each group."""
        groups = _scored(self.slices, [column])
        places = self.slices.drop_duplicates(["case", "slice", column])
        groups.insert(0, "slices", places.groupby(column, observed=True).size())
        groups.loc[groups["true_px"] == 0, ["dice_a", "dice_b"]] = np.nan
        return groups.reset_index()


def shared_cases(first: Subject, second: Subject, cases: Sequence[Case]) -> dict[Case, Case]:
    """Those of the first run's cases that the second's dataset has too, by their content."""
    theirs = {survey.image_digest: case for case, survey in second.dataset.surveys.items()}
    scans = {case: first.dataset.surveys[case].image_digest for case in cases}
    return {case: theirs[scan] for case, scan in scans.items() if scan in theirs}


def compare_runs(first: Subject, second: Subject) -> Disagreement | None:
    """On the classes that both segment and the cases that both validate on, if there are any."""
    names = [subject.segmenter.plan.class_names for subject in (first, second)]
    classes = [name for name in names[0] if name in names[1]]
    ours, theirs = ([own.index(name) + 1 for name in classes] for own in names)
    scored = _scored_groups(first.segmenter.plan, classes)
    pairs = shared_cases(first, second, first.dataset.cases("val"))
    held_out = set(second.dataset.cases("val"))
    frames, differences, failures = [], list[Exhibit](), list[Exhibit]()
    for case, twin in pairs.items():
        if not scored or twin not in held_out:
            continue
        scan = first.read(case)
        a, truth = annotated_part(first.segmenter.predict_volume(scan.image), scan.truth)
        b, _ = annotated_part(second.segmenter.predict_volume(second.read(twin).image), scan.truth)
        labels = {
            "truth": class_indices(truth, ours),
            "a": class_indices(a, ours),
            "b": class_indices(b, theirs),
        }
        spacing_mm, cardiac = scan.image.spacing_mm, first.segmenter.plan.cardiac
        frames.append(count_slices(case.name, labels, scored, spacing_mm, cardiac))
        both_wrong = (labels["a"] != labels["truth"]) & (labels["b"] != labels["truth"])
        for gallery, marked in ((differences, labels["a"] != labels["b"]), (failures, both_wrong)):
            gallery += _exhibit(case.name, scan.image.array[0], labels, marked)
            gallery[:] = heapq.nlargest(GALLERY_SIZE, gallery, key=lambda one: one.pixels)
    return Disagreement(classes, with_sizes(frames), differences, failures) if frames else None


def count_slices(
    case: str,
    labels: Mapping[str, np.ndarray],
    scored: Mapping[str, Sequence[int]],
    spacing_mm: Sequence[float] | None,
    cardiac: bool,
) -> pd.DataFrame:
    """`scored` gives the class indices behind each class or region."""
    classes = list(scored)
    counts = {k: _shared_pixels(labels[i], labels[j], scored) for k, (i, j) in _COUNTS.items()}
    places = pd.MultiIndex.from_product([[case], range(len(labels["truth"])), classes])
    frame = places.to_frame(index=False, name=["case", "slice", "class"])
    frame["position"] = slice_positions(counts["true_px"].sum(1), cardiac).repeat(len(classes))
    frame = frame.assign(**{name: values.ravel() for name, values in counts.items()})
    frame["true_mm2"] = frame["true_px"] * (math.prod(spacing_mm[1:]) if spacing_mm else np.nan)
    return frame


def slice_positions(areas: np.ndarray, cardiac: bool) -> pd.Categorical:
    """Thirds of the labelled slices. A heart's base is its wider end, however it was stored."""
    names = [*(CARDIAC_THIRDS if cardiac else THIRDS), BEYOND]
    thirds = np.full(len(areas), names.index(BEYOND))
    if len(labelled := np.flatnonzero(areas)):
        span = np.arange(labelled[0], labelled[-1] + 1)
        if cardiac and np.average(span, weights=areas[span]) > span.mean():
            span = span[::-1]
        thirds[span] = 3 * (np.arange(len(span)) + 0.5) // len(span)
    return pd.Categorical.from_codes(thirds, pd.Index(names))


def with_sizes(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Adds the quartile of each structure's area in its slice."""
    slices = pd.concat(frames, ignore_index=True)
    in_mm = slices["true_mm2"].notna().all()
    areas, unit = (slices["true_mm2"], "mm²") if in_mm else (slices["true_px"], "px")
    quartiles = areas[areas > 0].quantile([0.25, 0.5, 0.75, 1]).dropna()
    edges = [0, *np.unique(np.ceil(quartiles))]
    names = [ABSENT, *(f"{low:,.0f} to {high:,.0f} {unit}" for low, high in pairwise(edges))]
    return slices.assign(size=pd.cut(areas, [-1, *edges], labels=names))


def _scored_groups(plan: Plan, classes: Sequence[str]) -> dict[str, list[int]]:
    """What the run's own scores are about, where `classes` cover it, as indices among those."""
    members = {
        name: [plan.classes[label] for label in ids]
        for ids, name in LabelScheme.of(plan).scored.items()
    }
    return {
        name: [classes.index(member) + 1 for member in group]
        for name, group in members.items()
        if set(group) <= set(classes)
    }


def _shared_pixels(
    first: np.ndarray, second: np.ndarray, scored: Mapping[str, Sequence[int]]
) -> np.ndarray:
    """(slices, classes or regions): the pixels that both label maps give to each."""
    both = (np.isin(first, ids) & np.isin(second, ids) for ids in scored.values())
    return np.stack([np.count_nonzero(mask, axis=(1, 2)) for mask in both], axis=1)


def _dice(shared: pd.Series, first: pd.Series, second: pd.Series) -> pd.Series:
    """From counts. NaN where both are empty."""
    return 2 * shared / (first + second)


def _scored(slices: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    sums = slices.groupby(columns, observed=True)[list(_COUNTS)].sum()
    disputed = sums["a_px"] + sums["b_px"] - 2 * sums["agreed_px"]
    return sums.assign(
        dice_a=_dice(sums["a_correct_px"], sums["a_px"], sums["true_px"]),
        dice_b=_dice(sums["b_correct_px"], sums["b_px"], sums["true_px"]),
        agreement=_dice(sums["agreed_px"], sums["a_px"], sums["b_px"]),
        disputed_share=disputed / max(disputed.sum(), 1),
    )


def _exhibit(
    case: str, image: np.ndarray, labels: Mapping[str, np.ndarray], marked: np.ndarray
) -> list[Exhibit]:
    """The slice with the most marked pixels, unless there are none."""
    pixels = np.count_nonzero(marked, axis=(1, 2))
    index = int(pixels.argmax())
    stacks = {name: stack[[index]] for name, stack in labels.items()}
    exhibit = Exhibit(int(pixels[index]), case, index, image[[index]].astype(np.float32), stacks)
    return [exhibit] if exhibit.pixels else []
