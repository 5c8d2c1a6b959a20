"""The scans that `predict` is given, and the pairs of label maps that `evaluate` is given."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from segexp.data.conventions import names
from segexp.data.conventions.finding import Goal, collide, find, is_pattern, named
from segexp.data.conventions.finding import Scan as Scan
from segexp.data.conventions.layouts import fits_first_mask
from segexp.data.splits import listing
from segexp.errors import UserError
from segexp.volumes.formats import FORMATS, is_picture, volume_name
from segexp.volumes.pictures import has_colour


@dataclass(frozen=True)
class Pair:
    name: str
    pred: Path
    truth: Path
    more_truths: tuple[Path, ...] = ()  # further masks of the same scan


def find_scans(source: Path, channels: int, output: Path, problems: list[str]) -> list[Scan]:
    """The images at `source`. Reference labels among them, and all in `output`, are left alone."""
    scans = _found(source, problems, "images", ignored=output)
    images = [scan for scan in scans if not scan.is_labels]
    scans = images if source.is_dir() else images or scans  # a name that was typed is trusted
    scans = [scan for scan in scans if not (scan.dicom and scan.is_labels)]
    if not scans:
        raise UserError(f"{source} holds only reference labels, and no scan to segment.")
    if channels > 1:
        if source.is_file() and _channel_of(scans[0])[1] is not None:
            case = _channel_of(scans[0])[0]
            siblings = find(source.parent, [], "any file")
            scans = [s for s in siblings if _channel_of(s)[0] == case and s.folder == source.parent]
        scans = list(_with_channels_joined(scans, channels))
    if source.is_file():
        scans = [scan for scan in scans if source in scan.files]
    return named(scans, source)


def check_channel_files(scan: Scan) -> None:
    numbers = [names.split_channel(volume_name(path) or "")[1] for path in scan.files]
    if len(scan.files) > 1 and not scan.dicom and numbers != list(range(len(scan.files))):
        files = ", ".join(path.name for path in scan.files)
        raise UserError(f"{files} in {scan.folder} are not channels 0000, 0001, ...")


def find_references(
    scans: Sequence[Scan], source: Path, truth: Path | None = None
) -> dict[str, Path]:
    """By scan name, the reference labels that exist: under `truth`, or where datasets keep them."""
    if is_pattern(source) and not truth:
        return _references_of_matches(scans)
    home = home_of(source)
    places = [truth] if truth else [home, *_label_folders_beside(home)]
    references: dict[str, Path] = {}
    for place in places:
        with suppress(UserError):
            found = find(place, [], "any file" if source.is_file() or place != home else "images")
            labels = [s for s in found if s.is_labels] if place == home else _label_maps(found)
            qualified = any("/" in scan.name for scan in scans)
            matched = _by_case([s.name for s in scans], named(labels, place, qualified=qualified))
            if truth and truth.is_file() and len(scans) == 1:
                matched = {scans[0].name: truth}
            references = matched | references
    return references


def find_predictions(folder: Path, cases: Collection[str], problems: list[str]) -> dict[str, Path]:
    """By case name, those label maps in `folder` that belong to one of these cases."""
    return _by_case(cases, named(_predictions(_found(folder, problems, "any file")), folder))


def pair_by_name(pred: Path, truth: Path, subset: bool, problems: list[str]) -> list[Pair]:
    """With `subset`, references need no prediction. Predictions always need a reference."""
    ours, theirs = _found(pred, problems, "any file"), _found(truth, problems, "any file")
    if pred.is_file() and truth.is_file():
        return [Pair(theirs[0].name.removesuffix("_gt"), pred, truth)]
    # Images and references may lie among the predictions, and images among the references.
    qualified = collide(theirs) and any(scan.dicom for scan in theirs)
    theirs = _label_maps([scan for scan in theirs if scan.name.lower().endswith("_gt")] or theirs)
    references = {scan.files[0].resolve() for scan in theirs}
    ours = _predictions([s for s in ours if s.files[0].resolve() not in references] or ours)
    if len(ours) == len(theirs) == 1 and (theirs[0].dicom or theirs[0].stray):
        theirs = [replace(theirs[0], name=ours[0].name)]
    ours, theirs = named(ours, pred), named(theirs, truth, qualified=qualified)
    cases = names.case_names([scan.name for scan in ours], [scan.name for scan in theirs])
    preds, truths = _files_by_case(ours, cases[0]), _files_by_case(theirs, cases[1])

    strays = [name for name in preds if name not in truths and not names.is_whole_cine(name)]
    missing = [] if subset or pred.is_file() else [name for name in truths if name not in preds]
    if strays:
        problems.append(f"No reference in {truth} for {_file_names(preds[n] for n in strays)}.")
    if missing:
        problems.append(
            f"No prediction in {pred} for {_file_names(truths[n] for n in missing)}. "
            "To score only the rest, add subset=true."
        )
    return [
        Pair(name.removesuffix("_gt"), preds[name][0], files[0], files[1:])
        for name, files in truths.items()
        if name in preds
    ]


def home_of(source: Path) -> Path:
    """The folder that a file, a folder or a pattern lies in or is."""
    if is_pattern(source):
        return next(folder for folder in source.parents if "*" not in str(folder))
    return source.parent if source.is_file() else source


def _found(
    source: Path, problems: list[str], goal: Goal, ignored: Path | None = None
) -> list[Scan]:
    earlier = len(problems)
    if scans := find(source, problems, goal, ignored):
        return scans
    raise UserError(next(iter(problems[earlier:]), f"{source} holds no {FORMATS} files."))


def _channel_of(scan: Scan) -> tuple[str, int | None]:
    return (scan.name, None) if scan.dicom else names.split_channel(scan.name)


def _with_channels_joined(scans: Iterable[Scan], channels: int) -> Iterator[Scan]:
    groups = defaultdict(list)
    for scan in scans:
        groups[scan.folder, _channel_of(scan)[0]].append(scan)
    for (_, name), group in groups.items():
        files = tuple(path for scan in group for path in scan.files)
        last = max(_channel_of(scan)[1] or 0 for scan in group)
        # `frame_0001.png` is more often a picture by itself than a channel.
        are_pictures = is_picture(files[0]) and (
            len(files) == 1 or last >= channels or any(map(has_colour, files))
        )
        yield from group if are_pictures else [replace(group[0], name=name, files=files)]


def _references_of_matches(scans: Sequence[Scan]) -> dict[str, Path]:
    """A pattern names its matches by its stars, and their references go by their file names."""
    folders: dict[Path, dict[str, str]] = defaultdict(dict)
    for scan in scans:
        folders[scan.folder][volume_name(scan.files[0]) or scan.name] = scan.name
    references: dict[str, Path] = {}
    for folder, matches in folders.items():
        renamed = [Scan(name, (), folder) for name in matches]
        references |= {matches[n]: path for n, path in find_references(renamed, folder).items()}
    return references


def _label_folders_beside(images: Path) -> list[Path]:
    images = images.absolute()
    with suppress(OSError):
        pairs = names.folder_pairs(images.parent).values()
        return [labels for folder, labels in pairs if folder == images]
    return []


def _label_maps(scans: Sequence[Scan]) -> list[Scan]:
    """Where labels lie among their images, only the labels."""
    marked = [scan for scan in scans if scan.is_labels]
    others = [scan for scan in scans if not (scan.is_labels or scan.dicom)]
    cases = names.case_names(*([s.name for s in side] for side in (others, marked)), channels=True)
    are_images = set(cases[0].values()) & set(cases[1].values())
    return marked if are_images else [s for s in scans if s.is_labels or not s.dicom]


def _predictions(scans: Sequence[Scan]) -> list[Scan]:
    marked = [scan for scan in scans if scan.name.lower().endswith("_pred")]
    others = [scan for scan in scans if not scan.name.lower().endswith("_gt")]
    # A run's own label maps are named after their cases, with any slash escaped.
    return [
        replace(scan, name=re.sub("%2F", "/", scan.name))
        for scan in marked or _label_maps(others or scans)
    ]


def _files_by_case(scans: Sequence[Scan], cases: dict[str, str]) -> dict[str, tuple[Path, ...]]:
    files: dict[str, tuple[Path, ...]] = {}
    for scan in sorted(scans, key=lambda scan: names.is_further_mask(scan.name)):
        case, path = cases[scan.name], scan.files[0]
        if case not in files:
            files[case] = scan.files
        elif not names.is_further_mask(scan.name):
            raise UserError(f"{files[case][0]} and {path} are both the case {case}. Remove one.")
        elif fits_first_mask(path, files[case][0]):
            files[case] += scan.files
    return files


def _by_case(wanted: Collection[str], scans: Sequence[Scan]) -> dict[str, Path]:
    ours, theirs = names.case_names(wanted, [scan.name for scan in scans])
    files = _files_by_case(scans, theirs)
    return {name: files[case][0] for name, case in ours.items() if case in files}


def _file_names(files: Iterable[Sequence[Path]]) -> str:
    return listing([paths[0].name for paths in files], most=40)
