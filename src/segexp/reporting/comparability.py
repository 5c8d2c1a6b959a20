"""Two runs are compared only if all that differs between them is an axis, or in their names.

A sweep has checked its variants against each other, by making each again under one command. Single
runs have only their summaries, so there the axes' names must account for each difference.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from segexp.errors import UserError
from segexp.records.formats import DataRecord, Fingerprint, StudyRecord, Summary
from segexp.specs.base import AxisValue
from segexp.specs.network import NetworkSpec

_OWN_STUDY = "Give each kind of run its own study=NAME."
_REPEAT = "Repeat the command of the one that is out of date, or give it its own study=NAME."
_WHOLE_NETWORKS = {"model", "model.architecture", "model.encoder"}  # these bring all their parts
_READING = ("data.name", "data.options", "data.class_order")  # these change what a file holds


def require_comparable(runs: Mapping[Path, Summary], split: str, plan: StudyRecord | None) -> None:
    for path, summary in runs.items():
        if summary.data.split == "overfit":
            raise UserError(
                f"{path} has data.split=overfit, so it was scored on its training cases. Such runs "
                "cannot be compared; move it out of the study."
            )
    for (one, first), (other, second) in _telling_pairs(runs):
        for fault, fix in _faults(first, second, split, plan):
            raise UserError(f"{one} and {other} {fault}, so they cannot be compared. {fix}")


def reference_fault(first: DataRecord, second: DataRecord, split: str | None) -> str | None:
    """What keeps scores on these data apart. Without a split, they are of different folds."""
    if first.classes != second.classes:
        return "different classes"
    if first.synthetic != second.synthetic:
        return "different datasets"
    if split and first.truth_digests.get(split) != second.truth_digests.get(split):
        return "different patients or labels"
    return None


def hidden_settings(summaries: Sequence[Summary]) -> dict[str, dict[str, AxisValue]]:
    """By variant: the settings in which it differs from another, with no axis to show it."""
    variants = {s.variant: (s, s.fingerprint.settings) for s in summaries if s.fingerprint}
    hidden: dict[str, dict[str, AxisValue]] = {}
    for pair in combinations(variants.values(), 2):
        (first, ours), (second, theirs) = pair
        _, usual = next(iter(variants.values()))
        axes = _differing(first.axes, second.axes)
        if "finetune" in (ours.get("init.name"), theirs.get("init.name")) and _touches(
            axes, "init"
        ):
            axes += ["model", "data"]  # it takes over its source's network and input
        for key in (key for key in _differing(ours, theirs) if not _shows(axes, key)):
            for summary, settings in pair:
                if settings.get(key) != usual.get(key):
                    hidden.setdefault(summary.variant, {})[key] = _as_axis(settings.get(key))
    return hidden


def differences(old: Fingerprint, new: Fingerprint) -> list[str]:
    """What tells two runs' weights apart, in words. Causes come before their consequences."""
    settings = [key for key in _differing(old.settings, new.settings) if key != "seed"]
    found = [
        f"{key} ({_as_axis(old.settings.get(key))} against {_as_axis(new.settings.get(key))})"
        for key in settings
    ]
    found += [*_code_differences(old, new), *_file_differences(old, new)]
    derived = _differing(old.derived, new.derived)
    contents = [key for key in derived if key.endswith(("_data", "_weights"))]
    return found or [f"the {key.replace('_', ' ')}" for key in contents or derived]


def _telling_pairs(
    runs: Mapping[Path, Summary],
) -> Iterator[tuple[tuple[Path, Summary], tuple[Path, Summary]]]:
    """Each run against the first of its kind, and the kinds against each other."""
    kinds: dict[object, tuple[Path, Summary]] = {}
    for path, summary in runs.items():
        kind = (summary.variant, summary.fold, summary.budget, tuple(summary.scores))
        if kinds.setdefault(kind, (path, summary))[0] != path:
            yield kinds[kind], (path, summary)
    yield from combinations(kinds.values(), 2)


def _faults(
    first: Summary, second: Summary, split: str, plan: StudyRecord | None
) -> Iterator[tuple[str, str]]:
    """Each as what follows the two runs' names in a sentence, and its remedy."""
    scored = split in first.scores and split in second.scores
    shared_split = split if scored and first.fold == second.fold else None
    if fault := reference_fault(first.data, second.data, shared_split):
        yield f"were scored with {fault}", _OWN_STUDY
    axes = _differing(first.axes, second.axes)
    if first.fingerprint or second.fingerprint:
        for fault in _training_faults(first, second, axes, is_planned=plan is not None):
            yield f"differ in {fault}", _REPEAT
    if scored and first.protocol != second.protocol:
        yield "were scored with different protocols", _OWN_STUDY
    if scored:
        for fault in _scoring_faults(first, second, axes, plan):
            yield f"were scored with different {fault}", _REPEAT


def _training_faults(
    first: Summary, second: Summary, axes: list[str], *, is_planned: bool
) -> Iterator[str]:
    ours, theirs = first.fingerprint, second.fingerprint
    if not (ours and theirs):
        yield "the release of segexp that trained them"
        return
    if not (first.reuse_across_code or second.reuse_across_code):
        yield from _code_differences(ours, theirs)
    yield from _file_differences(ours, theirs)
    if first.variant != second.variant and is_planned:
        return
    if first.variant == second.variant:
        axes = []  # whatever was typed, one name stands for one thing
    if not any(_shows(axes, key) for key in _READING):
        digests = first.patient_digests, second.patient_digests
        if edited := _differing(*digests, only_shared=True):
            yield f"the scans or labels of {edited[0]}"
    if first.budget != second.budget:
        return
    if first.variant == second.variant:
        # A share of a budget in epochs comes to other steps in another fold.
        varying = {"seed", *["trainer.max_steps"] * (first.fold != second.fold)}
        yield from (k for k in _differing(ours.settings, theirs.settings) if k not in varying)
    if first.fold == second.fold:
        derived = _differing(ours.derived, theirs.derived)
        if "training_data" in derived and not _touches(axes, "data"):
            yield "their training patients"
        if "pretrained_weights" in derived and not _touches(axes, "init", "model"):
            yield "their pretrained weights"


def _code_differences(ours: Fingerprint, theirs: Fingerprint) -> Iterator[str]:
    if ours.code != theirs.code:
        yield "segexp's code"
    for module in _differing(ours.user_code, theirs.user_code, only_shared=True):
        yield f"the code of {module}"


def _file_differences(ours: Fingerprint, theirs: Fingerprint) -> Iterator[str]:
    for file in _differing(ours.option_files, theirs.option_files, only_shared=True):
        yield f"the content of {file}"


def _scoring_faults(
    first: Summary, second: Summary, axes: list[str], plan: StudyRecord | None
) -> Iterator[str]:
    is_recorded = bool(first.fingerprint and second.fingerprint)
    if is_recorded and "code" in _differing(first.scoring, second.scoring, only_shared=True):
        yield "versions of segexp's code"
    options = _differing(first.scoring.get("options", {}), second.scoring.get("options", {}))
    for option in options:
        # Further protocols only add tables, and a default is the same as its value written out.
        is_spelling = option == "largest_component" and first.postprocessing is not None
        if option == "protocols" or (is_spelling and first.postprocessing == second.postprocessing):
            continue
        if first.variant == second.variant:
            is_meant = False
        elif plan and plan.scoring:
            ours, theirs = (plan.scoring.get(run.variant, {}) for run in (first, second))
            is_meant = option in _differing(ours, theirs)
        else:
            is_meant = not is_recorded or _shows(axes, f"scoring.{option}")
        if not is_meant:
            yield f"scoring.{option}"


def _differing(
    first: Mapping[str, Any], second: Mapping[str, Any], *, only_shared: bool = False
) -> list[str]:
    keys = [key for key in first if key in second] if only_shared else {**first, **second}
    return [key for key in keys if first.get(key) != second.get(key)]


def _shows(axes: Iterable[str], key: str) -> bool:
    """Whether a reader who is told of these axes expects this setting to differ."""
    is_network = key.partition(".")[0] in NetworkSpec.model_fields
    return any(
        f"{key}.".startswith(f"{axis}.")
        or axis in ("experiment", f"{key}_factor")
        or (is_network and axis in _WHOLE_NETWORKS)
        for axis in axes
    )


def _touches(axes: Iterable[str], *groups: str) -> bool:
    return any(axis.partition(".")[0] in (*groups, "experiment") for axis in axes)


def _as_axis(value: Any) -> AxisValue:
    return json.dumps(value, separators=(",", ":")) if isinstance(value, list | dict) else value
