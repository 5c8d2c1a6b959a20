"""The cases on which `evaluate` scores a run: its own dataset's, or another's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from segexp.data.dataset import Dataset, open_dataset
from segexp.errors import UserError
from segexp.evaluation.leaks import refuse_seen_patients
from segexp.inference.segmenter import Segmenter
from segexp.records.formats import DataRecord
from segexp.specs.data import DataSpec

# The other options shape the network's input, which training has settled.
_CHOOSING_CASES = (
    *("name", "options", "root", "class_order", "patient_pattern", "modality"),
    *("images", "labels", "ignore_label"),
    *("split", "fold", "folds"),
)


def open_for_scoring(
    trained_on: DataSpec,
    changes: Mapping[str, Any],
    split: str,
    classes: Mapping[int, str],
    record: DataRecord | None = None,
) -> Dataset:
    """`changes` are fields of `DataSpec`; `classes` renames the dataset's ids.

    `record` is the run's, whose split stands unless `changes` ask for another.
    """
    if idle := [key for key in changes if key not in _CHOOSING_CASES]:
        raise UserError(f"data.{idle[0]} has no effect here: the run has settled it.")
    values = trained_on.model_dump()
    if "name" in changes:
        if split == "all":
            values = {"split": "overfit"}  # the one split that every dataset allows
        elif changes["name"] != trained_on.name:
            values = {}
    if "name" in changes or classes:
        values["classes"] = "all"  # the run's are then found among them by name
    dataset = open_dataset(DataSpec.parse(values | dict(changes)))
    if record and changes.keys() <= {"root"}:
        dataset = dataset.split_as(record)
    if classes:
        labels = replace(dataset.description.labels, classes=dict(classes), regions={})
        dataset = replace(dataset, description=replace(dataset.description, labels=labels))
    dataset.require(split)
    return dataset


def cases_seen_in_training(segmenter: Segmenter, dataset: Dataset, split: str) -> Sequence[str]:
    """Refuses a split that is meant to be held out, if it has any."""
    learned = {identity for member in segmenter.members for identity in member.train_scans}
    who = "A run of this ensemble" if len(segmenter.members) > 1 else "The run"
    return [case.name for case in refuse_seen_patients(dataset, split, learned, who)]
