"""Which files make a scan, whatever they are called and wherever they lie."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from segexp.errors import Problems, UserError, import_extra
from segexp.volumes.dicom.headers import Header, Plane, are_alike, is_dicom, read_header
from segexp.volumes.dicom.images import by_position

log = logging.getLogger(__name__)

_LEAST_CINE_FRAMES = 5


@dataclass
class Series:
    """One scan's files: a series, a picture, or all the short-axis series of a cine."""

    headers: list[Header]
    labels: list[Header] = field(default_factory=list)  # drawn on it

    @property
    def first(self) -> Header:
        return self.headers[0]

    @property
    def planes(self) -> list[Plane]:
        return [plane for header in self.headers for plane in header.planes]

    @property
    def folder(self) -> Path:
        return Path(os.path.commonpath({header.path.parent for header in self.headers}))

    def __str__(self) -> str:
        number = "" if self.first.number is None else f" {self.first.number}"
        return f"series{number} in {self.folder}"


def find_series(paths: Iterable[Path], problems: list[str]) -> tuple[list[Series], list[Header]]:
    """The scans among these files, and the label files that refer to none of them."""
    headers = []
    for path in paths:
        import_extra("pydicom", "dicom")  # its absence is one error, and no fault of each file
        try:
            headers.append(read_header(path))
        except UserError as error:
            problems.append(str(error))
    kinds = _grouped(headers, lambda header: header.kind)
    for others in _grouped(kinds["other"], lambda header: header.path.parent).values():
        if unplaced := [header.path for header in others if all(header.size)]:
            more = f" and {len(unplaced) - 1} like it" * (len(unplaced) > 1)
            log.warning("Left out %s%s: no slice of a scan, nor one picture.", unplaced[0], more)

    series = _grouped(kinds["slices"], lambda one: (one.patient, one.series, one.number))
    scans = [scan for files in series.values() for copy in _copies(files) for scan in _stacks(copy)]
    scans = _with_cines_joined(scans) + [Series([header]) for header in kinds["picture"]]
    strays: list[Header] = []
    for labels in kinds["labels"]:
        scan = scan_under(labels, scans)
        (scan.labels if scan else strays).append(labels)
    return scans, strays


def only_scan_in(folder: Path) -> list[Path]:
    problems: list[str] = []
    files = [path for path in sorted(folder.rglob("[!.]*")) if path.is_file() and is_dicom(path)]
    scans, _ = find_series(files, problems)
    if problems or len(scans) != 1:
        raise Problems(problems or [f"{folder} holds {len(scans)} DICOM scans; expected one."])
    return [header.path for header in scans[0].headers]


def _grouped[Item](
    items: Iterable[Item], key: Callable[[Item], Hashable]
) -> dict[Hashable, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _copies(headers: list[Header]) -> list[list[Header]]:
    """A series may be spread over folders. If it repeats itself there, each folder is a scan."""
    folders = list(_grouped(headers, lambda header: header.path.parent).values())
    parts = list(map(_without_repeats, folders))
    whole = _without_repeats(headers)
    return [whole] if headers[0].series and len(whole) == sum(map(len, parts)) else parts


def _without_repeats(headers: list[Header]) -> list[Header]:
    """A file that was exported twice counts once."""
    images = _grouped(
        headers, lambda one: (*one.planes[0].position, *one.planes[0].time, one.image)
    )
    return [copies[0] for copies in images.values()]


def _stacks(headers: list[Header]) -> list[Series]:
    """A series can hold images in several planes, such as a localiser beside its slices."""
    stacks: list[Series] = []
    for header in headers:
        if stack := next((s for s in stacks if _are_parallel(s.first, header)), None):
            stack.headers.append(header)
        else:
            stacks.append(Series([header]))
    full = [stack for stack in stacks if len(stack.planes) > 1]
    if not full and len(stacks) == 1:
        return stacks
    if lone := [stack for stack in stacks if len(stack.planes) == 1]:
        log.warning("Left out %d of %s: no other slice is parallel.", len(lone), lone[0])
    return full


def _are_parallel(first: Header, second: Header) -> bool:
    return first.size == second.size and are_alike(first.planes[0].steps, second.planes[0].steps)


def _with_cines_joined(scans: list[Series]) -> list[Series]:
    """Scanners give each slice of a cine a series of its own, beside single long-axis views."""
    kinds = _grouped(scans, _is_cine_slice)
    joined = kinds[False]
    for exam in _grouped(kinds[True], _exam).values():
        views: list[list[Series]] = []
        for cine in sorted(exam, key=lambda cine: cine.first.number or 0):
            if view := next((v for v in views if _are_parallel(v[0].first, cine.first)), None):
                view.append(cine)
            else:
                views.append([cine])
        stacks = [view for view in views if len(by_position(_first_planes(view))) > 1]
        if not stacks:
            joined += exam
            continue
        joined += map(_joined, stacks)
        for cine in (cine for view in views if not any(view is s for s in stacks) for cine in view):
            log.warning(
                "Left out %s: it is not parallel to the cine's stack, as with a four-chamber view.",
                cine,
            )
    return joined


def _is_cine_slice(scan: Series) -> bool:
    return len(scan.planes) >= _LEAST_CINE_FRAMES and len(by_position(scan.planes)) == 1


def _exam(cine: Series) -> Hashable:
    """Anonymisers may give all patients one identity, so the series must be neighbours too."""
    return cine.first.patient, cine.first.space, cine.folder.parent


def _first_planes(cines: Sequence[Series]) -> list[Plane]:
    return [cine.first.planes[0] for cine in cines]


def _joined(cines: Sequence[Series]) -> Series:
    """A slice is taken again when a breath-hold fails, so the last one counts."""
    headers = []
    for indices in by_position(_first_planes(cines)):
        *earlier, last = (cines[index] for index in sorted(indices))
        for cine in earlier:
            log.warning("Left out %s: %s shows the same slice again.", cine, last)
        headers += last.headers
    return Series(headers)


def scan_under(labels: Header, scans: Sequence[Series]) -> Series | None:
    """Among copies of the series that they name, the one that lies nearest to the labels."""

    def nearness(scan: Series) -> int:
        return len(Path(os.path.commonpath([scan.folder, labels.path])).parts)

    named = [scan for scan in scans if scan.first.series in labels.drawn_on]
    if not labels.drawn_on:
        named = [scan for scan in scans if labels.space and scan.first.space == labels.space]
        return named[0] if len(named) == 1 else None
    return max(named, key=nearness, default=None)
