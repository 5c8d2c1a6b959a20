"""What the dataset around a folder of reference labels says of their classes and cases."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from segexp.data.conventions import names
from segexp.data.conventions.dataset_json import DatasetJson, read_dataset_json
from segexp.data.conventions.masks import MAX_LABEL_ID
from segexp.data.readers.abdomen import CLASS_ORDERS, RAW_NAMES
from segexp.data.readers.acdc import LABEL_NAMES, Acdc
from segexp.data.readers.base import Case
from segexp.errors import UserError
from segexp.inference.listing import Pair
from segexp.specs.data import DataSpec

_RAW_IDS = {name: label for label, name in RAW_NAMES.items()}
_NAMED_CLASSES: dict[str, Mapping[int, str]] = {
    "acdc": LABEL_NAMES,
    "synapse": {_RAW_IDS[name]: name for name in CLASS_ORDERS["transunet"]},
    **{order: dict(enumerate(organs, start=1)) for order, organs in CLASS_ORDERS.items()},
}


def parse_classes(entries: Sequence[str]) -> dict[int, str]:
    """A dataset's name, or entries such as `6:liver`, `6`, or `liver` for its place in the list."""
    if len(entries) == 1 and entries[0] in _NAMED_CLASSES:
        return dict(_NAMED_CLASSES[entries[0]])
    classes = {}
    for place, entry in enumerate(entries, start=1):
        label, _, name = map(str.strip, entry.partition(":"))
        classes.update({int(label): name or label} if label.isdecimal() else {place: entry})
    if len(set(classes.values())) < len(entries) or not all(0 < i <= MAX_LABEL_ID for i in classes):
        raise UserError(f"classes needs each name and id once, with ids from 1 to {MAX_LABEL_ID}.")
    return classes


def declared_beside(truth: Path) -> DatasetJson:
    """What this label map's own dataset says of its ids."""
    folder = truth.absolute().parent
    if _is_acdc_patient(folder):
        return DatasetJson(label_names=LABEL_NAMES)
    is_btcv = folder.name == "label" and re.fullmatch(r"label\d{4}\..*", truth.name)
    if is_btcv and folder.with_name("img").is_dir():
        return DatasetJson(label_names=_NAMED_CLASSES["synapse"])
    is_subfolder = names.LABEL_FOLDER.match(folder.name) or names.is_label_name(truth.stem)
    own = read_dataset_json(folder)
    return read_dataset_json(folder.parent) if is_subfolder and own == DatasetJson() else own


def cases_of(pairs: Sequence[Pair]) -> list[Case]:
    """With each one's patient, phase and diagnosis, as far as its name or Info.cfg tells."""
    folders = {pair.truth.absolute().parent for pair in pairs}
    roots = {folder.parent for folder in folders if _is_acdc_patient(folder)}
    described = {
        case.label.resolve(): case
        for root in roots
        for case in Acdc(DataSpec(name="acdc", root=str(root))).find_cases()
    }
    patients = names.patients_of({pair.name: pair.truth for pair in pairs})
    phases = names.phases_of(patients)

    def case(pair: Pair) -> Case:
        if known := described.get(pair.truth.resolve()):
            return replace(known, name=pair.name)
        return Case(pair.name, patients[pair.name], (), pair.truth, phase=phases.get(pair.name))

    return list(map(case, pairs))


def _is_acdc_patient(folder: Path) -> bool:
    return any(path.name.lower() == "info.cfg" for path in folder.iterdir())
