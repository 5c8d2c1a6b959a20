"""Splitting by patient. Nothing here depends on the run's seed."""

import logging
import math
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, zip_longest
from pathlib import Path

from segexp.data.readers.base import Case, Description, NamedSplit
from segexp.errors import Problems, UserError, unknown_name
from segexp.files import digest
from segexp.specs.data import DataSpec
from segexp.typed_files import read_json, read_yaml
from segexp.volumes.formats import volume_name

log = logging.getLogger(__name__)

_SECTIONS = {"train": "train", "val": "val", "validation": "val", "test": "test"}
_INNER_FOLDS = 5
_NOTHING = (None, "", "null", "~")


@dataclass(frozen=True)
class Split:
    name: str
    patients: dict[str, list[str]]  # by `train`, `val` and `test`
    absent_test: Sequence[str] = ()  # a problem only for those who score the test split


def make_split(
    spec: DataSpec,
    description: Description,
    scans: Mapping[Case, str],
    labels: Mapping[Case, Collection[int]],
) -> Split:
    """`scans` gives each case's image hash, so that copies of one scan stay on one side, and
    `labels` the ids that it holds, so that rare classes reach every fold."""
    name, named_splits = spec.split or description.default_split, description.named_splits
    present = {case.patient for case in scans}
    held_out = sorted({case.patient for case in scans if case.held_out})
    pool = sorted({case.patient for case in scans if not case.held_out})
    if name == "overfit":
        train = _training_share(pool, scans, spec)
        return Split(name, {"train": train, "val": train, "test": held_out})

    if name == "kfold":
        published = NamedSplit(pool, test=held_out)
    elif name in named_splits:
        published = named_splits[name]
        labels = {}  # a protocol's folds follow from its patients' names alone
    elif Path(name).suffix.lower() in (".yaml", ".yml", ".json"):
        published = _read_split_file(Path(name).expanduser(), list(scans), spec.fold, held_out)
        name = Path(name).name
    else:
        raise unknown_name("split", name, ["kfold", "overfit", "FILE.yaml", *named_splits])
    if missing := sorted(set(published.patients) - present):
        raise UserError(
            f"The {name} split needs patients that the dataset lacks: {listing(missing)}. "
            "Add them, or use data.split=kfold."
        )

    val: Sequence[str] = ()
    if spec.fold != "all":
        folds = published.val_folds or _cut_folds(published.patients, scans, labels, spec.folds)
        if spec.fold >= len(folds):
            raise UserError(f"data.fold={spec.fold}, but {name} has folds 0 to {len(folds) - 1}.")
        val = folds[spec.fold]
    rest = set(published.patients) - set(val)
    if spec.inner_split:
        val = _cut_folds(sorted(rest), scans, labels, _INNER_FOLDS, or_fewer=True)[0]
    patients = {
        "train": _training_share(rest - set(val), scans, spec),
        "val": sorted(val),
        "test": sorted(present.intersection(published.test)),
    }
    if not patients["train"]:
        raise UserError(f"The {name} split leaves no patient to train on.")
    problems = _overlaps(f"The {name} split", patients)
    copies = list(_parted_copies(patients, scans))
    if name not in named_splits:
        problems += [f"{copy} Remove one, or put both on one side." for copy in copies]
    elif copies:  # ACDC's patients 74 and 76 are one scan, and nnU-Net's folds part them
        log.warning("%s The %s split is kept as published.", copies[0], name)
    if problems:
        raise Problems(problems)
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


def _training_share(patients: Iterable[str], cases: Iterable[Case], spec: DataSpec) -> list[str]:
    """A prefix of one order whose every prefix is stratified, so that data fractions nest."""
    order = [p for turn in zip_longest(*_by_group(patients, cases)) for p in turn if p]
    order = order[: spec.train_patients]
    return sorted(order[: math.ceil(round(spec.fraction * len(order), 6))])


def _cut_folds(
    patients: Sequence[str],
    scans: Mapping[Case, str],
    labels: Mapping[Case, Collection[int]],
    count: int,
    or_fewer: bool = False,
) -> list[list[str]]:
    """Dealt out by diagnosis, or by class if one would miss a fold.

    Patients who share a scan count as one.
    """
    same = {patient: {patient} for patient in patients}
    first_owner: dict[str, str] = {}
    for case, scan in scans.items():
        if case.patient in same:
            merged = same[case.patient] | same[first_owner.setdefault(scan, case.patient)]
            same |= dict.fromkeys(merged, merged)
    copies = {min(group): group for group in same.values()}
    distinct = [p for group in _by_group(copies, scans) for p in group]
    if or_fewer:
        count = max(min(count, len(distinct)), 2)
    if len(distinct) < count:
        raise UserError(
            f"{len(distinct)} patients are too few for {count} folds. Lower data.folds, or use "
            "data.split=overfit to debug."
        )
    holders: dict[int, set[str]] = defaultdict(set)
    for case, ids in labels.items():
        for label in ids if case.patient in same else ():
            holders[label].add(min(same[case.patient]))
    folds = [distinct[k::count] for k in range(count)]
    if _shortfall(folds, holders.values()):
        by_class = _dealt_by_class(distinct, [holders[label] for label in sorted(holders)], count)
        folds = min(folds, by_class, key=lambda dealt: _shortfall(dealt, holders.values()))
    return [[p for first in fold for p in copies[first]] for fold in folds]


def _shortfall(folds: list[list[str]], holders: Iterable[set[str]]) -> int:
    """How often a fold lacks a class that has patients enough to reach it."""
    return sum(
        min(len(folds), len(patients)) - sum(not patients.isdisjoint(fold) for fold in folds)
        for patients in holders
    )


def _dealt_by_class(order: list[str], holders: list[set[str]], count: int) -> list[list[str]]:
    """The rarest class first, each of its patients to the fold that has the fewest of them."""
    folds: list[list[str]] = [[] for _ in range(count)]
    dealt: set[str] = set()
    for patients in [*sorted(holders, key=len), set(order)]:
        held = [len(patients.intersection(fold)) for fold in folds]
        for patient in order:
            if patient in patients and patient not in dealt:
                _, _, fold = min((held[k], len(folds[k]), k) for k in range(count))
                folds[fold].append(patient)
                held[fold] += 1
                dealt.add(patient)
    return folds


def _overlaps(source: object, sides: Mapping[str, Collection[str]]) -> list[str]:
    return [
        f"{source} has {listing(shared)} in both {first} and {second}."
        for first, second in combinations(sides, 2)
        if (shared := sorted(set(sides[first]) & set(sides[second])))
    ]


def _parted_copies(patients: Mapping[str, list[str]], scans: Mapping[Case, str]) -> Iterator[str]:
    for first, second in combinations(patients, 2):
        ours, theirs = set(patients[first]), set(patients[second])
        seen = {scan: case for case, scan in scans.items() if case.patient in ours}
        for case, scan in scans.items():
            if case.patient in theirs and scan in seen and case.patient not in ours:
                yield (
                    f"{seen[scan].images[0]} ({first}) and {case.images[0]} ({second}) are the "
                    "same scan."
                )


def _read_split_file(
    path: Path, cases: Sequence[Case], fold: int | str, held_out: Sequence[str]
) -> NamedSplit:
    """One `{train, val, test}` mapping of case or patient names, or a list of them, one a fold."""
    content = read_json(path) if path.suffix.lower() == ".json" else read_yaml(path, as_text=True)
    entries = content if isinstance(content, list) and content else [content]
    problems: list[str] = []
    folds = [_read_fold(path, entry, cases, problems) for entry in entries]
    if len(folds) > 1 and not all(one["val"] for one in folds):
        problems.append(f"{path} lists several folds, so each needs a `val` list.")
    if problems:
        raise Problems(problems)
    chosen = folds[fold] if isinstance(fold, int) and fold < len(folds) else folds[0]
    listed = sorted(chosen["train"] | chosen["val"])
    val_folds = [sorted(one["val"]) for one in folds] if chosen["val"] else []
    return NamedSplit(listed, val_folds, sorted(chosen["test"] or set(held_out) - set(listed)))


def _read_fold(
    path: Path, entry: object, cases: Sequence[Case], problems: list[str]
) -> dict[str, set[str]]:
    exact = {name: case.patient for case in cases for name in (case.name, case.patient)}
    patient_of = {name.lower(): patient for name, patient in exact.items()} | exact
    fold: dict[str, set[str]] = {"train": set(), "val": set(), "test": set()}
    if not isinstance(entry, dict) or "train" not in (key.strip().lower() for key in entry):
        raise UserError(f"{path} needs `train`, and may have `val` and `test`: lists of names.")
    for key, listed in entry.items():
        section = _SECTIONS.get(key.strip().lower())
        if section is None or not (isinstance(listed, list) or listed in _NOTHING):
            problems.append(f"{path}: '{key}' is not a list named train, val or test.")
        elif isinstance(listed, list):
            names = [_bare_name(item) for item in listed]
            patients = {
                name: patient_of.get(name) or patient_of.get(name.lower()) for name in names
            }
            fold[section] |= {patient for patient in patients.values() if patient}
            if unknown := [name for name, patient in patients.items() if not patient]:
                problems.append(
                    f"{path} names cases that the dataset lacks: {listing(unknown)}. Its names "
                    f"look like {cases[0].name}."
                )
    problems += _overlaps(path, fold)
    return fold


def _bare_name(listed: object) -> str:
    name = unicodedata.normalize("NFC", str(listed).strip())
    return volume_name(Path(name)) or name
