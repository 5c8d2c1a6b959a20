"""nnU-Net raw and Decathlon datasets, and plain `images/` and `labels/` folders."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from segexp.data.readers.base import Case, Reader
from segexp.data.scans import list_volumes
from segexp.errors import UserError
from segexp.files import read_json


class Folder(Reader):
    def find_cases(self) -> list[Case]:
        entries = {path.name.lower(): path for path in self.root.iterdir()}
        if "dataset.json" in entries:
            self._read_description(entries["dataset.json"])
        suffix = next((s for s in ("tr", "") if {f"images{s}", f"labels{s}"} <= set(entries)), None)
        if suffix is None:
            raise UserError(f"{self.root} needs images/ and labels/, or imagesTr/ and labelsTr/.")
        cases = self._pair(entries[f"images{suffix}"], entries[f"labels{suffix}"], held_out=False)
        if {"imagests", "labelsts"} <= set(entries):
            cases += self._pair(entries["imagests"], entries["labelsts"], held_out=True)
        return cases

    def _pair(self, image_folder: Path, label_folder: Path, held_out: bool) -> list[Case]:
        labels = list_volumes(label_folder, self.problems)
        images: dict[str, list[Path]] = defaultdict(list)
        for name, path in list_volumes(image_folder, self.problems).items():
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
        if match is None:
            self.problems.append(f"{path} does not match data.patient_pattern={pattern}.")
            return name
        return match[1] if match.lastindex else match[0]

    def _read_description(self, path: Path) -> None:
        try:
            fields = {key.strip().lower(): value for key, value in read_json(path).items()}
            channels = fields.get("channel_names") or fields.get("modality") or {}
            self.modalities = [
                channels[i].strip().lower() for i in sorted(channels, key=int)
            ] or None
            names = [_label_entry(path, *entry) for entry in fields["labels"].items()]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} is not an nnU-Net or Decathlon description: it needs 'labels' with a "
                "whole-number id for each name, and channels numbered from 0."
            ) from error
        self.label_names = {label: name for label, name in sorted(names) if label != 0}
        if len(set(self.label_names.values())) < sum(label != 0 for label, _ in names):
            raise UserError(f"{path} uses a label's name or id twice.")


def _label_entry(path: Path, key: str, value: Any) -> tuple[int, str]:
    if isinstance(value, list) or key == "ignore":
        raise UserError(
            f"{path}: label '{key}' is one of nnU-Net's region or ignore labels, which segexp "
            "does not train on. Give every name one id."
        )
    # Decathlon maps ids to names, and nnU-Net names to ids.
    by_id = key.strip().isdecimal() and isinstance(value, str)
    return (int(key), value.strip()) if by_id else (int(value), key.strip())
