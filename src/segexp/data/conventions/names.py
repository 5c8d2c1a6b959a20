"""What people's file names mean: image or labels, channel, case, phase and patient."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

_LABEL_WORDS = "gt|seg|segmentation|masks?|labels?"
_IMAGE_WORDS = "img|image|imaging|volume"
_LABEL_FOLDERS = "(?:labels?|masks?|annotations?|segmentations?)"
_IMAGE_FOLDERS = "(?:images?|imgs?)"


def _pattern(expression: str) -> re.Pattern[str]:
    return re.compile(expression, re.IGNORECASE)


LABEL_FOLDER = _pattern(f"{_LABEL_FOLDERS}(?P<subset>tr|ts|)")
IMAGE_FOLDER = _pattern(f"{_IMAGE_FOLDERS}(?P<subset>tr|ts|)")
TEST_FOLDER = _pattern(f"test|testing|test[_-]?set|{_IMAGE_FOLDERS}ts")

_FURTHER_MASK = _pattern(r".+_mask_\d")  # BUSI gives each further lesion a file
_LABELS = _pattern(rf"(.*[ ._-])?({_LABEL_WORDS})|({_LABEL_WORDS})[_-]?\d+|{_FURTHER_MASK.pattern}")
_CHANNEL = _pattern(r"(.+)_(\d{4})")  # nnU-Net keeps each channel in a file of its own
_ANY_CHANNEL = _pattern(r"_\d{4}$")
# What tools add to a case's name, and what stands in its place. Tried in this order.
_ADDITIONS = {
    _pattern(rf"(^|/)(?:{_LABEL_FOLDERS}|{_IMAGE_FOLDERS})(?:tr|ts)?/"): r"\1",
    _pattern(rf"[ ._/-]({_LABEL_WORDS}|pred|mask_\d)(\.seg)?$"): "",
    _ANY_CHANNEL: "",
    _pattern(r"_0000$"): "",
    _pattern(rf"[._/-]({_IMAGE_WORDS})$"): "",
    _pattern(rf"(?:^|(?<=/))({_IMAGE_WORDS}|{_LABEL_WORDS})[_-]?(?=\d+$)"): "case",
}

_FRAME = _pattern(r"_frame\d+$")
_PHASE = _pattern(r"(.+)_(?:(ED|ES)|frame(\d+))")
_NUMBERED_PARTS = "frame|slice|visit|ses|session|timepoint|tp|phase|day|week|month|followup|fu"
_NAMED_PARTS = (
    "baseline|follow-?up|pre|post|left|right|l|r|od|os|[234]ch|sax|lax|(?:ct|mri?)[0-9]?|t[12]w?"
)
_PATIENT = _pattern(r"(?:patient|pat|subject|subj|sub|participant)[ _-]?\d+")
_LEAST_PATIENT_FOLDERS = 5  # fewer are more often sites or batches
# The first group of the first that matches is the patient.
_PATIENT_RULES = (
    _pattern(r"((?:.*/)?sub-[a-z0-9]+?)[_/].+"),  # BIDS
    _pattern(rf"((?:.*?[_/-])?{_PATIENT.pattern})[ ._/-].+"),
    _pattern(r"(BraTS-[a-z]+-\d{5})-\d{3}"),
    # Without a number of its own, what comes first is no patient: `ct_slice_7`.
    _pattern(
        rf"(.*?\d.*?)(?:[ _/-](?:ED|ES|{_NAMED_PARTS}|(?:{_NUMBERED_PARTS})[_-]?\d+"
        r"|(?:scan|study|series|run|v)[_-]?\d\d?))+"
    ),
    _pattern(r"(.+)[_-](?:ED|ES|frame\d+|(?:visit|ses|session|timepoint)[_-]?\d\d?)"),
)


def is_label_name(name: str) -> bool:
    return bool(_LABELS.fullmatch(name))


def is_further_mask(name: str) -> bool:
    return bool(_FURTHER_MASK.fullmatch(name))


def is_whole_cine(name: str) -> bool:
    """ACDC labels two frames of a cine, and never the whole."""
    return name.endswith("_4d")


def folder_pairs(root: Path) -> dict[str, tuple[Path, Path]]:
    """The folders of images and of their labels, by nnU-Net's `tr` and `ts`, or by nothing."""
    folders = [path for path in sorted(root.iterdir()) if path.is_dir()]
    # `labels` comes last and so wins over `masks`, which may hold the field of view.
    folders.sort(key=lambda path: "label" in path.name.lower())
    images, labels = (
        {match["subset"].lower(): path for path in folders if (match := role.fullmatch(path.name))}
        for role in (IMAGE_FOLDER, LABEL_FOLDER)
    )
    return {subset: (images[subset], labels[subset]) for subset in images if subset in labels}


def split_channel(name: str) -> tuple[str, int | None]:
    match = _CHANNEL.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def case_names(
    ours: Iterable[str], labels: Iterable[str], *, channels: bool = False
) -> tuple[dict[str, str], dict[str, str]]:
    """The case of each image or prediction, and of each label map. With `channels`, ours have some.

    Names that already pair stay whole, since `amos_0000` is a case and not a channel.
    """
    first, second = ({name: name for name in names} for names in (ours, labels))
    for addition, replacement in _ADDITIONS.items():
        paired = set(first.values()) & set(second.values())
        sides = [first] * channels if addition is _ANY_CHANNEL else [first, second]
        for cases in sides:
            for name, case in cases.items():
                cases[name] = case if case in paired else addition.sub(replacement, case)
    return first, second


def patients_of(cases: Mapping[str, Path]) -> dict[str, str]:
    """Each case's patient, given its label file. If none has two scans, cases keep their names."""
    folders = {case: own for case, path in cases.items() if (own := _patients_folder(case, path))}
    if len(set(folders.values())) < _LEAST_PATIENT_FOLDERS:
        folders = {}
    patients = {case: _patient(folders.get(case, case)) for case in cases}
    spellings: dict[str, str] = {}
    patients = {case: spellings.setdefault(one.lower(), one) for case, one in patients.items()}
    plain = {case: _FRAME.sub("", case) for case in cases}
    return patients if len(set(patients.values())) < len(set(plain.values())) else plain


def phases_of(patients: Mapping[str, str]) -> dict[str, str]:
    """ED and ES, by name or, as in ACDC, as the earlier and later of a patient's two frames."""
    phases: dict[str, str] = {}
    frames: dict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_PHASE.fullmatch, patients)):
        if match[2]:
            phases[match[0]] = match[2].upper()
        else:
            frames[match[1]][int(match[3])] = match[0]
    for numbered in frames.values():
        if len(numbered) == 2:
            phases |= {numbered[min(numbered)]: "ED", numbered[max(numbered)]: "ES"}
    # Two views of one heart give no single ejection fraction.
    counts = Counter((patients[case], phase) for case, phase in phases.items())
    return {case: phase for case, phase in phases.items() if counts[patients[case], phase] == 1}


def are_distinct(names: Iterable[str]) -> bool:
    """Also on a file system that ignores case."""
    return all(count == 1 for count in Counter(map(str.casefold, names)).values())


def _patients_folder(case: str, path: Path) -> str | None:
    """A numbered folder, as in `patient7/a.png` and `TCGA_4941/TCGA_4941_12.tif`."""
    above = (name for name in reversed(path.parts[:-1]) if not LABEL_FOLDER.fullmatch(name))
    folder = next(above, "")
    is_prefix = any(map(str.isdigit, folder)) and re.match(f"{re.escape(folder)}[ _-]", path.name)
    return folder if "/" not in case and (is_prefix or _PATIENT.fullmatch(folder)) else None


def _patient(case: str) -> str:
    return next((match[1] for rule in _PATIENT_RULES if (match := rule.fullmatch(case))), case)
