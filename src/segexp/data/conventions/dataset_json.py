"""The `dataset.json` of nnU-Net and the Decathlon."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from segexp.data.conventions.masks import MAX_LABEL_ID
from segexp.data.readers.base import keyword
from segexp.errors import UserError
from segexp.typed_files import read_json
from segexp.volumes.pictures import colour_name

_COLOUR = re.compile(r"#[0-9a-f]{6}", re.IGNORECASE)
_WHOLE_NUMBER = TypeAdapter(int)


@dataclass(frozen=True)
class DatasetJson:
    name: str | None = None
    channels: tuple[str, ...] = ()
    file_ending: str = ""
    label_names: Mapping[int, str] = field(default_factory=dict)  # empty where there are regions
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    ignore_label: int | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)  # as in `Legend`


def read_dataset_json(root: Path) -> DatasetJson:
    """The description in this folder; an empty one if it has none."""
    path = next((path for path in root.iterdir() if path.name.lower() == "dataset.json"), None)
    if path is None:
        return DatasetJson()
    try:
        fields = {key.strip().lower(): value for key, value in read_json(path).items()}
        channels = _channels(fields.get("channel_names") or fields.get("modality") or {})
        labels, aliases = _without_aliases(fields["labels"])
        entries = [_label_entry(path, *entry) for entry in labels.items()]
        file_ending = fields.get("file_ending", "").strip().lower()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path} is not an nnU-Net or Decathlon description: it needs 'labels' with a "
            "whole-number id, a colour, a segment's name or a list of such for each class."
        ) from error

    entries = [(name, ids) for name, ids in entries if ids != (0,)]
    if min(len({n.lower() for n, _ in entries}), len({ids for _, ids in entries})) < len(entries):
        raise UserError(f"{path} uses a label's name or id twice.")
    ignored = next((ids for name, ids in entries if name.lower() == "ignore"), (None,))
    if len(ignored) > 1:
        raise UserError(f"{path}: the ignore label is one id, not a list.")
    named = {name: ids for name, ids in entries if ids != ignored}
    has_regions = any(len(ids) > 1 for ids in named.values())
    return DatasetJson(
        name="".join(filter(str.isprintable, str(fields.get("name") or ""))).strip() or None,
        channels=channels,
        file_ending=file_ending,
        label_names={} if has_regions else dict(sorted((ids[0], n) for n, ids in named.items())),
        regions=named if has_regions else {},
        ignore_label=ignored[0],
        aliases=aliases,
    )


def _channels(entries: Any) -> tuple[str, ...]:
    """Numbered, or else in the file's order."""
    if isinstance(entries, list):
        return tuple(map(keyword, entries))
    is_numbered = all(key.strip().isdecimal() for key in entries)
    keys = sorted(entries, key=int) if is_numbered else entries
    return tuple(keyword(entries[key]) for key in keys)


def _without_aliases(labels: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """`"artery": "#ff0000"` and `"tumour": ["GTV", "GTV-1"]` take the lowest free ids."""
    listed = {name: value if isinstance(value, list) else [value] for name, value in labels.items()}
    worded = {
        name: values
        for name, values in listed.items()
        if values and not name.strip().isdecimal() and all(map(_is_word, values))
    }
    taken = {str(value) for values in listed.values() for value in values}
    unused = (label for label in count(1) if str(label) not in taken)
    numbered, aliases = dict(labels), {}
    for name, words in worded.items():
        is_background = name.strip().lower() == "background"
        numbered[name] = 0 if is_background else next(unused)
        for word in map(str.strip, words):
            alias = colour_name(bytes.fromhex(word[1:])) if _COLOUR.fullmatch(word) else word
            aliases[alias.casefold()] = "" if is_background else name.strip()
    return numbered, aliases


def _is_word(value: object) -> bool:
    return isinstance(value, str) and any(letter.isalpha() or letter == "#" for letter in value)


def _label_entry(path: Path, key: str, value: Any) -> tuple[str, tuple[int, ...]]:
    # Decathlon maps ids to names, and nnU-Net names to ids.
    name, listed = (
        (value, key) if key.strip().isdecimal() and isinstance(value, str) else (key, value)
    )
    listed = listed if isinstance(listed, list) else [listed]
    ids = tuple(sorted(set(map(_WHOLE_NUMBER.validate_python, listed))))
    if not (ids and 0 <= ids[0] <= ids[-1] <= MAX_LABEL_ID and name.strip()):
        raise UserError(f"{path}: label '{key}' needs a name, and an id from 0 to {MAX_LABEL_ID}.")
    return name.strip(), ids
