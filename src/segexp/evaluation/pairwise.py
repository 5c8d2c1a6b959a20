"""Scoring any tool's label maps against their references. Imports no torch."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from segexp.data.readers.abdomen import CLASS_ORDERS, RAW_NAMES
from segexp.data.readers.acdc import LABEL_NAMES, Acdc
from segexp.data.readers.base import Case
from segexp.data.readers.folder import Folder
from segexp.data.scans import MAX_LABEL_ID, class_indices, in_threads, one_ahead, read_labels
from segexp.data.splits import listing
from segexp.errors import UserError
from segexp.evaluation.scorecard import Scorecard
from segexp.inference.listing import Pair
from segexp.metrics.inputs import label_ids
from segexp.specs.data import DataSpec
from segexp.volumes.volume import Volume, aligned_to

log = logging.getLogger(__name__)

_MOST_IDS = 255
_RAW_IDS = {name: label for label, name in RAW_NAMES.items()}
_NAMED_CLASSES = {
    "acdc": LABEL_NAMES,
    "synapse": {_RAW_IDS[name]: name for name in CLASS_ORDERS["transunet"]},
    **{order: dict(enumerate(names, start=1)) for order, names in CLASS_ORDERS.items()},
}
_PHASE = re.compile(r"(.+)_(?:(ED|ES)|frame(\d+))", re.IGNORECASE)


def parse_classes(entries: Sequence[str]) -> dict[int, str]:
    """A dataset's name, or entries such as `6:liver`, `6`, or `liver` for its place in the list."""
    if len(entries) == 1 and entries[0] in _NAMED_CLASSES:
        return _NAMED_CLASSES[entries[0]]
    classes = {}
    for place, entry in enumerate(entries, start=1):
        label, _, name = map(str.strip, entry.partition(":"))
        classes.update({int(label): name or label} if label.isdecimal() else {place: entry})
    if len(set(classes.values())) < len(entries) or not all(0 < i <= MAX_LABEL_ID for i in classes):
        raise UserError(f"classes needs each name and id once, with ids from 1 to {MAX_LABEL_ID}.")
    return classes


def declared_classes(pairs: Sequence[Pair]) -> Mapping[int, str] | None:
    """The names that the references' own dataset gives to its ids."""
    folder = pairs[0].truth.absolute().parent
    if _is_acdc_patient(folder):
        return LABEL_NAMES
    if folder.name == "label" and re.fullmatch(r"label\d{4}\..*", pairs[0].truth.name):
        return _NAMED_CLASSES["synapse"] if folder.with_name("img").is_dir() else None
    reader = Folder(DataSpec(name="folder", root=str(folder.parent)))
    with suppress(UserError, OSError):  # the description is read first; the images may be absent
        reader.find_cases()
    return reader.label_names if folder.name.lower().startswith("label") else None


def check_pairs(pairs: Sequence[Pair], by_index: bool, problems: list[str]) -> set[int]:
    """The label ids that occur. Every fault is listed in `problems` before anything is scored."""

    def look(pair: Pair) -> set[int] | UserError:
        ids: set[int] = set()
        try:
            for volume in _read_pair(pair, by_index):
                ids |= (own := label_ids(volume.array))
                if len(own) > _MOST_IDS:
                    raise UserError(
                        f"{volume.source.path} holds {len(own)} different values. Is it an image?"
                    )
        except UserError as error:
            return error
        return ids

    found = list(in_threads(look, pairs))
    problems += [str(error) for error in found if isinstance(error, UserError)]
    return set().union(*(ids for ids in found if isinstance(ids, set))) - {0}


def match_classes(
    predicted: Mapping[int, str], reference: Mapping[int, str]
) -> dict[int, int] | None:
    """A run's ids to the reference's, by name. None unless one side has all the other's names."""
    ids = {name.lower(): label for label, name in reference.items()}
    shared = {label: ids[name.lower()] for label, name in predicted.items() if name.lower() in ids}
    return shared if len(shared) == min(len(predicted), len(reference)) else None


def choose_classes(named: Mapping[int, str] | None, ids: set[int]) -> Mapping[int, str]:
    if not named:
        return {label: str(label) for label in sorted(ids) or [1]}
    if others := sorted(ids - named.keys()):
        log.warning(
            "Label ids outside the classes are not scored: %s.", listing([*map(str, others)])
        )
    return named


def score_pairs(
    card: Scorecard,
    pairs: Sequence[Pair],
    protocols: Sequence[str],
    by_index: bool,
    renumbering: Mapping[int, int] | None,
) -> None:
    readings = one_ahead(lambda pair: _read_pair(pair, by_index), pairs)
    for case, reading in zip(_cases(pairs), readings, strict=True):
        pred, truth = reading.result()
        arrays = _renumbered(pred.array[0], renumbering or {}), truth.array[0]
        card.add(case, *arrays, truth.spacing_mm)
        for protocol in protocols:
            card.add_protocol(protocol, case, *arrays, truth.spacing_mm)


def _renumbered(labels: np.ndarray, new_ids: Mapping[int, int]) -> np.ndarray:
    if all(old == new for old, new in new_ids.items()):
        return labels
    return np.array([0, *new_ids.values()], np.uint16)[class_indices(labels, new_ids)]


def _read_pair(pair: Pair, by_index: bool) -> tuple[Volume, Volume]:
    pred, truth = read_labels(pair.pred), read_labels(pair.truth)
    if by_index:
        pred = replace(pred, affine=None, spacing_mm=None)
    elif pred.affine is not None and truth.affine is not None:
        # A map made from an ACDC scan's affine alone has lost the spacing, but not its place.
        lost = np.allclose(pred.spacing_mm or 0, 1) and np.allclose(pred.affine, truth.affine)
        pred = replace(pred, spacing_mm=None) if lost else pred
    truth = truth.sliced("coarsest")
    try:
        return aligned_to(pred, truth), truth
    except UserError as error:
        if by_index or pred.source.shape != truth.source.shape:
            raise
        raise UserError(f"{error} If only the header is wrong, add by_index=true.") from None


def _cases(pairs: Sequence[Pair]) -> list[Case]:
    """With each one's patient, phase and diagnosis, as far as its name or Info.cfg tells."""
    folders = {pair.truth.absolute().parent for pair in pairs}
    roots = {folder.parent for folder in folders if _is_acdc_patient(folder)}
    described = {
        case.label.resolve(): case
        for root in roots
        for case in Acdc(DataSpec(name="acdc", root=str(root))).find_cases()
    }
    matches = [_PHASE.fullmatch(pair.name) for pair in pairs]
    frames: dict[str, list[int]] = defaultdict(list)
    for match in filter(None, matches):
        frames[match[1]] += [int(match[3])] if match[3] else []

    def case(pair: Pair, match: re.Match[str] | None) -> Case:
        if known := described.get(pair.truth.resolve()):
            return replace(known, name=pair.name)
        patient, phase = (match[1], match[2] and match[2].upper()) if match else (pair.name, None)
        if match and match[3] and len(frames[patient]) == 2:  # ACDC's ED is the earlier frame
            phase = "ED" if int(match[3]) == min(frames[patient]) else "ES"
        return Case(pair.name, patient, (), pair.truth, phase=phase)

    return list(map(case, pairs, matches))


def _is_acdc_patient(folder: Path) -> bool:
    return any(path.name.lower() == "info.cfg" for path in folder.iterdir())
