"""Any folder of images and labels: nnU-Net's, the Decathlon's, pictures, or a DICOM export."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pydantic import BaseModel

from segexp.data.conventions import layouts, names
from segexp.data.conventions.dataset_json import DatasetJson, read_dataset_json
from segexp.data.conventions.edges import WHITE
from segexp.data.conventions.legend import Legend, grey_segments, make_legend
from segexp.data.conventions.masks import check_binary_conventions
from segexp.data.readers.base import Case, Reader
from segexp.data.scans import file_stamps, in_threads, read_image, read_labels
from segexp.data.survey import Survey, data_code_digest, remembered
from segexp.errors import UserError
from segexp.files import digest
from segexp.volumes import pictures
from segexp.volumes.formats import is_picture, may_name_segments, volume_name
from segexp.volumes.volume import Segments, Volume


class _Contents(BaseModel):
    """What a case's label values stand for."""

    segments: dict[int, Segments] = {}
    greys: dict[int, Segments] = {}  # of a mask without colours


class Folder(Reader):
    legend = Legend()
    picture_channels = 1  # grey and RGB pictures are all read as one or the other
    _unnamed: Sequence[Case] = ()  # their label files hold bare numbers

    def find_cases(self) -> list[Case]:
        spec, root, declared = self.spec, self.root, DatasetJson()
        with self.noting_problems():
            declared = read_dataset_json(root)
        if spec.images and spec.labels:
            found = layouts.by_patterns(root, spec.images, spec.labels, self.problems)
        else:
            found = layouts.by_layout(root, declared.file_ending, self.problems)
        patients = self._patients(found)
        phases = names.phases_of(patients)
        cases = [
            Case(
                one.name,
                patients[one.name],
                one.image.files,
                one.labels[0],
                held_out=one.is_held_out(root),
                phase=phases.get(one.name),
                more_labels=one.labels[1:],
            )
            for one in found
        ]
        with self.noting_problems():
            self.legend = self._legend(cases, declared)
        self.name = declared.name or root.resolve().name
        self.modalities = declared.channels or None
        self.label_names = self.legend.names or declared.label_names or None
        self.regions = declared.regions or self.legend.regions
        self.ignore_label = declared.ignore_label
        self.picture_channels = _picture_channels(cases, len(declared.channels))
        return cases

    def reading_key(self) -> object:
        return self.legend, self.picture_channels

    def read(self, case: Case) -> tuple[Volume, Volume]:
        image = read_image(case.images, picture_channels=self.picture_channels)
        labels = read_labels(
            case.label, like=image, more=case.more_labels, segments=self.legend.segments
        )
        return image, self.legend.applied(labels)

    def review(self, surveys: Mapping[Case, Survey]) -> None:
        numbered = [case for case in self._unnamed if case in surveys and surveys[case].labels]
        if numbered and self.legend.is_arbitrary:
            self.problems.append(
                f"{numbered[0].label} numbers its classes, and other label files name them. Give "
                "each name its id in dataset.json."
            )
        if not (self.label_names or self.regions or self.spec.ignore_label):
            with self.noting_problems():
                check_binary_conventions({c.label: survey.labels for c, survey in surveys.items()})

    def _patients(self, found: Sequence[layouts.Labelled]) -> dict[str, str]:
        if self.spec.patient_pattern is not None:
            return {one.name: self._matched_patient(one) for one in found}
        patients = names.patients_of({one.name: one.labels[0] for one in found})
        # A DICOM header joins scans whose names do not. It never gives the patient's name.
        first_named: dict[str, str] = {}
        for one in found:
            if identity := one.image.dicom and one.image.dicom.first.patient:
                own = patients[one.name]
                if (first := first_named.setdefault(identity, one.name)) != one.name:
                    patients |= {name: patients[first] for name, p in patients.items() if p == own}
        if len(first_named) == len(set(patients.values())) == 1 < len(found):
            self.notes.append(
                "By their DICOM headers, all scans show one patient. If an anonymiser did that, "
                "say who is who with data.patient_pattern."
            )
        return patients

    def _matched_patient(self, case: layouts.Labelled) -> str:
        pattern = str(self.spec.patient_pattern)
        try:
            match = re.search(pattern, case.name)
        except re.error as error:
            raise UserError(f"data.patient_pattern is not a regular expression: {error}.") from None
        patient = match and match[1 if match.re.groups else 0]
        if not patient:
            self.problems.append(f"{case.labels[0]} does not match data.patient_pattern={pattern}.")
        return patient or case.name

    def _legend(self, cases: Sequence[Case], declared: DatasetJson) -> Legend:
        if declared.regions:
            return Legend()
        classes = () if self.spec.classes == "all" else self.spec.classes or ()
        chosen = () if any(map(str.isdecimal, classes)) else classes
        wanted = [*chosen, *declared.aliases] if chosen else None
        found = in_threads(lambda case: self._contents(case, wanted), cases)
        contents = dict(zip(cases, found, strict=True))
        files = {case.label: one.segments for case, one in contents.items()}
        if any(is_picture(path) and segments for path, segments in files.items()):
            files = {case.label: one.segments or one.greys for case, one in contents.items()}
        self._unnamed = [case for case in cases if not files[case.label]]
        labels = dict(declared.label_names)
        if declared.ignore_label:
            labels[declared.ignore_label] = "ignore"
        legend = make_legend(files, labels, chosen, declared.aliases)
        if list(labels) in ([1], [WHITE]) and not self.spec.ignore_label:
            return replace(legend, only_class=next(iter(labels)))
        return legend

    def _contents(self, case: Case, wanted: Sequence[str] | None) -> _Contents:
        """Remembered until the files change. Their faults are reported when they are surveyed."""
        files = (case.label, *case.more_labels)

        def look() -> _Contents:
            needs_grid = case.more_labels or not volume_name(case.label)
            like = read_image(case.images) if needs_grid else None
            read = partial(read_labels, case.label, like=like, more=case.more_labels)
            # All segments are of use in a message, but an unwanted one's faults must not matter.
            try:
                labels = read()
            except UserError:
                labels = read(segments=wanted)
            greys = grey_segments(labels) if is_picture(case.label) else {}
            return _Contents(segments=dict(labels.segments), greys=greys)

        with suppress(UserError):
            if any(map(may_name_segments, files)):
                stamps = file_stamps([*case.images, *files])
                return remembered(
                    digest("contents", stamps, wanted, data_code_digest(self)), _Contents, look
                )
        return _Contents()


def _picture_channels(cases: Sequence[Case], declared: int) -> int:
    """As declared, or three if any picture is stored in colour. A file per channel is grey."""
    files = [case.images[0] for case in cases if len(case.images) == 1]
    if declared:
        return declared if files else 1
    return 3 if any(map(pictures.has_colour, filter(is_picture, files))) else 1
