"""What can be removed without changing any result, and removing it."""

import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path

from segexp.errors import UserError
from segexp.files import LockHeld, file_error, file_lock
from segexp.records.folders import RunFolder
from segexp.records.heartbeat import is_running
from segexp.records.leases import leases_of, lock_of, read_leases
from segexp.records.ownership import unchanged_outputs
from segexp.reporting.study import SUPERSEDED, read_study
from segexp.studies.activity import read_queues, study_lock
from segexp.studies.housekeeping.disk import all_run_folders, last_written, size_bytes

IN_USE = "in use"

_KEY = re.compile(r"[0-9a-f]{32}")
_GENERATED = re.compile(r"([a-z]+)-[0-9a-f]{12}")
_DOOMED = ".removing-"
# What a run writes without a receipt. A folder that holds anything else holds the user's work.
_RUN_FILES = (
    *("config.yaml", "summary.json", "cases.csv", "cases-*.csv", "cardiac.csv", "history.csv"),
    *("gradients.csv", "run*.log", "checkpoints/last.ckpt*", "wandb/*", "csv/*", "tensorboard/*"),
    *(f"figures/{name}.*" for name in ("curves", "confusion", "best", "median", "worst")),
    *(".*", "*/.*"),
)


@dataclass(frozen=True)
class Leftover:
    path: Path
    kind: str
    dataset: str
    size_bytes: int
    last_used: float  # in seconds since the epoch
    obstacle: str  # why it must stay, if it must
    # Looks again under the locks, and removes it or returns why it must stay.
    remove: Callable[[], str]


class SupersededRuns:
    """`studies` are all those nearby, because one may start from the runs of another."""

    def __init__(self, studies: Sequence[Path]) -> None:
        self.studies = studies

    def of(self, study: Path) -> Iterator[Leftover]:
        for folder, obstacle in self._obstacles(study).items():
            dataset = ""
            with suppress(UserError):
                dataset = folder.read_summary().data.name
            yield Leftover(
                folder.path,
                "superseded run",
                dataset,
                size_bytes(folder.path),
                last_written(folder.summary, folder.checkpoint, folder.config),
                obstacle or self._own_obstacle(folder),
                partial(self._remove, study, folder),
            )

    def _obstacles(self, path: Path) -> dict[RunFolder, str]:
        """The study's superseded runs, each with what in the study keeps it."""
        study = read_study(path)
        is_live = any(is_alive for _, is_alive in read_queues(path))
        finished = {(run.folder.path.parent, run.folder.repeat) for run in study.runs}
        obstacles = {}
        for folder in (RunFolder(path / r.folder) for r in study.absent if r.state == SUPERSEDED):
            if is_live:
                obstacles[folder] = "its study is running"
            elif (folder.path.parent, folder.repeat) not in finished:
                obstacles[folder] = "its replacement has not finished"
            else:
                obstacles[folder] = ""
        return obstacles

    def _own_obstacle(self, folder: RunFolder) -> str:
        if is_running(folder):
            return IN_USE
        if folder.path.is_symlink() or folder.path.resolve() in self._linked:
            return "linked to or from another study"
        name = f"{folder.path.parent.name}/{folder.path.name}"
        if any(name in config for config in self._configs):
            return "another run starts from it"
        return next((f"it holds your {file}" for file in _users_files(folder)), "")

    def _remove(self, study: Path, folder: RunFolder) -> str:
        try:
            with file_lock(study_lock(study), wait=False):
                obstacle = self._obstacles(study).get(folder, "it counts again")
                if obstacle := obstacle or self._own_obstacle(folder):
                    return obstacle
                with file_lock(folder.lock, wait=False):
                    doomed = _set_aside(folder.path)
        except LockHeld:
            return IN_USE
        _delete(doomed)
        return ""

    @cached_property
    def _folders(self) -> list[tuple[Path, RunFolder]]:
        return [(study, folder) for study in self.studies for folder in all_run_folders(study)]

    @cached_property
    def _linked(self) -> set[Path]:
        places = [(s.resolve() / f.path.relative_to(s), f.path.resolve()) for s, f in self._folders]
        return {target for place, target in places if place != target}

    @cached_property
    def _configs(self) -> list[str]:
        texts = []
        for _, folder in self._folders:
            with suppress(OSError):
                texts.append(folder.config.read_text(encoding="utf-8", errors="replace"))
        return texts


def cache_entries(cache: Path) -> Iterator[Leftover]:
    """All of them can be made again. The folder may also hold what is not segexp's."""
    entries = [path for path in sorted(cache.glob("slices/*/")) if _KEY.fullmatch(path.name)]
    is_busy = False
    for entry in entries:
        leases, in_use = read_leases(entry), _is_leased(entry)
        is_busy |= in_use
        yield Leftover(
            entry,
            "cached slices",
            ", ".join(sorted({lease.dataset for lease in leases.values()})) or "not recorded",
            size_bytes(entry),
            last_written(entry, *leases),
            IN_USE * in_use,
            partial(_remove_entry, entry),
        )
    # Runs take no lease on the rest, so it stays while any of them is alive.
    if surveys := [path for path in cache.glob("surveys/*.json") if _KEY.fullmatch(path.stem)]:
        folder, remove = cache / "surveys", partial(_remove_files, surveys)
        facts = size_bytes(folder), last_written(folder), IN_USE * is_busy
        yield Leftover(folder, "scan statistics", "all", *facts, remove)
    for name, path in _outdated_synthetic(cache):
        facts = size_bytes(path), last_written(path), IN_USE * is_busy
        yield Leftover(path, "outdated synthetic data", name, *facts, partial(_remove_folder, path))


def half_removed(folders: Sequence[Path]) -> Iterator[Leftover]:
    """What an interrupted `clean` had begun to delete, in these studies or this cache."""
    for folder in folders:
        for path in (*folder.glob(f"{_DOOMED}*/"), *folder.glob(f"*/{_DOOMED}*/")):
            remove = partial(_remove_folder, path)
            yield Leftover(path, "half removed", "", size_bytes(path), 0, "", remove)


def _users_files(folder: RunFolder) -> Iterator[str]:
    ours = unchanged_outputs(folder.path)
    for path in sorted(folder.path.rglob("*")):
        name = path.relative_to(folder.path).as_posix()
        is_known = path in ours or any(fnmatchcase(name, pattern) for pattern in _RUN_FILES)
        if not (is_known or path.is_dir()):
            yield name


def _is_leased(entry: Path) -> bool:
    if any(lease.beats_elsewhere(path) for path, lease in read_leases(entry).items()):
        return True
    if lock_of(entry).exists():
        try:
            with file_lock(lock_of(entry), wait=False):
                pass
        except LockHeld:
            return True
    return False


def _remove_entry(entry: Path) -> str:
    if _is_leased(entry):
        return IN_USE
    try:
        with file_lock(lock_of(entry), wait=False):
            doomed = _set_aside(entry)
            shutil.rmtree(leases_of(entry), ignore_errors=True)
    except LockHeld:
        return IN_USE
    _delete(doomed)
    return ""


def _outdated_synthetic(cache: Path) -> Iterator[tuple[str, Path]]:
    """Generated datasets that an earlier release wrote: all of a name but the newest."""
    newest: set[str] = set()
    for path in sorted(cache.glob("*/"), key=last_written, reverse=True):
        if (match := _GENERATED.fullmatch(path.name)) and Path(f"{path}.lock").exists():
            if match[1] in newest:
                yield match[1], path
            newest.add(match[1])


def _remove_files(paths: Sequence[Path]) -> str:
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise file_error("remove", path, error) from error
    return ""


def _remove_folder(path: Path) -> str:
    _delete(_set_aside(path))
    return ""


def _set_aside(path: Path) -> Path:
    """One rename, so that nobody ever sees half a folder."""
    try:
        return path.rename(path.with_name(f"{_DOOMED}{secrets.token_hex(4)}"))
    except OSError as error:
        raise file_error("remove", path, error) from error


def _delete(doomed: Path) -> None:
    try:
        shutil.rmtree(doomed)
    except OSError as error:
        raise file_error("remove", doomed, error) from error
