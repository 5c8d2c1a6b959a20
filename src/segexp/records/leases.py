"""Which dataset a cache entry belongs to, and whether a live process uses it."""

import os
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from segexp.files import LocksUnsupported, digest, file_lock
from segexp.records.heartbeat import Heartbeat, beating, read_heartbeat

_held: dict[tuple[int, Path], ExitStack] = {}  # by the holder's id, and the entry


class Lease(Heartbeat):
    """One machine's use of an entry for one dataset."""

    dataset: str


def lease(entry: Path, dataset: str, holder: object) -> None:
    """Keep `segexp clean` from the cache folder `entry` for as long as `holder` exists."""
    key, process = (id(holder), entry), os.getpid()
    if key in _held:
        return
    record, held = Lease(dataset=dataset), ExitStack()
    with suppress(LocksUnsupported):  # there `clean` cannot lock it either, and removes nothing
        held.enter_context(file_lock(lock_of(entry), shared=True))
    path = leases_of(entry) / f"{digest(record.machine, dataset)[:16]}.json"
    held.enter_context(beating(record, path, says_ended=False))  # others here may share it
    _held[key] = held

    def release() -> None:
        if os.getpid() == process:  # a forked process must not end its parent's lease
            _held.pop(key, held).close()

    weakref.finalize(holder, release)


def lock_of(entry: Path) -> Path:
    """Beside the entry, so that removing the entry leaves it for those who wait."""
    return entry.with_name(f"{entry.name}.in-use")


def leases_of(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.leases")


def read_leases(entry: Path) -> dict[Path, Lease]:
    records = {path: read_heartbeat(path, Lease) for path in leases_of(entry).glob("[!.]*.json")}
    return {path: record for path, record in records.items() if record}
