"""A dataset that has been found, checked, planned and split."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from segexp.data.planning.normalisation import scans_outside_the_window
from segexp.data.planning.plan import default_batch_size, default_steps, make_plan
from segexp.data.planning.trials import TrainingLabels
from segexp.data.readers.acdc import Acdc
from segexp.data.readers.base import Case, Description, Reader
from segexp.data.readers.folder import Folder
from segexp.data.readers.phantom import Phantom
from segexp.data.readers.synapse import Synapse
from segexp.data.scans import in_threads, resampled_size, resampled_slices
from segexp.data.splits import Split, listing, make_split
from segexp.data.survey import (
    CacheError,
    Survey,
    cache_folder,
    is_as_surveyed,
    stamp_of,
    survey_case,
)
from segexp.errors import Problems, UserError
from segexp.files import digest
from segexp.plugins import find_class
from segexp.records.formats import DataRecord
from segexp.specs.data import DataSpec, Plan
from segexp.volumes.formats import FORMATS
from segexp.volumes.volume import Volume

READERS: dict[str, type[Reader]] = {
    "phantom": Phantom,
    "acdc": Acdc,
    "synapse": Synapse,
    "folder": Folder,
}
_ONLY_FOR = {
    "class_order": "synapse",
    "patient_pattern": "folder",
    "modality": "folder",
    "images": "folder",
    "options": None,
}


@dataclass(frozen=True)
class Dataset:
    reader: Reader
    description: Description
    surveys: dict[Case, Survey]
    unreadable: tuple[Case, ...] = ()
    recorded_split: Split | None = None
    recorded_plan: Plan | None = None

    @property
    def spec(self) -> DataSpec:
        return self.reader.spec

    @property
    def name(self) -> str:
        return self.description.name

    @cached_property
    def plan(self) -> Plan:
        """Validation labels have no say in it, and test cases none at all."""
        if self.recorded_plan:
            return self.recorded_plan
        test = set(self.split.patients["test"]) - set(self.split.patients["train"])
        scans = [survey for case, survey in self.surveys.items() if case.patient not in test]
        return make_plan(self.spec, self.description, scans, self.labels_of("train"))

    @cached_property
    def split(self) -> Split:
        if self.recorded_split:
            return self.recorded_split
        scans = {case: survey.image_digest for case, survey in self.surveys.items()}
        scans |= {case: case.name for case in self.unreadable}
        labels = {case: survey.labels.keys() for case, survey in self.surveys.items()}
        return make_split(self.spec, self.description, scans, labels)

    @property
    def batch_size(self) -> int:
        return self.spec.batch_size or default_batch_size(self.plan)

    @property
    def default_steps(self) -> int:
        return default_steps(self.plan, self.description)

    @property
    def patches_per_epoch(self) -> int:
        """As many as hold each training slice once."""
        return math.ceil(self.slice_count("train") / self.plan.patch[0])

    @property
    def is_pictures(self) -> bool:
        return all(not s.spacing_mm and 1 in s.shape for s in self.surveys.values())

    @property
    def notes(self) -> list[str]:
        """How files were interpreted, what was left out, and what could not be checked."""
        remarked = defaultdict(list)
        for case, survey in self.surveys.items():
            for remark in survey.remarks:
                remarked[remark].append(case.name)
        remarks = [
            f"{remark} This concerns {listing(names)}." for remark, names in remarked.items()
        ]
        return [*self.description.notes, *remarks]

    def read(self, case: Case) -> tuple[Volume, Volume]:
        """The image and its labels. They are what the survey's hashes say, or else refused."""
        image, label = self.reader.read(case)
        survey = self.surveys[case]
        if stamp_of(self.reader, case) != survey.stamp and not is_as_surveyed(image, label, survey):
            raise UserError(
                f"{case.label} or its image changed during the run. Repeat the command to go on "
                "with the files as they are now."
            )
        return self.description.with_axes(image), self.description.with_axes(label)

    def split_as(self, record: DataRecord) -> Dataset:
        """With the sides that a run had, if its patients are here: folds move with the labels."""
        present = {case.patient for case in self.surveys}
        if not all(present.issuperset(patients) for patients in record.patients.values()):
            return self
        patients = record.patients | {
            "test": record.patients["test"] or self.split.patients["test"]
        }
        return replace(self, recorded_split=replace(self.split, patients=patients))

    def planned_as(self, plan: Plan) -> Dataset:
        """As a run that trained on it saw it, which may not be how it would be planned today."""
        return replace(self, recorded_plan=plan)

    def labels_of(self, split: str) -> TrainingLabels:
        return TrainingLabels({case: self.surveys[case] for case in self.cases(split)}, self.read)

    def identities(self, case: Case) -> set[str]:
        """Hashes by which a scan is known again: of its content, and of a public patient's name,
        which also holds for a converted copy."""
        cohort = self.description.cohort
        named = {digest(cohort, case.patient)} if cohort else set()
        return {self.surveys[case].image_digest, *named}

    def training_identities(self) -> set[str]:
        """What weights carry, so that their patients are known again without any names."""
        return {identity for case in self.cases("train") for identity in self.identities(case)}

    def cases(self, split: str) -> list[Case]:
        """The cases of `train`, `val`, `test`, or `all`."""
        if split == "all":
            return list(self.surveys)
        patients = set(self.split.patients[split])
        return [case for case in self.surveys if case.patient in patients]

    def holds_out(self, split: str) -> bool:
        """Whether scores on this split stand as those of unseen patients."""
        only_a_guide = self.split.name == "overfit" or self.spec.inner_split
        return split == "test" or (split == "val" and not only_a_guide)

    def slice_count(self, split: str) -> int:
        """On the plan's grid."""
        return sum(_slice_count(case, self.surveys[case], self.plan) for case in self.cases(split))

    def slice_gap_mm(self, case: Case) -> float | None:
        spacing_mm = self.surveys[case].sliced(self.plan.slice_axis)[1]
        return spacing_mm[0] if spacing_mm else None

    def require(self, split: str) -> None:
        if split == "test" and self.split.absent_test:
            raise UserError(
                f"The {self.split.name} split tests on patients that the dataset lacks: "
                f"{listing(self.split.absent_test)}."
            )
        if not self.cases(split):
            raise UserError(f"The {self.split.name} split has no {split} patients in this dataset.")

    def content_digest(self, split: str) -> str:
        surveys = (self.surveys[case] for case in self.cases(split))
        return digest([(survey.image_digest, survey.label_digest) for survey in surveys])

    def truth_digest(self, split: str) -> str:
        return digest([(case.name, self.surveys[case].label_digest) for case in self.cases(split)])

    def record(self) -> DataRecord:
        return DataRecord(
            name=self.name,
            synthetic=self.plan.synthetic,
            split=self.split.name,
            classes=self.plan.scored_names,
            patients=self.split.patients,
            truth_digests={split: self.truth_digest(split) for split in ("val", "test")},
        )


def inspect_dataset(spec: DataSpec) -> tuple[Dataset, Split | None, Plan | None]:
    """Read every case, and go as far as the problems allow. They are in `reader.problems`."""
    for option, owner in _ONLY_FOR.items():
        if spec.name in READERS and spec.name != owner and getattr(spec, option):
            raise UserError(f"data.{option} has no effect on data={spec.name}.")
    dataset = _surveyed(find_class(spec.name, READERS, Reader)(spec))
    reader, split, plan = dataset.reader, None, None
    channels_agree = _check_channels(dataset)
    headers_agree = _check_headers(dataset)
    _check_cases(dataset)
    with reader.noting_problems():
        split = dataset.split
    if channels_agree and headers_agree:
        with reader.noting_problems():
            if split and dataset.cases("train"):
                plan = dataset.plan
            else:  # only to find the other problems
                scans = list(dataset.surveys.values())
                plan = make_plan(spec, dataset.description, scans, dataset.labels_of("all"))
            _check_against_plan(dataset, plan)
    return dataset, split, plan


def open_dataset(spec: DataSpec) -> Dataset:
    """A dataset that is fit to train on, or an error that lists all its problems."""
    dataset, _, _ = inspect_dataset(spec)
    if dataset.reader.problems:
        raise Problems(dataset.reader.problems)
    return dataset


def _surveyed(reader: Reader) -> Dataset:
    cache_folder()  # so that a cache that cannot be used is one problem, not one for each case
    cases: list[Case] = []
    with reader.noting_problems():
        cases = sorted(reader.find_cases(), key=lambda case: case.name)
    reader.declared_labels()  # a fault in them, too, is one problem

    def attempt(case: Case) -> Survey | UserError:
        try:
            return survey_case(reader, case)
        except CacheError:
            raise
        except UserError as error:
            return error

    outcomes = dict(zip(cases, in_threads(attempt, cases), strict=True))
    errors = {case: error for case, error in outcomes.items() if isinstance(error, UserError)}
    reader.problems += map(str, errors.values())
    surveys = {case: survey for case, survey in outcomes.items() if isinstance(survey, Survey)}
    if not surveys:
        raise Problems(
            reader.problems
            or [f"No labelled scans in {reader.root}. segexp reads {FORMATS} files."]
        )
    reader.review(surveys)
    return Dataset(reader, reader.describe(surveys), surveys, tuple(errors))


def _check_against_plan(dataset: Dataset, plan: Plan) -> None:
    for channel, intensity in enumerate(plan.intensity):
        dataset.reader.problems += scans_outside_the_window(dataset.surveys, channel, intensity)
    for case, survey in dataset.surveys.items():
        shape, spacing_mm = survey.sliced(plan.slice_axis)
        with dataset.reader.noting_problems():
            resampled_size(case.images[0], shape[1:], spacing_mm and spacing_mm[1:], plan)
            _slice_count(case, survey, plan)


def _slice_count(case: Case, survey: Survey, plan: Plan) -> int:
    shape, spacing_mm = survey.sliced(plan.slice_axis)
    return resampled_slices(case.images[0], shape[0], spacing_mm[0] if spacing_mm else None, plan)


def _check_headers(dataset: Dataset) -> bool:
    bare = [case for case, survey in dataset.surveys.items() if survey.spacing_mm is None]
    if 0 < len(bare) < len(dataset.surveys):
        dataset.reader.problems.append(f"{bare[0].images[0]} holds no spacing, but other scans do.")
        return False
    return True


def _check_channels(dataset: Dataset) -> bool:
    reader, surveys = dataset.reader, dataset.surveys
    counts = {case: len(survey.ranges) for case, survey in surveys.items()}
    wanted = len(dataset.description.modalities) or Counter(counts.values()).most_common(1)[0][0]
    reader.problems += [
        f"{case.images[0]} has {count} channels; the dataset has {wanted}."
        for case, count in counts.items()
        if count != wanted
    ]
    return set(counts.values()) == {wanted}


def _check_cases(dataset: Dataset) -> None:
    reader, surveys, declared = dataset.reader, dataset.surveys, dataset.description.labels.classes
    named: dict[str, Case] = {}
    for case, survey in surveys.items():
        if named.setdefault(case.name, case) != case:
            reader.problems.append(f"{named[case.name].label} and {case.label} share a case name.")
        if survey.labels and all(low == high for low, high in survey.ranges):
            reader.problems.append(f"{case.images[0]} is blank, but has labelled structures.")
        if declared and (undeclared := [str(i) for i in survey.labels if i not in declared]):
            reader.problems.append(
                f"{case.label} holds the undeclared label value {listing(undeclared)}. "
                f"The dataset's ids are {listing([str(i) for i in (0, *declared)], most=20)}."
            )
