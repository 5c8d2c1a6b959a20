"""Writing files whole or not at all, locking and hashing."""

import json
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import portalocker
import xxhash

from segexp.errors import UserError

PACKAGE = Path(__file__).parent

log = logging.getLogger(__name__)


class LockHeld(UserError):
    """Another process holds the lock."""


class LocksUnsupported(UserError):
    """The file system has no `flock`."""


def file_error(action: str, path: Path | str, error: OSError) -> UserError:
    """Name `path` and the cause. An `OSError` itself may have neither a file name nor a number."""
    cause = error.strerror or str(error) or type(error).__name__
    return UserError(f"Cannot {action} {path}: {cause}.")


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` on success and disappears on failure.

    `durable` also survives a power cut, at the cost of waiting for the disk.
    """
    # The suffix is kept, because writers choose their format by it.
    scratch = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            if durable:
                with scratch.open("rb+") as written:
                    os.fsync(written.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise file_error("write", path, error) from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


@contextmanager
def file_lock(
    path: Path, *, shared: bool = False, wait: bool = True, waiting_message: str = ""
) -> Iterator[None]:
    """Hold a lock that ends with the process, however that ends. The empty file means nothing.

    Any number of processes can hold a `shared` lock. Without `wait`, raises `LockHeld`.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    except OSError as error:
        raise file_error("write to", path.parent, error) from error
    kind = portalocker.LOCK_SH if shared else portalocker.LOCK_EX
    with file:
        if not _acquire(file, kind | portalocker.LOCK_NB):
            if not wait:
                raise LockHeld(f"Another process is working in {path.parent}.")
            if waiting_message:
                log.info("%s", waiting_message)
            _acquire(file, kind)
        try:
            yield
        finally:
            portalocker.unlock(file)  # closing would leave it to any process forked meanwhile


def is_locked(path: Path) -> bool:
    """Whether a live process holds `file_lock(path)` for itself alone. Writes nothing."""
    try:
        with path.open("rb") as file:
            return not _acquire(file, portalocker.LOCK_SH | portalocker.LOCK_NB)
    except OSError, LocksUnsupported:
        return False


def _acquire(file: IO[bytes], flags: portalocker.LockFlags) -> bool:
    try:
        portalocker.lock(file, flags)
    except portalocker.AlreadyLocked:
        return False
    except portalocker.LockException as error:
        raise LocksUnsupported(
            f"The file system of {Path(file.name).parent} cannot lock files, so two commands "
            "could spoil each other's work there. Choose a folder on another one (output_dir for "
            "runs, SEGEXP_CACHE for the cache), or have it mounted with flock."
        ) from error
    return True


def digest(*values: object) -> str:
    """A stable hash of plain values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def file_digest(path: Path) -> str:
    """A hash of a file's bytes."""
    hasher = xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            while block := file.read(2**20):
                hasher.update(block)
    except OSError as error:
        raise file_error("read", path, error) from error
    return hasher.hexdigest()


def bundled(name: str) -> Path:
    """`conf` or `sweeps`: inside the installed package, or at the top of a source checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parents[1] / name
