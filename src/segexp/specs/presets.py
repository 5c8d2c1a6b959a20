"""The command line's recipes in `conf/`, for the Python classes that take plain arguments."""

from collections.abc import Mapping
from typing import Any

import yaml

from segexp.files import bundled
from segexp.plugins import is_plugin
from segexp.specs.base import Part

Choice = str | Mapping[str, Any]


def choose[Chosen: Part](kind: type[Chosen], group: str, choice: Choice | Chosen) -> Chosen:
    """What `group=choice` means on the command line.

    A mapping changes the values of the option that it names, or else of the default one.
    """
    if isinstance(choice, kind):
        return choice
    values = {"name": choice} if isinstance(choice, str) else dict(choice)
    name = values.get("name", default_option(group))
    file = f"{group}/{default_option(group) if is_plugin(name) else name}"
    if not (bundled("conf") / f"{file}.yaml").is_file():
        return kind.parse(values)  # which names the choices
    if not is_plugin(name):
        values.pop("name", None)
    return kind.parse(read_config(file) | values)


def default_option(group: str) -> str:
    entries = (entry for entry in read_config("config")["defaults"] if isinstance(entry, dict))
    return next(entry[group] for entry in entries if group in entry)


def read_config(name: str) -> dict[str, Any]:
    return yaml.safe_load((bundled("conf") / f"{name}.yaml").read_bytes()) or {}
