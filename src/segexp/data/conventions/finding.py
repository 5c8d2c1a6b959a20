"""Finding scans and label maps of any format, in folders or by a pattern."""

import glob
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from segexp.data.conventions.names import LABEL_FOLDER, are_distinct, is_label_name
from segexp.data.scans import list_volumes
from segexp.errors import UserError
from segexp.files import file_error
from segexp.records.predictions import PREDICTION_FILE
from segexp.volumes.dicom.headers import Header, file_stem, is_dicom
from segexp.volumes.dicom.series import Series, find_series
from segexp.volumes.formats import FORMATS, is_picture, result_suffix, volume_name

# What ends a search in a folder: it does not look below a file of this kind.
Goal = Literal["images", "any file"] | None

_STARS = {"**/": "((?:.*/)?)", "*": "([^/]*)"}


@dataclass(frozen=True)
class Scan:
    """An image or a label map."""

    name: str  # with its subfolders only where the bare names would collide
    files: tuple[Path, ...]  # one, one for each channel, or a DICOM series
    folder: Path
    is_labels: bool = False
    dicom: Series | None = None  # the series that it is, or that it was drawn on
    stray: Header | None = None  # of DICOM labels whose series lies elsewhere

    @property
    def file_name(self) -> str:
        """Of what is predicted from it."""
        if self.dicom:
            return self.name + (".png" if self.dicom.first.kind == "picture" else ".nii.gz")
        return self.name + result_suffix(self.files[0])


def find(
    source: Path, problems: list[str], goal: Goal = "images", ignored: Path | None = None
) -> list[Scan]:
    """What a file, a folder or a pattern holds. Any file of a DICOM series stands for it all."""
    try:
        if is_pattern(source):
            scans = find_matching(Path(), str(source), problems)
            return [s for s in scans if not (ignored and _is_inside(s.files[0], ignored))]
        if source.is_file():
            return [_scan_of_file(source, problems)]
        seen = {ignored.resolve()} if ignored else set()
        files = list(_walk(source, problems, goal, seen))
    except OSError as error:
        raise file_error("read", error.filename or source, error) from error
    volumes = [path for path in files if volume_name(path) and not is_picture(path)]
    scans = _dicom_scans([path for path in files if not volume_name(path)], source, problems)
    # Pictures among volumes are previews, though they may be the masks of DICOM pictures.
    if not volumes and not any(scan.dicom and scan.dicom.planes for scan in scans):
        volumes = [path for path in files if volume_name(path)]
    return [_plain_scan(path, source) for path in volumes] + scans


def find_matching(root: Path, pattern: str, problems: list[str]) -> list[Scan]:
    """Each is named by what the stars stand for. A match may be a folder, as of a DICOM series."""
    pattern = Path(pattern).expanduser().as_posix()
    pieces = re.split(r"(\*\*/|\*)", pattern)
    expression = re.compile("".join(_STARS.get(piece) or re.escape(piece) for piece in pieces))
    escaped = "".join(piece if piece in _STARS else glob.escape(piece) for piece in pieces)
    parts = {
        root / path: match.groups()
        for path in sorted(glob.glob(escaped, root_dir=root, recursive=True))  # noqa: PTH207
        if (match := expression.fullmatch(Path(path).as_posix()))
    }
    scans = [_plain_scan(p, p.parent) for p in parts if p.is_file() and volume_name(p)]
    dicom_files = [p for p in parts if p.is_file() and not volume_name(p) and is_dicom(p)]
    scans += _dicom_scans(dicom_files, root, problems)
    for index, scan in enumerate(scans):
        captured = zip(*(parts[path] for path in scan.files), strict=True)
        shared = [values[0] for values in captured if len(set(values)) == 1]
        scans[index] = replace(scan, name=_joined(shared) or scan.name)
    for folder in filter(Path.is_dir, parts):
        inside = find(folder, problems)
        is_alone = any(parts[folder]) and len({scan.name for scan in inside}) == 1
        for scan in inside if is_alone else named(inside, folder):
            scans.append(
                replace(scan, name=_joined([*parts[folder], "" if is_alone else scan.name]))
            )
    return scans


def is_pattern(path: Path) -> bool:
    return "*" in str(path) and not path.exists()


def named(scans: Collection[Scan], root: Path, *, qualified: bool = False) -> list[Scan]:
    """With their subfolders in their names, if any two images or label maps would share one."""
    if not (qualified or collide(scans)) or not root.is_dir():
        return list(scans)
    return [
        replace(scan, name=(scan.folder.relative_to(root) / scan.name).as_posix()) for scan in scans
    ]


def collide(scans: Collection[Scan]) -> bool:
    return not are_distinct(f"{scan.is_labels} {scan.name}" for scan in scans)


def _walk(folder: Path, problems: list[str], goal: Goal, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())  # links may lead in a circle
    entries = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    files = list_volumes(folder, problems)
    yield from files.values()
    ends = [path for name, path in files.items() if goal == "any file" or not is_label_name(name)]
    if goal and not all(map(is_picture, ends)):
        return
    others = [path for path in entries if not volume_name(path)]
    yield from (path for path in others if path.is_file() and is_dicom(path))
    subfolders = [path for path in entries if path.is_dir() and path.resolve() not in seen]
    if (folder / PREDICTION_FILE).exists():
        extras = ("overlays", "probabilities", "uncertainty", "evaluation")
        subfolders = [path for path in subfolders if path.name not in extras]
    for path in subfolders:
        try:
            below = list(_walk(path, problems, goal, seen))
            yield from (file for file in below if not (goal and ends and is_picture(file)))
        except OSError as error:
            problems.append(str(file_error("read", path, error)))


def _scan_of_file(path: Path, problems: list[str]) -> Scan:
    if volume_name(path):
        return _plain_scan(path, path.parent)
    if not is_dicom(path):
        raise UserError(f"{path} is not a {FORMATS} file.")
    beside = [file for file in sorted(path.parent.iterdir()) if file.is_file() and is_dicom(file)]
    faults: list[str] = []
    for scan in _dicom_scans(beside, path.parent, faults):
        if path in scan.files:
            problems += faults
            return replace(scan, files=(path,)) if scan.is_labels else scan
    raise UserError(next(iter(faults), f"{path} is a DICOM file, but no part of a scan."))


def _plain_scan(path: Path, root: Path) -> Scan:
    name = _normal(volume_name(path) or "")
    in_label_folder = any(map(LABEL_FOLDER.fullmatch, path.relative_to(root).parts[:-1]))
    return Scan(name, (path,), path.parent, in_label_folder or is_label_name(name))


def _dicom_scans(paths: Sequence[Path], root: Path, problems: list[str]) -> list[Scan]:
    """A series is named after its folder, and numbered where it shares that with others."""
    found, strays = find_series(paths, problems)
    neighbours = Counter(series.folder for series in found)
    scans, repeats = [], Counter[tuple[Path, str]]()
    for series in found:
        folder, first = series.folder, series.first
        name = folder.absolute().resolve().name if folder == root else folder.name
        is_one_file = len(series.headers) == 1 and (neighbours[folder] > 1 or not series.planes)
        if is_one_file:
            name = file_stem(first.path)
        elif neighbours[folder] > 1:
            name = f"{name}_series{first.number or 0}"
        repeats[folder, name] += 1
        name += f"_{repeats[folder, name]}" * (repeats[folder, name] > 1)
        place = folder if folder == root or is_one_file else folder.parent
        scan = Scan(_normal(name), tuple(one.path for one in series.headers), place, dicom=series)
        scans.append(scan)
        if series.labels:
            scans.append(replace(scan, files=tuple(h.path for h in series.labels), is_labels=True))
    return scans + [
        Scan(_normal(file_stem(h.path)), (h.path,), h.path.parent, True, stray=h) for h in strays
    ]


def _is_inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())


def _joined(parts: Sequence[str]) -> str:
    bare = (
        volume_name(Path(part)) or file_stem(Path(part)) for p in parts for part in p.split("/")
    )
    return _normal("_".join(dict.fromkeys(filter(None, bare))))


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)
