"""Who owns a file: a verb replaces or removes only files that it wrote, and that are unchanged.

A verb writes into an empty draft folder, which is then published. A receipt in the output folder's
`.segexp` keeps the hash of each published file. Whatever has no matching receipt is the user's.
"""

import logging
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel, ValidationError

from segexp.errors import UserError
from segexp.files import (
    LocksUnsupported,
    digest,
    file_digest,
    file_error,
    file_lock,
    is_locked,
    replacing,
    write_text,
)

log = logging.getLogger(__name__)

_RECORDS = ".segexp"
_NAMES_SHOWN = 4


class _Receipt(BaseModel):
    # By path within the folder. While a file is being replaced it has two hashes, old and new.
    files: dict[str, list[str]] = {}


@dataclass(frozen=True)
class Output:
    """The files that one command writes into `folder`.

    `main_file`, such as `report.html`, tells this output from others in the folder. It is published
    last, so where it exists the rest does.

    A file of the user's that is in the way is refused, or with `overwrite` replaced. In a folder
    that segexp chose (`is_default`) the command goes on, and its own version goes under `new/`.
    """

    folder: Path
    main_file: str
    is_default: bool = False
    overwrite: bool = False

    def check(self, names: Iterable[str] = ()) -> None:
        """Before the work: refuse now if `main_file`, or one of `names`, could not be written."""
        nearest = next(p for p in (self.folder, *self.folder.parents) if os.path.lexists(p))
        if not nearest.is_dir():
            raise UserError(f"Cannot write to {self.folder}: {nearest} is a file. Give a folder.")
        if not os.access(nearest, os.W_OK):
            raise UserError(f"Cannot write to {self.folder}: Permission denied.")
        if not self.is_default:
            self._refuse(self._in_the_way(dict.fromkeys([self.main_file, *names])))

    @contextmanager
    def draft(self, *, adding: bool = False) -> Iterator[Path]:
        """Yield an empty folder, whose files move into `folder` if the block succeeds.

        This output's earlier files that the draft lacks are removed. With `adding` they stay if
        the main file comes out as before, since they still go with it.
        """
        draft = self._records / f"draft-{secrets.token_hex(6)}"
        in_use = draft.with_suffix(".lock")
        try:
            with _locked_if_possible(in_use) as can_lock:
                if can_lock:
                    self._remove_abandoned_drafts()
                draft.mkdir()
                yield draft
                self._publish(draft, adding)
        except OSError as error:
            raise file_error("write to", self.folder, error) from error
        except UserError as error:
            if str(draft) not in str(error):
                raise
            raise UserError(str(error).replace(str(draft), str(self.folder))) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                in_use.unlink()

    def published(self) -> Path:
        """Where the latest `main_file` is: under `new/` if the user's own was in the way."""
        beside = f"new/{self.main_file}"
        return self.folder / (beside if beside in _read_receipt(self._receipt) else self.main_file)

    @property
    def _records(self) -> Path:
        return self.folder / _RECORDS

    @property
    def _receipt(self) -> Path:
        return self._records / f"{digest(self.main_file)[:16]}.json"

    def _publish(self, draft: Path, adding: bool) -> None:
        files = (path for path in sorted(draft.rglob("*")) if path.is_file())
        sources = {path.relative_to(draft).as_posix(): path for path in files}
        hashes = {name: file_digest(path) for name, path in sources.items()}
        with _locked_if_possible(self._records / "lock"):
            targets = self._make_way(hashes)
            earlier = _read_receipt(self._receipt)
            written = {targets[name]: [hashes[name]] for name in sources}
            # First the receipt, so that after a crash both the old and the new files are known.
            both = {name: earlier.get(name, []) + own for name, own in written.items()}
            self._write_receipt(earlier | both)
            for name in sorted(sources, key=lambda name: name == self.main_file):
                _move(sources[name], self.folder / targets[name])
            if adding and earlier.get(self.main_file) == written.get(self.main_file):
                self._write_receipt(earlier | written)
                return
            for name in earlier.keys() - written.keys():
                if _has_content(self.folder / name, earlier[name]):
                    (self.folder / name).unlink()
                    self._remove_empty_folders(name)
            self._write_receipt(written)

    def _make_way(self, hashes: dict[str, str]) -> dict[str, str]:
        """Where each of the draft's files goes."""
        targets = {name: name for name in hashes}
        blocked = self._in_the_way(hashes)
        blocked = [name for name in blocked if not _has_content(self.folder / name, [hashes[name]])]
        if not (blocked and self.is_default):
            self._refuse(blocked)
        elif (self.folder / self.main_file).exists() and not _read_receipt(self._receipt):
            self._set_aside(blocked)
        else:
            targets |= {name: f"new/{name}" for name in blocked}
            self._refuse(self._in_the_way(targets[name] for name in blocked))
            log.warning(
                "You changed or added %s in %s, which stays as it is. The new version is in %s.",
                _listed(blocked),
                self.folder,
                self.folder / "new",
            )
        return targets

    def _set_aside(self, names: list[str]) -> None:
        """Output whose receipt is lost, or that release 0.1 wrote, may have been edited."""
        aside = self.folder / f"earlier-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        for name in sorted(names, key=lambda name: name == self.main_file):
            _move(self.folder / name, aside / name)
        log.info(
            "The files that this replaces may hold changes of yours, so they were moved to %s. "
            "Any others from before are left as they are, and no longer updated.",
            aside,
        )

    def _in_the_way(self, names: Iterable[str]) -> list[str]:
        if self.overwrite:
            return []
        receipt = _read_receipt(self._receipt)
        existing = (name for name in names if os.path.lexists(self.folder / name))
        return [
            name for name in existing if not _has_content(self.folder / name, receipt.get(name, []))
        ]

    def _refuse(self, names: list[str]) -> None:
        if names:
            raise UserError(
                f"{self.folder} holds {_listed(names)}, which segexp did not write, or which "
                "changed since. Choose another output, or add overwrite=true."
            )

    def _write_receipt(self, files: dict[str, list[str]]) -> None:
        write_text(self._receipt, _Receipt(files=files).model_dump_json(indent=1))

    def _remove_empty_folders(self, name: str) -> None:
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (self.folder / parent).rmdir()

    def _remove_abandoned_drafts(self) -> None:
        for draft in self._records.glob("draft-*/"):
            if not is_locked(in_use := draft.with_suffix(".lock")):
                shutil.rmtree(draft, ignore_errors=True)
                in_use.unlink(missing_ok=True)


def check_outputs(planned: Mapping[Output, Iterable[str]]) -> None:
    """`Output.check` for several in one chosen folder, with one message for all."""
    blocked = [
        name
        for output, names in planned.items()
        for name in output._in_the_way([output.main_file, *names])
    ]
    first = next(iter(planned))
    first._refuse(blocked)
    first.check()


def unchanged_outputs(root: Path) -> set[Path]:
    """All files under `root` that some verb published there, and that are as it left them."""
    return {
        path
        for receipt in root.rglob(f"{_RECORDS}/*.json")
        for name, hashes in _read_receipt(receipt).items()
        if _has_content(path := receipt.parents[1] / name, hashes)
    }


def _read_receipt(path: Path) -> dict[str, list[str]]:
    try:
        files = _Receipt.model_validate_json(path.read_bytes()).files
    except OSError, ValidationError:  # then no file counts as segexp's, which loses nothing
        return {}
    inside = (name for name in files if not (Path(name).is_absolute() or ".." in Path(name).parts))
    return {name: files[name] for name in inside}


def _has_content(path: Path, hashes: list[str]) -> bool:
    return bool(hashes) and path.is_file() and file_digest(path) in hashes


@contextmanager
def _locked_if_possible(path: Path) -> Iterator[bool]:
    """Without locks, two commands at once may refuse each other's files, but lose none."""
    with ExitStack() as stack:
        try:
            stack.enter_context(file_lock(path))
        except LocksUnsupported:
            is_held = False
        else:
            is_held = True
        yield is_held


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.lstat().st_dev == target.parent.stat().st_dev:
        source.replace(target)
    else:  # a subfolder that links to another disk
        with replacing(target) as scratch:
            shutil.move(source, scratch)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
