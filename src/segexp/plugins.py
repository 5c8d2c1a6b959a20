"""Finding a class by its built-in name, or as `package.module:Class` in a user's own code."""

import importlib
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from segexp.errors import UserError, unknown_name


def is_plugin(name: str) -> bool:
    return ":" in name


def find_class(name: str, table: Mapping[str, type], base: type) -> Any:
    if not is_plugin(name):
        if name not in table:
            raise unknown_name(base.__name__.lower(), name, table)
        return table[name]
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {name}: {error}. Install its package, or put it on PYTHONPATH."
        ) from error
    # Names also come from checkpoints, which must not be able to call just anything.
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{name} must be a subclass of {base.__module__}.{base.__name__}.")
    return found


def plugin_source(name: str) -> list[Path]:
    """The user's package, or lone module, that a name points into. Empty for a built-in."""
    if not is_plugin(name):
        return []
    top = importlib.import_module(name.partition(":")[0].partition(".")[0])
    return [Path(place) for place in getattr(top, "__path__", None) or [str(top.__file__)]]
