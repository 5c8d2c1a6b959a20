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
from segexp.data.scans import in_threads
from segexp.data.splits import Split, listing, make_split
from segexp.data.survey import Survey, survey_case
from segexp.errors import UserError
from segexp.files import digest
from segexp.plugins import find_class
from segexp.runs import DataRecord
from segexp.specs.data import DataSpec, Plan
from segexp.volume import PLANES, plane_of

READERS: dict[str, type[Reader]] = {
    "phantom": Phantom,
    "acdc": Acdc,
    "synapse": Synapse,
    "folder": Folder,
}
_ONLY_FOR = {"class_order": "synapse", "patient_pattern": "folder", "modality": "folder"}


@dataclass(frozen=True)
class Dataset:
    reader: Reader
    surveys: dict[Case, Survey]

    @cached_property
    def plan(self) -> Plan:
        """The same for every fold, so that they share a cache; test cases have no say in it."""
        test = set(self.split.patients["test"]) - set(self.split.patients["train"])
        return make_plan(self.reader, [s for c, s in self.surveys.items() if c.patient not in test])

    @cached_property
    def split(self) -> Split:
        return make_split(self.reader, {c: s.image_digest for c, s in self.surveys.items()})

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
        surveys = [self.surveys[case] for case in self.cases(split)]
        planes = [plane_of(s.shape, s.spacing_mm, self.plan.slice_axis) for s in surveys]
        return sum(s.shape[list(PLANES).index(p)] for s, p in zip(surveys, planes, strict=True))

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


def inspect_dataset(spec: DataSpec) -> Dataset:
    """Read every case. What is wrong is in `reader.problems`; readable cases are kept."""
    for option, owner in _ONLY_FOR.items():
        if spec.name in READERS and spec.name != owner and getattr(spec, option):
            raise UserError(f"data.{option} has no effect on data={spec.name}.")
    reader = find_class(spec.name, READERS, Reader)(spec)
    cases = sorted(reader.find_cases(), key=lambda case: case.name)
    if not cases and not reader.problems:
        raise UserError(f"No labelled scans in {reader.root}.")

    def attempt(case: Case) -> Survey | UserError:
        try:
            return survey_case(reader, case)
        except UserError as error:
            return error

    outcomes = dict(zip(cases, in_threads(attempt, cases), strict=True))
    reader.problems += [str(error) for error in outcomes.values() if isinstance(error, UserError)]
    surveys = {case: survey for case, survey in outcomes.items() if isinstance(survey, Survey)}
    if surveys:
        _check_consistency(reader, surveys)
        reader.review(surveys)
    return Dataset(reader, surveys)


def open_dataset(spec: DataSpec) -> Dataset:
    dataset = inspect_dataset(spec)
    refuse_problems(dataset.reader.problems)
    return dataset


def refuse_problems(problems: list[str]) -> None:
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        raise UserError("\n- ".join([f"{len(problems)} problems:", *problems]))


def _check_consistency(reader: Reader, surveys: dict[Case, Survey]) -> None:
    usual_channels = Counter(len(s.ranges) for s in surveys.values()).most_common(1)[0][0]
    channels = len(reader.modalities or ()) or usual_channels
    named: dict[str, Case] = {}
    for case, survey in surveys.items():
        if named.setdefault(case.name, case) != case:
            reader.problems.append(f"{named[case.name].label} and {case.label} share a case name.")
        if len(survey.ranges) != channels:
            reader.problems.append(
                f"{case.images[0]} has {len(survey.ranges)} channels; the dataset has {channels}."
            )
        declared = reader.label_names
        if declared and (undeclared := [str(i) for i in survey.labels if i not in declared]):
            reader.problems.append(
                f"{case.label} holds the undeclared label value {listing(undeclared)}. "
                f"The dataset's ids are {listing([str(i) for i in (0, *declared)], most=20)}."
            )
