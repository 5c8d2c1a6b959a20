"""Reading the YAML and JSON files that people type. Both libraries let a repeated key win."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from segexp.errors import UserError
from segexp.files import file_error


def read_yaml(path: Path, *, as_text: bool = False) -> Any:
    """With `as_text`, scalars stay as written, so that a case named 010 is not the number 8."""
    # Given bytes, PyYAML handles byte-order marks and UTF-16 itself.
    content = _read_bytes(path)
    try:
        _check_nodes(path, yaml.compose(content, yaml.BaseLoader))
        values = yaml.load(content, yaml.BaseLoader if as_text else yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(describe_yaml_error(error, path)) from error
    _check_sections(path, values)
    return values


def read_json(path: Path) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _refuse_repeats(path, (key for key, _ in pairs))
        return dict(pairs)

    try:
        values = json.loads(_read_bytes(path), object_pairs_hook=mapping)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    _check_sections(path, values)
    return values


def describe_yaml_error(error: yaml.YAMLError, path: Path | None = None) -> str:
    """One line. Hydra's own reader refuses a repeated key, and names the file in its error."""
    cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
    return f"{path or 'A config file'} is not valid YAML: {cause}"


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise file_error("read", path, error) from error


def _check_nodes(path: Path, root: yaml.Node | None) -> None:
    waiting, seen = [root], set()
    while waiting:
        node = waiting.pop()
        if node in seen:  # an alias
            continue
        seen.add(node)
        if isinstance(node, yaml.MappingNode):
            keys = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            _refuse_repeats(path, keys)
            waiting += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value


def _check_sections(path: Path, values: object) -> None:
    """Top-level keys are read in any case, so `Fixed` repeats `fixed`."""
    if isinstance(values, dict):
        _refuse_repeats(path, (str(key).strip().lower() for key in values))


def _refuse_repeats(path: Path, keys: Iterable[str]) -> None:
    for key, count in Counter(keys).items():
        if count > 1:
            raise UserError(f"{path} repeats the key '{key}'. Merge its entries, or remove one.")
