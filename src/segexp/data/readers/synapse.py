"""Synapse (BTCV): the raw download, and TransUNet's preprocessed `train_npz` and `test_vol_h5`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from segexp.data.intensity import unwindowed
from segexp.data.readers.abdomen import (
    CLASS_ORDERS,
    RAW_NAMES,
    infer_axes,
    misnamed_organs,
    unchecked,
)
from segexp.data.readers.base import Case, Description, NamedSplit, Reader, find_folder
from segexp.data.scans import list_volumes, read_image, read_labels
from segexp.data.survey import Survey
from segexp.errors import UserError, unknown_name
from segexp.volumes.volume import Volume

WINDOW_HU = (-125, 275)
_TRAIN = (5, 6, 7, 9, 10, 21, 23, 24, 26, 27, 28, 30, 31, 33, 34, 37, 39, 40)
_TEST = (1, 2, 3, 4, 8, 22, 25, 29, 32, 35, 36, 38)


def _case_name(number: int | str) -> str:
    return f"case{int(number):04d}"


TRANSUNET_SPLIT = NamedSplit([_case_name(n) for n in _TRAIN], test=[_case_name(n) for n in _TEST])
NAMED_SPLITS = {"transunet": TRANSUNET_SPLIT}


class Synapse(Reader):
    cohort = "synapse"
    default_classes: Sequence[str] = CLASS_ORDERS["transunet"]
    modalities = ("ct",)
    slice_axis = "axial"
    window_hu = WINDOW_HU
    named_splits = NAMED_SPLITS
    default_split = "transunet"

    def find_cases(self) -> list[Case]:
        nestings = ("", "Training/", "RawData/Training/", "Abdomen/RawData/Training/")
        if images := find_folder(self.root, *(f"{nesting}img" for nesting in nestings)):
            return self._raw_cases(images)
        if slices := find_folder(
            self.root, "train_npz", "Synapse/train_npz", "data/Synapse/train_npz"
        ):
            return self._preprocessed_cases(slices)
        raise UserError(
            f"No Synapse data in {self.root}. Expected RawData/Training/img and label, or "
            "train_npz and test_vol_h5."
        )

    def read(self, case: Case) -> tuple[Volume, Volume]:
        in_slices = case.label.suffix.lower() == ".npz"
        image, labels = self._read_slices(case) if in_slices else super().read(case)
        return unwindowed(image, WINDOW_HU) if self.headerless_windowed else image, labels

    def _read_slices(self, case: Case) -> tuple[Volume, Volume]:
        images = [read_image([path], self.headerless_axes) for path in case.images]
        labels = [read_labels(path, self.headerless_axes) for path in case.images]
        for volume in images + labels:
            if volume.shape != (1, *images[0].shape[1:]):
                raise UserError(
                    f"{volume.source.path} holds an array of shape {volume.source.shape}, but "
                    f"{case.images[0].name}'s image is {images[0].source.shape}."
                )
        return _stacked(images), _stacked(labels)

    def review(self, surveys: Mapping[Case, Survey]) -> None:
        preprocessed = self.headerless_windowed
        for case, survey in surveys.items():
            low, high = np.subtract(survey.ranges[0], WINDOW_HU[0]) / np.ptp(WINDOW_HU)
            if preprocessed and (low < -0.01 or high > 1.01):
                self.problems.append(
                    f"{case.images[0]} runs from {low:g} to {high:g}, but preprocessed files lie "
                    "in [0, 1]."
                )
        names, measured = self.label_names or {}, list(surveys.values())
        self.notes += unchecked(names, measured)
        if fault := misnamed_organs(names, measured):
            naming = "this data.class_order" if preprocessed else "BTCV's raw ids"
            self.problems.append(f"{self.root} cannot be labelled in {naming}: {fault}")

    def describe(self, surveys: Mapping[Case, Survey]) -> Description:
        description = super().describe(surveys)
        if not self.headerless_windowed:
            return description
        axes = infer_axes(self.label_names or {}, list(surveys.values()))
        if axes is None:
            return description
        note = f"By the organs' places, slices, rows and columns run towards {axes}."
        notes = (*description.notes, note)
        return replace(description, headerless_axes=axes, oriented=True, notes=notes)

    def _raw_cases(self, image_folder: Path) -> list[Case]:
        if self.spec.class_order not in (None, "transunet", "raw"):
            raise UserError("data.class_order has no effect on raw files, whose ids are fixed.")
        self.label_names = RAW_NAMES
        label_folder = image_folder.with_name("label")
        if not label_folder.is_dir():
            raise UserError(f"{image_folder} has no label folder beside it.")
        images = self._numbered(image_folder, r"img(\d+)")
        labels = self._numbered(label_folder, r"label(\d+)")
        for name in sorted(images.keys() ^ labels.keys()):
            other = label_folder if name in images else image_folder
            self.problems.append(f"{(images | labels)[name]} has no partner in {other}.")
        return [
            Case(name, name, (images[name],), labels[name]) for name in images if name in labels
        ]

    def _preprocessed_cases(self, slice_folder: Path) -> list[Case]:
        if self.spec.window_hu not in (None, WINDOW_HU):
            raise UserError("data.window_hu cannot apply: these files are already windowed.")
        order = self.spec.class_order or "transunet"
        names = CLASS_ORDERS[order] if isinstance(order, str) else order
        for name in names:
            if name not in RAW_NAMES.values():
                raise unknown_name("organ", name, RAW_NAMES.values())
        if len(set(names)) < len(names):
            raise UserError("data.class_order names an organ twice.")
        self.label_names = dict(enumerate(names, start=1))
        self.default_classes = [name for name in CLASS_ORDERS["transunet"] if name in names]
        self.headerless_windowed = True

        slices: dict[str, dict[int, Path]] = defaultdict(dict)
        for name, path in list_volumes(slice_folder, self.problems).items():
            if match := re.fullmatch(r"case(\d+)_slice(\d+)", name.lower()):
                slices[_case_name(match[1])][int(match[2])] = path
        cases = []
        for name, files in slices.items():
            if gaps := set(range(min(files), max(files))) - files.keys():
                self.problems.append(f"{slice_folder} lacks slice {min(gaps)} of {name}.")
            paths = tuple(files[index] for index in sorted(files))
            cases.append(Case(name, name, paths, paths[0]))
        if (volume_folder := slice_folder.with_name("test_vol_h5")).is_dir():
            volumes = self._numbered(volume_folder, r"case(\d+)")
            cases += [Case(n, n, (path,), path, held_out=True) for n, path in volumes.items()]
        return cases

    def _numbered(self, folder: Path, pattern: str) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for name, path in list_volumes(folder, self.problems).items():
            match = re.fullmatch(pattern, name.lower())
            if match and (first := found.setdefault(_case_name(match[1]), path)) != path:
                self.problems.append(f"{first} and {path} share a case number.")
        return found


def _stacked(slices: list[Volume]) -> Volume:
    return replace(slices[0], array=np.concatenate([one.array for one in slices], axis=1))
