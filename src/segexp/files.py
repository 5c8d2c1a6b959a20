"""Writing files whole or not at all, reading those that users edit, and hashing."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
import yaml

from segexp.errors import UserError

PACKAGE = Path(__file__).parent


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
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def read_yaml(path: Path, *, as_text: bool = False) -> Any:
    """With `as_text`, scalars stay as written, so that a case named 010 is not the number 8."""
    try:
        # Given bytes, PyYAML handles byte-order marks and UTF-16 itself.
        return yaml.load(path.read_bytes(), yaml.BaseLoader if as_text else yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise UserError(f"{path} is not valid YAML: {cause}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error


def digest(*values: object) -> str:
    """A stable hash of plain values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


@cache
def source_digest(*sources: Path) -> str:
    """A hash of Python files, and of all those under folders, wherever they are installed."""
    files = [f for s in sources for f in (sorted(s.rglob("*.py")) if s.is_dir() else [s])]
    return digest([file.read_text(encoding="utf-8") for file in files])


def bundled(name: str) -> Path:
    """`conf` or `sweeps`: inside the installed package, or at the top of a source checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parents[1] / name
