"""Splitting by patient. Nothing here depends on the run's seed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, zip_longest
from pathlib import Path

from segexp.data.readers.base import Case, NamedSplit, Reader
from segexp.errors import UserError, unknown_name
from segexp.files import digest, read_json, read_yaml

_SECTIONS = {"train": "train", "val": "val", "validation": "val", "test": "test"}


@dataclass(frozen=True)
class Split:
    name: str
    patients: dict[str, list[str]]  # by `train`, `val` and `test`
    absent_test: Sequence[str] = ()  # a problem only for those who score the test split


def make_split(reader: Reader, scans: Mapping[Case, str]) -> Split:
    """`scans` gives each case's image hash, so that copies of one scan stay on one side."""
    spec = reader.spec
    name = spec.split or reader.default_split
    present = {case.patient for case in scans}
    held_out = sorted({case.patient for case in scans if case.held_out})
    pool = sorted({case.patient for case in scans if not case.held_out})
    if name == "overfit":
        return Split(name, {"train": pool, "val": pool, "test": held_out})

    if name == "kfold":
        published = NamedSplit(pool, test=held_out)
    elif name in reader.named_splits:
        published = reader.named_splits[name]
    elif Path(name).suffix.lower() in (".yaml", ".yml", ".json"):
        published = _read_split_file(Path(name).expanduser(), list(scans), spec.fold, held_out)
        name = Path(name).name
    else:
        raise unknown_name("split", name, ["kfold", "overfit", "FILE.yaml", *reader.named_splits])
    if missing := sorted(set(published.patients) - present):
        raise UserError(
            f"The {name} split needs patients that the dataset lacks: {listing(missing)}. "
            "Add them, or use data.split=kfold."
        )

    val: Sequence[str] = ()
    if spec.fold != "all":
        folds = published.val_folds or _cut_folds(published.patients, scans, spec.folds)
        if spec.fold >= len(folds):
            raise UserError(f"data.fold={spec.fold}, but {name} has folds 0 to {len(folds) - 1}.")
        val = folds[spec.fold]
    train = _spread_over_groups(set(published.patients) - set(val), scans)[: spec.train_patients]
    patients = {
        "train": sorted(train[: math.ceil(round(spec.fraction * len(train), 6))]),
        "val": sorted(val),
        "test": sorted(present.intersection(published.test)),
    }
    if not patients["train"]:
        raise UserError(f"The {name} split leaves no patient to train on.")
    _refuse_leaks(name, patients, scans)
    return Split(name, patients, sorted(set(published.test) - present))


def listing(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _by_group(patients: Iterable[str], cases: Iterable[Case]) -> list[list[str]]:
    """Patients by diagnosis, each list in an order that looks random and never changes."""
    group_of = {case.patient: case.group or "" for case in cases}
    groups = defaultdict(list)
    for patient in sorted(patients, key=digest):
        groups[group_of[patient]].append(patient)
    return [groups[group] for group in sorted(groups)]


def _spread_over_groups(patients: Iterable[str], cases: Iterable[Case]) -> list[str]:
    """An order whose every prefix is stratified, so that data fractions nest."""
    return [p for turn in zip_longest(*_by_group(patients, cases)) for p in turn if p]


def _cut_folds(patients: Sequence[str], scans: Mapping[Case, str], count: int) -> list[list[str]]:
    first_owner: dict[str, str] = {}
    original: dict[str, str] = {}
    for case, scan in scans.items():
        if case.patient in patients and first_owner.setdefault(scan, case.patient) != case.patient:
            owner = first_owner[scan]
            original[case.patient] = original.get(owner, owner)
    distinct = [p for group in _by_group(set(patients) - set(original), scans) for p in group]
    if len(distinct) < count:
        raise UserError(
            f"{len(distinct)} patients are too few for {count} folds. Lower data.folds, or use "
            "data.split=overfit to debug."
        )
    fold_of = {patient: place % count for place, patient in enumerate(distinct)}
    return [[p for p in patients if fold_of.get(original.get(p, p)) == k] for k in range(count)]


def _refuse_leaks(name: str, patients: Mapping[str, list[str]], scans: Mapping[Case, str]) -> None:
    for first, second in combinations(patients, 2):
        ours, theirs = set(patients[first]), set(patients[second])
        if shared := sorted(ours & theirs):
            raise UserError(f"The {name} split has {listing(shared)} in both {first} and {second}.")
        seen = {scan: case for case, scan in scans.items() if case.patient in ours}
        for case, scan in scans.items():
            if case.patient in theirs and scan in seen:
                raise UserError(
                    f"{seen[scan].images[0]} ({first}) and {case.images[0]} ({second}) are the "
                    "same scan. Remove one."
                )


def _read_split_file(
    path: Path, cases: Sequence[Case], fold: int | str, held_out: Sequence[str]
) -> NamedSplit:
    """One `{train, val, test}` mapping of case or patient names, or a list of them, one a fold."""
    content = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path, as_text=True)
    entries = content if isinstance(content, list) and content else [content]
    folds = [_read_fold(path, entry, cases) for entry in entries]
    chosen = folds[fold] if isinstance(fold, int) and fold < len(folds) else folds[0]
    listed = sorted(chosen["train"] | chosen["val"])
    val_folds = [sorted(one["val"]) for one in folds] if chosen["val"] else []
    return NamedSplit(listed, val_folds, sorted(chosen["test"] or set(held_out) - set(listed)))


def _read_fold(path: Path, entry: object, cases: Sequence[Case]) -> dict[str, set[str]]:
    patient_of = {name.lower(): c.patient for c in cases for name in (c.name, c.patient)}
    fold: dict[str, set[str]] = {"train": set(), "val": set(), "test": set()}
    if not isinstance(entry, dict):
        raise UserError(f"{path} needs `train`, and may have `val` and `test`: lists of names.")
    for key, names in entry.items():
        section = _SECTIONS.get(key.strip().lower())
        if section is None or not isinstance(names or [], list):
            raise UserError(f"{path}: '{key}' is not a list named train, val or test.")
        names = [str(name).strip() for name in names or []]
        if unknown := [name for name in names if name.lower() not in patient_of]:
            raise UserError(f"{path} names cases that the dataset lacks: {listing(unknown)}.")
        fold[section] |= {patient_of[name.lower()] for name in names}
    for first, second in combinations(fold, 2):
        if shared := sorted(fold[first] & fold[second]):
            raise UserError(f"{path} has {listing(shared)} in both {first} and {second}.")
    return fold
