"""ACDC: the official download, and the HDF5 form that semi-supervised papers use."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from segexp.data.readers.base import Case, NamedSplit, Reader, find_folder, keyword
from segexp.data.scans import list_volumes
from segexp.errors import UserError
from segexp.volumes.formats import is_nifti

LABEL_NAMES = {1: "rv", 2: "myo", 3: "lv"}

# The HDF5 form gives no diagnosis, but the training patients come in blocks of 20.
_GROUPS = dict(enumerate(("DCM", "HCM", "MINF", "NOR", "RV")))
_SSL4MIS_TEST = (1, 7, 8, 11, 13, 22, 24, 33, 52, 59, 64, 65, 66, 68, 75, 80, 81, 83, 84, 93)
_SSL4MIS_VAL = (2, 19, 28, 30, 39, 45, 78, 82, 85, 87)
_NNFORMER_TEST = (2, 3, 8, 9, 12, 14, 17, 24, 42, 48, 49, 53, 55, 64, 67, 79, 81, 88, 92, 95)
_NNFORMER_VAL = (89, 90, 91, 93, 94, 96, 97, 98, 99, 100)


def _patients(*numbers: int) -> list[str]:
    return [f"patient{number:03d}" for number in numbers]


def _fixed_split(val: tuple[int, ...], test: tuple[int, ...]) -> NamedSplit:
    rest = [number for number in range(1, 101) if number not in test]
    return NamedSplit(_patients(*rest), [_patients(*val)], _patients(*test))


def _nnunet_split() -> NamedSplit:
    shuffled = _patients(*range(1, 101))
    np.random.RandomState(1234).shuffle(shuffled)
    folds = [shuffled[fold::5] for fold in range(5)]
    return NamedSplit(shuffled, folds, _patients(*range(101, 151)))


NAMED_SPLITS: Mapping[str, NamedSplit] = {
    "ssl4mis": _fixed_split(_SSL4MIS_VAL, _SSL4MIS_TEST),
    "nnformer": _fixed_split(_NNFORMER_VAL, _NNFORMER_TEST),
    "nnunet": _nnunet_split(),
}


class Acdc(Reader):
    cohort: str | None = "acdc"
    label_names = LABEL_NAMES
    modalities = ("mr",)
    slice_axis = "coarsest"
    named_splits = NAMED_SPLITS
    cardiac = True

    def find_cases(self) -> list[Case]:
        root = self.root
        training = find_folder(root, "database/training", "training", "ACDC/database/training")
        if training or _patient_folders(root):
            return self._official_cases(training or root.resolve())
        return self._hdf5_cases(find_folder(root, "ACDC_training_volumes", "data") or root)

    def _official_cases(self, training: Path) -> list[Case]:
        folders = dict.fromkeys(_patient_folders(training), False)
        testing = training.with_name("testing")
        # The challenge's first release came with no labels for its test patients.
        if training.name == "training" and any(testing.glob("*/[!.]*_gt.*")):
            folders |= dict.fromkeys(_patient_folders(testing), True)
        cases = []
        for folder, held_out in folders.items():
            with self.noting_problems():
                cases += self._patient_cases(folder, held_out)
        return cases

    def _patient_cases(self, folder: Path, held_out: bool) -> list[Case]:
        info = _read_info(folder)
        files = {name.lower(): path for name, path in list_volumes(folder, self.problems).items()}
        patient, cases = folder.name.lower(), []
        group = info.get("group", "").upper() or None
        for phase in ("ED", "ES"):
            name = f"{patient}_frame{int(info[phase.lower()]):02d}"
            if missing := [wanted for wanted in (name, f"{name}_gt") if wanted not in files]:
                self.problems.append(
                    f"{folder / missing[0]}.nii.gz is missing; Info.cfg gives it as {phase}."
                )
                continue
            image, label = files[name], files[f"{name}_gt"]
            cases.append(Case(name, patient, (image,), label, held_out, group, phase))
        return cases

    def _hdf5_cases(self, folder: Path) -> list[Case]:
        self.headerless_axes = "SPL"  # the official files' arrays, transposed
        cases = []
        for name, path in list_volumes(folder, self.problems).items():
            if match := re.fullmatch(r"(patient(\d+))_frame\d+", name.lower()):
                group = _GROUPS.get((int(match[2]) - 1) // 20)
                cases.append(Case(match[0], match[1], (path,), path, int(match[2]) > 100, group))
        if not cases or any(is_nifti(case.label) for case in cases):
            raise UserError(
                f"No ACDC patients in {self.root}. Expected training/patient001/Info.cfg (also "
                "under database/), or ACDC_training_volumes/patient001_frame01.h5. "
                "Other layouts take data=folder."
            )
        return cases


def _patient_folders(folder: Path) -> list[Path]:
    named = (path for path in folder.iterdir() if re.fullmatch(r"patient\d+", path.name.lower()))
    return sorted(path for path in named if path.is_dir())


def _read_info(folder: Path) -> dict[str, str]:
    path = next((p for p in folder.iterdir() if p.name.lower() == "info.cfg"), folder / "Info.cfg")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    info: dict[str, str] = {}
    for line in lines:
        key, _, value = map(keyword, re.sub(r"[#;].*", "", line).partition(":"))
        if value and info.setdefault(key, value) != value:
            raise UserError(f"{path} gives {key.upper()} twice.")
    for phase in ("ED", "ES"):
        if not info.get(phase.lower(), "").isdecimal():
            raise UserError(f"{path} needs a line such as '{phase}: 12' with that frame's number.")
    if int(info["ed"]) == int(info["es"]):
        raise UserError(f"{path} gives the same frame as ED and ES.")
    return info
