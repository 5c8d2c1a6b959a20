"""A dataset's training scans, and further ones, as images alone: for self-supervised learning."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segexp.data.conventions.names import patients_of
from segexp.data.dataset import Dataset
from segexp.data.intensity import unlike_training
from segexp.data.readers.base import Case
from segexp.data.scans import file_stamps, in_threads
from segexp.data.splits import Split, listing
from segexp.data.survey import Survey, data_code_digest, is_as_surveyed, measure, remembered
from segexp.errors import Problems, UserError
from segexp.files import digest
from segexp.inference.domain import read_frames
from segexp.specs.data import DataSpec
from segexp.volumes.volume import PLANES, Volume

_NO_LABELS = {"labels": {}, "ignored_voxels": 0, "label_digest": "none"}
_SAMPLING_WITHOUT_LABELS = {"rare_share": 0.0, "class_share": 0.0}


@dataclass(frozen=True, kw_only=True)
class _Unlabelled(Dataset):
    labelled: Dataset

    @property
    def spec(self) -> DataSpec:
        return self.labelled.spec.model_copy(update={"foreground_share": 0.0})

    def read(self, case: Case) -> tuple[Volume, Volume]:
        if case in self.labelled.surveys:
            return _with_blank_labels(self.labelled.read(case)[0])
        volumes = _with_blank_labels(read_frames(case.images, self.plan, False)[0])
        if not is_as_surveyed(*volumes, self.surveys[case]):
            raise UserError(f"{case.images[0]} changed during the run. Repeat the command.")
        return volumes

    def training_identities(self) -> set[str]:
        """Also of the labelled scans of patients who were seen in further ones."""
        patients = set(self.split.patients["train"])
        kin = (case for case in self.labelled.surveys if case.patient in patients)
        return super().training_identities().union(*map(self.labelled.identities, kin))


def without_labels(dataset: Dataset, more: Mapping[str, tuple[Path, ...]]) -> Dataset:
    """Its training cases are the dataset's and `more`, by name, but for held-out patients'."""
    surveys = {c: dataset.surveys[c].model_copy(update=_NO_LABELS) for c in dataset.cases("train")}
    sides = dataset.split.patients
    held_out = {*sides["val"], *sides["test"], *dataset.split.absent_test} - set(sides["train"])
    owner_of = {survey.image_digest: case.patient for case, survey in dataset.surveys.items()}
    taken = {survey.image_digest for survey in surveys.values()}
    patients, names = _patients(dataset, more), sorted(more)

    problems, cines, leaks = [], [], []
    findings = in_threads(lambda name: _survey(dataset, more[name]), names)
    for name, found in zip(names, findings, strict=True):
        if isinstance(found, UserError):
            problems.append(str(found))
        elif len(found) > 1:
            cines.append(name)
        elif held_out & {patients[name], owner_of.get(found[0].image_digest)}:
            leaks.append(name)
        elif found[0].image_digest not in taken:
            taken.add(found[0].image_digest)
            patient = owner_of.get(found[0].image_digest, patients[name])
            surveys[Case(name, patient, more[name], more[name][0])] = found[0]
    if problems:
        raise Problems(problems)

    reasons = {"they show validation or test patients": leaks, "they have several frames": cines}
    notes = [f"Left out, as {why}: {listing(left)}." for why, left in reasons.items() if left]
    trained = sorted({case.patient for case in surveys})
    return _Unlabelled(
        dataset.reader,
        replace(dataset.description, notes=(*dataset.description.notes, *notes)),
        surveys,
        recorded_split=Split(dataset.split.name, {"train": trained, "val": [], "test": []}),
        recorded_plan=dataset.plan.model_copy(update=_SAMPLING_WITHOUT_LABELS),
        labelled=dataset,
    )


def _survey(dataset: Dataset, paths: tuple[Path, ...]) -> list[Survey] | UserError:
    """One for each frame."""
    plan = dataset.plan

    def look() -> list[Survey]:
        frames = (frame.reoriented(PLANES["axial"]) for frame in read_frames(paths, plan, False))
        return [measure(*_with_blank_labels(frame)) for frame in frames]

    try:
        key = digest(file_stamps(paths), plan.recipe(), data_code_digest(dataset.reader))
        surveys = remembered(key, list[Survey], look)
    except UserError as error:
        return error
    faults = map(unlike_training, surveys[0].bulks, plan.intensity, strict=True)
    fault = next(filter(None, faults), None)
    return UserError(f"{paths[0]} {fault}") if fault else surveys


def _patients(dataset: Dataset, more: Mapping[str, tuple[Path, ...]]) -> dict[str, str]:
    """By the rules that group the dataset's own cases, and under its own names for patients."""
    cases = list(dataset.surveys)
    further = {name: paths[0] for name, paths in more.items()}
    groups = patients_of({case.name: case.label for case in cases} | further)
    known = {groups[case.name]: case.patient for case in cases}
    patients = {name: known.get(groups[name], groups[name]) for name in more}
    pattern = dataset.spec.patient_pattern
    for name in more:
        if pattern and (match := re.search(pattern, name)):
            patients[name] = match[1 if match.re.groups else 0]
    return patients


def _with_blank_labels(image: Volume) -> tuple[Volume, Volume]:
    return image, replace(image, array=np.zeros((1, *image.shape), np.uint8))
