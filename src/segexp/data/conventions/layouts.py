"""Pairing a dataset's images with their labels, in the usual layouts or by two patterns."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from segexp.data.conventions import names
from segexp.data.conventions.finding import Scan, collide, find, find_matching, named
from segexp.errors import UserError
from segexp.volumes import pictures
from segexp.volumes.dicom.series import scan_under
from segexp.volumes.formats import is_picture

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Labelled:
    name: str
    image: Scan  # with the files of all its channels
    labels: tuple[Path, ...]

    def is_held_out(self, root: Path) -> bool:
        folders = Path(os.path.relpath(self.image.files[0], root)).parts[:-1]
        return any(map(names.TEST_FOLDER.fullmatch, folders))


def by_layout(root: Path, file_ending: str, problems: list[str]) -> list[Labelled]:
    """A folder of images and one of labels or, without those, whatever lies beside each other."""

    def scans_in(folder: Path, *, everywhere: bool = False) -> list[Scan]:
        scans = find(folder, problems, None if everywhere else "any file")
        return [s for s in scans if s.files[0].name.lower().endswith(file_ending)] or scans

    def in_folders(images: Path, labels: Path) -> list[Labelled]:
        ours = [scan for scan in scans_in(images) if not (scan.dicom and scan.is_labels)]
        theirs = [scan for scan in scans_in(labels) if scan.is_labels or not scan.dicom]
        qualified = collide(ours) or collide(theirs)
        ours = named(ours, images, qualified=qualified)
        theirs = named(theirs, labels, qualified=qualified)
        return _paired(ours, theirs, f"in {images}", f"in {labels}", problems)

    folders = names.folder_pairs(root)
    if training := folders.get("tr") or folders.get(""):
        return in_folders(*training) + (in_folders(*folders["ts"]) if "ts" in folders else [])
    scans = named(scans_in(root, everywhere=True), root)
    images, labels = ([scan for scan in scans if scan.is_labels == side] for side in (False, True))
    if not (images and labels):
        raise UserError(
            f"{root} needs images/ and labels/ (or masks/), imagesTr/ and labelsTr/, or labels "
            "beside their images, as NAME_mask or as DICOM. For another layout, give two patterns: "
            "data.images='scans/*.tif' data.labels='drawn/*_manual.gif'."
        )
    images = [scan for scan in images if not names.is_whole_cine(scan.name)]
    return _paired(images, _named_after_lone_images(images, labels), "", "", problems)


def by_patterns(root: Path, images: str, labels: str, problems: list[str]) -> list[Labelled]:
    theirs = [s for s in find_matching(root, labels, problems) if s.is_labels or not s.dicom]
    taken = {path for scan in theirs for path in scan.files}
    ours = [s for s in find_matching(root, images, problems) if not (s.dicom and s.is_labels)]
    ours = [scan for scan in ours if scan.files[0] not in taken]
    for option, pattern, scans in (("images", images, ours), ("labels", labels, theirs)):
        if not scans:
            raise UserError(f"data.{option}={pattern} matches no {option} in {root}.")
    if len(ours) == len(theirs) == 1:
        theirs = [replace(theirs[0], name=ours[0].name)]
    return _paired(ours, theirs, f"among {images}", f"among {labels}", problems)


def _named_after_lone_images(images: Sequence[Scan], labels: Sequence[Scan]) -> list[Scan]:
    """In a folder with one image and one label map, the two belong together under any names."""
    folders = defaultdict(list)
    for scan in (*images, *labels):
        folders[scan.folder].append(scan)
    image_cases, label_cases = names.case_names(*([s.name for s in ss] for ss in (images, labels)))
    paired = set(image_cases.values()) & set(label_cases.values())
    renamed = []
    for scan in labels:
        first, *others = folders[scan.folder]
        is_lone = others == [scan] and not first.is_labels and label_cases[scan.name] not in paired
        renamed.append(replace(scan, name=first.name) if is_lone else scan)
    return renamed


def _named_after_its_series(labels: Scan, images: Sequence[Scan]) -> Scan:
    """What DICOM labels say they were drawn on counts for more than their name."""
    if not labels.stray:
        return labels
    for candidates in ([image for image in images if image.name == labels.name], images):
        if series := scan_under(labels.stray, [image.dicom for image in candidates if image.dicom]):
            return replace(labels, name=next(s.name for s in candidates if s.dicom is series))
    return labels


def _paired(
    images: Sequence[Scan],
    labels: Sequence[Scan],
    image_place: str,
    label_place: str,
    problems: list[str],
) -> list[Labelled]:
    labels = [_named_after_its_series(scan, images) for scan in labels]
    image_cases, label_cases = names.case_names(
        [scan.name for scan in images], [scan.name for scan in labels], channels=True
    )
    channels: dict[str, list[Scan]] = {label_cases[scan.name]: [] for scan in labels}
    for scan in images:
        case, path = image_cases[scan.name], scan.files[0]
        number = names.split_channel(scan.name)[1] if case != scan.name else None
        if case not in channels and scan.dicom:
            log.warning("Left out %s: it has no labels.", scan.dicom if scan.dicom.planes else path)
        elif case not in channels:
            problems.append(f"{path} has no label map of its name {label_place or 'beside it'}.")
        elif number is None and channels[case]:
            problems.append(f"{channels[case][0].files[0]} and {path} are both the case {case}.")
        elif number is not None and number != len(channels[case]):
            problems.append(f"{path} lacks the channel before it, or has a twin.")
        else:
            channels[case].append(scan)

    cases: dict[str, Labelled] = {}
    for scan in sorted(labels, key=lambda scan: names.is_further_mask(scan.name)):
        case, path = label_cases[scan.name], scan.files[0]
        if not channels[case]:
            problems.append(f"{path} has no image of its name {image_place or 'beside it'}.")
        elif case not in cases:
            files = tuple(file for channel in channels[case] for file in channel.files)
            cases[case] = Labelled(case, replace(channels[case][0], files=files), scan.files)
        elif not names.is_further_mask(scan.name):
            problems.append(f"{cases[case].labels[0]} and {path} both label the case {case}.")
        elif fits_first_mask(path, cases[case].labels[0]):
            cases[case] = replace(cases[case], labels=(*cases[case].labels, path))
    return list(cases.values())


def fits_first_mask(further: Path, first: Path) -> bool:
    """A further mask of another size was drawn on another picture."""
    with suppress(UserError):  # damage is reported when the case is read
        if is_picture(further) and is_picture(first):
            ours, theirs = pictures.size_of(further), pictures.size_of(first)
            if ours != theirs:
                message = (
                    "Left out %s: it has %d x %d pixels, and its picture's first mask %d x %d."
                )
                log.warning(message, further, *ours, *theirs)
                return False
    return True
