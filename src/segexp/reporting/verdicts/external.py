"""Other tools' label maps, scored by a study's rules on its cases, as further variants."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from segexp.data.dataset import Dataset
from segexp.data.labels import LabelScheme
from segexp.data.readers.base import Case
from segexp.data.splits import listing
from segexp.errors import Problems, UserError
from segexp.evaluation.label_maps import read_reference
from segexp.evaluation.scorecard import Scorecard
from segexp.inference.listing import find_predictions
from segexp.reporting.references import References
from segexp.reporting.scores import EXTERNAL, Scores, case_frame


def with_external(
    scores: Scores, folders: Sequence[tuple[str, Path]], references: References
) -> Scores:
    """Add a variant for each name. Several folders under one name are its folds or its seeds."""
    if not folders:
        return scores
    if taken := [name for name, _ in folders if name in scores.variants]:
        raise UserError(f"external= needs a name of its own, and '{taken[0]}' is a variant's.")
    folds = {str(run.summary.fold): None for run in scores.scored()}
    cases = {fold: references.cases(fold) for fold in folds}
    rows: list[dict[str, Any]] = []
    seeds: dict[str, Counter[str]] = {name: Counter() for name, _ in folders}
    for name, folder in folders:
        for fold, own in _rows_by_fold(folder, cases, references.dataset).items():
            run = {"variant": name, "fold": fold, "seed": seeds[name][fold], "split": scores.split}
            rows += [row | run for row in own]
            seeds[name][fold] += 1
    if uneven := [name for name, counts in seeds.items() if len(set(counts.values())) > 1]:
        raise UserError(f"external= needs as many runs of '{uneven[0]}' in each of its folds.")
    added = case_frame(pd.DataFrame(rows))
    runs = added[["variant", "fold", "seed"]].drop_duplicates().assign(status=EXTERNAL)
    return replace(
        scores,
        variants=scores.variants | {name: {} for name, _ in folders},
        runs=pd.concat([scores.runs, runs], ignore_index=True),
        cases=pd.concat([scores.cases, added], ignore_index=True),
    )


def _rows_by_fold(
    folder: Path, cases: Mapping[str, list[Case]], dataset: Dataset
) -> dict[str, list[dict[str, Any]]]:
    """A fold counts if the folder has any of its cases, and must then have them all."""
    problems: list[str] = []
    everyone = {case.name: case for fold in cases.values() for case in fold}
    files = find_predictions(folder, everyone, problems)
    folds = {fold: some for fold, some in cases.items() if any(c.name in files for c in some)}
    wanted = [case.name for some in (folds or cases).values() for case in some]
    if missing := list(dict.fromkeys(name for name in wanted if name not in files)):
        problems.append(f"{folder} has no label map for {listing(missing)}.")
    if problems:
        raise Problems(problems)

    scheme, rows = LabelScheme.of(dataset.plan), {}
    overlaps: Counter[tuple[int, int]] = Counter()
    for name, path in files.items():
        truth = dataset.read(everyone[name])[1].sliced(dataset.plan.slice_axis)
        pred = read_reference(path, truth, scheme.classes)
        card = Scorecard("all", scheme.classes, regions=scheme.regions, ignore=scheme.ignore)
        card.pictures = dataset.is_pictures
        card.add(everyone[name], pred, truth.array[0], truth.spacing_mm)
        rows[name] = card.rows
        overlaps.update(_overlaps(pred, truth.array[0]))
    _require_same_ids(folder, overlaps, scheme.classes)
    return {fold: [row for c in some for row in rows[c.name]] for fold, some in folds.items()}


def _overlaps(pred: np.ndarray, truth: np.ndarray) -> dict[tuple[int, int], int]:
    """The voxels of each pair of ids, other than background in both."""
    labelled, base = (pred > 0) | (truth > 0), int(truth.max()) + 1
    codes = pred[labelled].astype(np.int64) * base + truth[labelled]
    pairs, counts = np.unique(codes, return_counts=True)
    return {divmod(int(pair), base): int(count) for pair, count in zip(pairs, counts, strict=True)}


def _require_same_ids(
    folder: Path, overlaps: Mapping[tuple[int, int], int], classes: Mapping[int, str]
) -> None:
    """Maps that number their classes otherwise would lose for a reason that is not theirs."""
    predicted: Counter[int] = Counter()
    true: Counter[int] = Counter()
    for (theirs, ours), voxels in overlaps.items():
        predicted[theirs] += voxels
        true[ours] += voxels
    for (theirs, ours), voxels in overlaps.items():
        dice = 2 * voxels / (predicted[theirs] + true[ours])
        if theirs not in (0, ours) and ours in classes and dice > 0.5:
            raise UserError(
                f"{folder} marks {classes[ours]} as {theirs}, and the dataset marks it as {ours}. "
                "external= needs the dataset's own ids."
            )
