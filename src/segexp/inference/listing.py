"""Finding scans and label maps in the folders that people have, and pairing them by name."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from segexp.data.scans import list_volumes
from segexp.data.splits import listing
from segexp.errors import UserError
from segexp.volumes.formats import volume_name

_REFERENCE_FILE = re.compile(r".*_gt", re.IGNORECASE)
_REFERENCE_FOLDER = re.compile(r"labels?(tr|ts)?", re.IGNORECASE)
_CHANNEL = re.compile(r"(.+)_(\d{4})")  # nnU-Net keeps each channel in a file of its own
# What tools add to a case's name, and what stands in its place. Tried in this order.
_ADDITIONS = {
    re.compile(r"_(gt|pred|seg|mask)$", re.IGNORECASE): "",
    re.compile(r"_0000$"): "",
    re.compile(r"^(img|label)(?=\d+$)"): "case",
}


@dataclass(frozen=True)
class Scan:
    name: str  # with its subfolders only where file names alone would collide
    files: tuple[Path, ...]  # one, or one per channel

    @property
    def file_name(self) -> str:
        return self.name + self.files[0].name.removeprefix(_stem(self.files[0]))


@dataclass(frozen=True)
class Pair:
    name: str
    pred: Path
    truth: Path


def find_scans(source: Path, channels: int, output: Path, problems: list[str]) -> list[Scan]:
    """The images at `source`. Reference labels among them, and all in `output`, are left alone."""
    files = _files(source, problems, ignored=output)
    if source.is_dir():
        files = [path for path in files if not _is_reference(path, source)]
        if not files:
            raise UserError(f"{source} holds only reference labels, and no scan to segment.")
    elif channels > 1 and (case := _without_channel(source)) != source:
        siblings = list_volumes(source.parent, []).values()
        files = [path for path in siblings if _without_channel(path) == case]
    groups = defaultdict(list)
    for path in files:
        groups[_without_channel(path) if channels > 1 else path].append(path)
    return [Scan(name, tuple(groups[path])) for name, path in _named(groups, source).items()]


def check_channel_files(scan: Scan) -> None:
    numbers = [int(match[2]) for path in scan.files if (match := _CHANNEL.fullmatch(_stem(path)))]
    if len(scan.files) > 1 and numbers != list(range(len(scan.files))):
        names = ", ".join(path.name for path in scan.files)
        raise UserError(f"{names} in {scan.files[0].parent} are not channels 0000, 0001, ...")


def pair_by_name(pred: Path, truth: Path, subset: bool, problems: list[str]) -> list[Pair]:
    """With `subset`, references need no prediction. Predictions always need a reference."""
    ours, theirs = _files(pred, problems), _files(truth, problems)
    if pred.is_file() and truth.is_file():
        return [Pair(_stem(truth).removesuffix("_gt"), pred, truth)]
    # Images and references may lie among the predictions, and images among the references.
    marked = [path for path in ours if _stem(path).lower().endswith("_pred")]
    ours = marked or [path for path in ours if not _is_reference(path, pred)] or ours
    theirs = [path for path in theirs if _is_reference(path, truth)] or theirs
    preds, truths = _named(ours, pred), _named(theirs, truth)
    for addition in _ADDITIONS:
        paired = preds.keys() & truths.keys()
        preds, truths = _without(addition, preds, paired), _without(addition, truths, paired)
    # ACDC labels two frames of a cine, and never the whole.
    strays = [path for name, path in preds.items() if name not in truths and name[-3:] != "_4d"]
    missing = [] if subset or pred.is_file() else [truths[n] for n in truths if n not in preds]
    if strays:
        problems.append(f"No reference in {truth} for {_file_names(strays)}.")
    if missing:
        problems.append(
            f"No prediction in {pred} for {_file_names(missing)}. "
            "To score only the rest, add subset=true."
        )
    return [
        Pair(name.removesuffix("_gt"), preds[name], path)
        for name, path in truths.items()
        if name in preds
    ]


def _files(source: Path, problems: list[str], ignored: Path | None = None) -> list[Path]:
    try:
        if source.is_file() and volume_name(source) is not None:
            return [source]
        if source.is_file():
            raise UserError(f"{source} is not a NIfTI (.nii, .nii.gz), HDF5 (.h5) or .npz file.")
        files = list(_walk(source, problems, {ignored.resolve()} if ignored else set()))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not files:
        raise UserError(f"{source} holds no NIfTI (.nii, .nii.gz), HDF5 (.h5) or .npz files.")
    return files


def _walk(folder: Path, problems: list[str], seen: set[Path]) -> Iterator[Path]:
    """A folder's volumes or, if it has none, those of its subfolders."""
    seen.add(folder.resolve())  # links may lead in a circle
    if volumes := list_volumes(folder, problems):
        yield from volumes.values()
        return
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.name.startswith(".") and path.resolve() not in seen:
            try:
                yield from _walk(path, problems, seen)
            except OSError as error:
                problems.append(f"Cannot read {path}: {error.strerror}.")


def _is_reference(path: Path, root: Path) -> bool:
    in_label_folder = path.parent != root and _REFERENCE_FOLDER.fullmatch(path.parent.name)
    return bool(in_label_folder or _REFERENCE_FILE.fullmatch(_stem(path)))


def _named(paths: Collection[Path], root: Path) -> dict[str, Path]:
    if max(Counter(_stem(path).casefold() for path in paths).values()) == 1:
        return {_stem(path): path for path in paths}
    return {(path.parent.relative_to(root) / _stem(path)).as_posix(): path for path in paths}


def _without(
    addition: re.Pattern[str], files: dict[str, Path], paired: Collection[str]
) -> dict[str, Path]:
    """Names that already pair stay whole, since `amos_0000` is a case and not a channel."""
    cases: dict[str, Path] = {}
    for name, path in files.items():
        case = name if name in paired else addition.sub(_ADDITIONS[addition], name)
        if cases.setdefault(case, path) != path:
            raise UserError(f"{cases[case]} and {path} are both the case {case}. Remove one.")
    return cases


def _without_channel(path: Path) -> Path:
    match = _CHANNEL.fullmatch(_stem(path))
    return path.with_name(match[1] + path.name[match.end() :]) if match else path


def _stem(path: Path) -> str:
    return volume_name(path) or path.name


def _file_names(paths: Sequence[Path]) -> str:
    return listing([path.name for path in paths], most=40)
