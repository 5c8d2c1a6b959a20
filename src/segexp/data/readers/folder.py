"""nnU-Net raw and Decathlon datasets, and plain `images/` and `labels/` folders."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import TypeAdapter

from segexp.data.readers.base import Case, Reader, keyword
from segexp.data.scans import MAX_LABEL_ID, list_volumes
from segexp.data.survey import Survey
from segexp.errors import UserError
from segexp.typed_files import read_json

_LABEL_SUFFIX = re.compile(r"[_-](gt|seg|mask|label)$", re.IGNORECASE)


class Folder(Reader):
    def find_cases(self) -> list[Case]:
        entries = {path.name.lower(): path for path in self.root.iterdir()}
        if "dataset.json" in entries:
            with self.noting_problems():
                self._read_description(entries["dataset.json"])
        suffix = next((s for s in ("tr", "") if {f"images{s}", f"labels{s}"} <= set(entries)), None)
        if suffix is None:
            raise UserError(f"{self.root} needs images/ and labels/, or imagesTr/ and labelsTr/.")
        cases = self._pair(entries[f"images{suffix}"], entries[f"labels{suffix}"], held_out=False)
        if {"imagests", "labelsts"} <= set(entries):
            cases += self._pair(entries["imagests"], entries["labelsts"], held_out=True)
        return cases

    def review(self, surveys: Mapping[Case, Survey]) -> None:
        headerless = [case for case, survey in surveys.items() if survey.spacing_mm is None]
        self.plan_facts["oriented"] = not headerless
        if 0 < len(headerless) < len(surveys):
            self.problems.append(f"{headerless[0].images[0]} holds no spacing, but other scans do.")
        if median(survey.ranges[0][0] for survey in surveys.values()) < -500:
            for case, survey in surveys.items():
                low, high = survey.ranges[0]
                if low >= 0 or high - low < 50:
                    self.problems.append(
                        f"{case.images[0]} runs from {low:g} to {high:g}, but the other scans are "
                        "in Hounsfield units."
                    )

    def _pair(self, image_folder: Path, label_folder: Path, held_out: bool) -> list[Case]:
        image_files = list_volumes(image_folder, self.problems)
        labels = list_volumes(label_folder, self.problems)
        for name in list(labels):
            bare = _LABEL_SUFFIX.sub("", name)
            if name not in image_files and bare in image_files and bare not in labels:
                labels[bare] = labels.pop(name)
        images: dict[str, list[Path]] = defaultdict(list)
        for name, path in image_files.items():
            # nnU-Net keeps each channel in a file of its own: CASE_0000, CASE_0001, ...
            case = name if name in labels else re.sub(r"_\d{4}$", "", name)
            if case not in labels:
                self.problems.append(f"{path} has no label map of its name in {label_folder}.")
            elif case != name and int(name[-4:]) != len(images[case]):
                self.problems.append(f"{path} lacks the channel before it, or has a twin.")
            else:
                images[case].append(path)
        cases = []
        for name, label in labels.items():
            if not images[name]:
                self.problems.append(f"{label} has no image of its name in {image_folder}.")
            else:
                cases.append(
                    Case(name, self._patient(label, name), tuple(images[name]), label, held_out)
                )
        return cases

    def _patient(self, path: Path, name: str) -> str:
        pattern = self.spec.patient_pattern
        if pattern is None:
            # ACDC converted for nnU-Net is common, and its two frames are one patient's.
            return re.sub(r"_frame\d+$", "", name)
        try:
            match = re.search(pattern, name)
        except re.error as error:
            raise UserError(f"data.patient_pattern is not a regular expression: {error}.") from None
        patient = match and match[1 if match.re.groups else 0]
        if not patient:
            self.problems.append(f"{path} does not match data.patient_pattern={pattern}.")
        return patient or name

    def _read_description(self, path: Path) -> None:
        try:
            fields = {key.strip().lower(): value for key, value in read_json(path).items()}
            channels = fields.get("channel_names") or fields.get("modality") or {}
            self.modalities = [keyword(channels[i]) for i in sorted(channels, key=int)] or None
            names = [_label_entry(path, *entry) for entry in fields["labels"].items()]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} is not an nnU-Net or Decathlon description: it needs 'labels' with a "
                "whole-number id for each name, and channels numbered from 0."
            ) from error
        foreground = {label: name for label, name in sorted(names) if label != 0}
        if len({name.lower() for name in foreground.values()}) < sum(i != 0 for i, _ in names):
            raise UserError(f"{path} uses a label's name or id twice.")
        self.label_names = foreground


def _label_entry(path: Path, key: str, value: Any) -> tuple[int, str]:
    if isinstance(value, list) or key == "ignore":
        raise UserError(
            f"{path}: label '{key}' is one of nnU-Net's region or ignore labels, which segexp "
            "does not train on. Give every name one id."
        )
    # Decathlon maps ids to names, and nnU-Net names to ids.
    by_id = key.strip().isdecimal() and isinstance(value, str)
    label, name = (int(key), value) if by_id else (TypeAdapter(int).validate_python(value), key)
    if not (0 <= label <= MAX_LABEL_ID and name.strip()):
        raise UserError(f"{path}: label '{key}' needs a name, and an id from 0 to {MAX_LABEL_ID}.")
    return label, name.strip()
