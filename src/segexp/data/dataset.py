"""A dataset that has been found, checked, planned and split."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from segexp.data.planning import default_batch_size, make_plan
from segexp.data.readers.acdc import Acdc
from segexp.data.readers.base import Case, Reader
from segexp.data.readers.folder import Folder
from segexp.data.readers.phantom import Phantom
from segexp.data.readers.synapse import Synapse
from segexp.data.scans import in_threads, resampled_size
from segexp.data.splits import Split, listing, make_split
from segexp.data.survey import Survey, cache_folder, survey_case
from segexp.errors import Problems, UserError
from segexp.files import digest
from segexp.plugins import find_class
from segexp.records.formats import DataRecord
from segexp.specs.data import DataSpec, Plan

READERS: dict[str, type[Reader]] = {
    "phantom": Phantom,
    "acdc": Acdc,
    "synapse": Synapse,
    "folder": Folder,
}
_FORMATS = "segexp reads NIfTI (.nii, .nii.gz), HDF5 (.h5) and .npz files."
_ONLY_FOR = {
    "class_order": "synapse",
    "patient_pattern": "folder",
    "modality": "folder",
    "options": None,
}


@dataclass(frozen=True)
class Dataset:
    reader: Reader
    surveys: dict[Case, Survey]
    unreadable: tuple[Case, ...] = ()

    @cached_property
    def plan(self) -> Plan:
        """The same for every fold, so that they share a cache; test cases have no say in it."""
        test = set(self.split.patients["test"]) - set(self.split.patients["train"])
        return make_plan(self.reader, [s for c, s in self.surveys.items() if c.patient not in test])

    @cached_property
    def split(self) -> Split:
        scans = {case: survey.image_digest for case, survey in self.surveys.items()}
        return make_split(self.reader, scans | {case: case.name for case in self.unreadable})

    @property
    def batch_size(self) -> int:
        return self.reader.spec.batch_size or default_batch_size(self.plan)

    def cases(self, split: str) -> list[Case]:
        """The cases of `train`, `val`, `test`, or `all`."""
        if split == "all":
            return list(self.surveys)
        patients = set(self.split.patients[split])
        return [case for case in self.surveys if case.patient in patients]

    def slice_count(self, split: str) -> int:
        shapes = (self.surveys[case].sliced(self.plan.slice_axis)[0] for case in self.cases(split))
        return sum(shape[0] for shape in shapes)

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

    def record(self) -> DataRecord:
        return DataRecord(
            name=self.plan.dataset,
            synthetic=self.plan.synthetic,
            split=self.split.name,
            classes=self.plan.class_names,
            patients=self.split.patients,
            truth_digests={
                split: digest([(c.name, self.surveys[c].label_digest) for c in self.cases(split)])
                for split in ("val", "test")
            },
        )


def inspect_dataset(spec: DataSpec) -> tuple[Dataset, Split | None, Plan | None]:
    """Read every case, and go as far as the problems allow. They are in `reader.problems`."""
    for option, owner in _ONLY_FOR.items():
        if spec.name in READERS and spec.name != owner and getattr(spec, option):
            raise UserError(f"data.{option} has no effect on data={spec.name}.")
    dataset = _surveyed(find_class(spec.name, READERS, Reader)(spec))
    reader, split, plan = dataset.reader, None, None
    channels_agree = _check_channels(reader, dataset.surveys)
    _check_cases(reader, dataset.surveys)
    reader.review(dataset.surveys)
    with reader.noting_problems():
        split = dataset.split
    if channels_agree:
        with reader.noting_problems():
            everything = list(dataset.surveys.values())
            plan = (
                dataset.plan if split and dataset.cases("train") else make_plan(reader, everything)
            )
            _check_grids(dataset, plan)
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

    def attempt(case: Case) -> Survey | UserError:
        try:
            return survey_case(reader, case)
        except UserError as error:
            return error

    outcomes = dict(zip(cases, in_threads(attempt, cases), strict=True))
    errors = {case: error for case, error in outcomes.items() if isinstance(error, UserError)}
    reader.problems += map(str, errors.values())
    surveys = {case: survey for case, survey in outcomes.items() if isinstance(survey, Survey)}
    if not surveys:
        raise Problems(reader.problems or [f"No labelled scans in {reader.root}. {_FORMATS}"])
    return Dataset(reader, surveys, tuple(errors))


def _check_grids(dataset: Dataset, plan: Plan) -> None:
    for case, survey in dataset.surveys.items():
        shape, spacing_mm = survey.sliced(plan.slice_axis)
        with dataset.reader.noting_problems():
            resampled_size(case.images[0], shape[1:], spacing_mm and spacing_mm[1:], plan)


def _check_channels(reader: Reader, surveys: dict[Case, Survey]) -> bool:
    counts = {case: len(survey.ranges) for case, survey in surveys.items()}
    wanted = len(reader.modalities or ()) or Counter(counts.values()).most_common(1)[0][0]
    reader.problems += [
        f"{case.images[0]} has {count} channels; the dataset has {wanted}."
        for case, count in counts.items()
        if count != wanted
    ]
    return set(counts.values()) == {wanted}


def _check_cases(reader: Reader, surveys: dict[Case, Survey]) -> None:
    named: dict[str, Case] = {}
    for case, survey in surveys.items():
        if named.setdefault(case.name, case) != case:
            reader.problems.append(f"{named[case.name].label} and {case.label} share a case name.")
        if survey.labels and all(low == high for low, high in survey.ranges):
            reader.problems.append(f"{case.images[0]} is blank, but has labelled structures.")
        declared = reader.label_names
        if declared and (undeclared := [str(i) for i in survey.labels if i not in declared]):
            reader.problems.append(
                f"{case.label} holds the undeclared label value {listing(undeclared)}. "
                f"The dataset's ids are {listing([str(i) for i in (0, *declared)], most=20)}."
            )
