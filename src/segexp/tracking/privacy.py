"""The one filter between a run and W&B: paths, patterns and free-form options stay here.

Such a value is left out of the config. In a name or an axis it becomes a pseudonym, so that
variants can still be told apart.
"""

import hmac
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segexp.files import digest

if TYPE_CHECKING:
    import pandas as pd

_LONGEST_NAME = 128  # W&B refuses a longer group
# These can name patients or people, whatever their type. Each covers the keys below it.
_PRIVATE_KEYS = re.compile(
    r"(output_dir|unlabelled|data\.(root|images|labels|patient_pattern|options))(\.|$)"
)
# These are a path, or else one of our own words.
_PUBLIC_VALUES = {
    "data.split": re.compile(r"kfold|overfit|ssl4mis|nnformer|nnunet|transunet"),
    "init.weights": re.compile(r"hub|epoch\d+(_step\d+)?"),
}
_SCALAR = r"(-?\d+(\.\d+)?(e[-+]?\d+)?|true|false|null|none)"
_NUMBERS_AND_FLAGS = re.compile(rf"{_SCALAR}|\[({_SCALAR}\b|[\[\], ])*\]", re.IGNORECASE)
_OPTION = re.compile(r"([\w.]+)=(.*?)(?=,[\w.]+=|$)", re.DOTALL)


def is_private(key: str, value: object) -> bool:
    text = str(value)
    if value is None or text == "null":
        return False
    if _PRIVATE_KEYS.match(key) or "/" in text or "\\" in text:
        return True
    if key in _PUBLIC_VALUES:
        return not _PUBLIC_VALUES[key].fullmatch(text)
    return "options" in key.split(".") and not _NUMBERS_AND_FLAGS.fullmatch(text)


def axis_column(axis: str) -> str:
    """W&B reads a dot as nesting."""
    return f"axis_{axis.replace('.', '_')}"


@dataclass(frozen=True)
class PrivacyFilter:
    study: Path  # its folder keeps the key of the pseudonyms
    datasets: Sequence[Mapping[str, Any]] = ()  # the `data` parts of its runs' configs

    def config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """With each of the `axes` as a flat column."""
        public = _without_private(config)
        public.pop("axes", None)
        public |= {key: self.name(config[key]) for key in ("study", "variant") if config.get(key)}
        for axis, value in config.get("axes", {}).items():
            public[axis_column(axis)] = self._pseudonym(value) if is_private(axis, value) else value
        return public

    def name(self, name: str) -> str:
        """A study's or a variant's, which by default spells out the command line."""
        name = self._text(name)
        if len(name) > _LONGEST_NAME:
            return f"{name[: _LONGEST_NAME - 9]}-{digest(name)[:8]}"
        return name

    def table(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.map(lambda cell: self.name(cell) if isinstance(cell, str) else cell)

    def allows(self, text: str) -> bool:
        return self._text(text) == text

    @cached_property
    def _folders(self) -> list[str]:
        """A dataset can be named after its folder, and its studies and verdicts after that."""
        names = set()
        for data in self.datasets:
            if data.get("root"):
                root = Path(data["root"]).expanduser()
                found = {root.name, root.resolve().name}
                names |= {name for name in found if name.lower() != data.get("name")}
        return sorted(filter(None, names), reverse=True)  # `scans-2` before `scans`

    def _text(self, text: str) -> str:
        for option in _OPTION.finditer(text):
            if is_private(*option.groups()):
                # A value can hold commas and equals signs, so all that follows may be part of it.
                text = text[: option.start(2)] + self._pseudonym(text[option.start(2) :])
                break
        for folder in self._folders:
            # With any path before it, and not as a part of an option, such as `data.fold=0`.
            mention = rf"(?:.*[/\\])?(?<![\w.=]){re.escape(folder)}(?![\w=]|\.\w)"
            if re.search(mention, text):
                text = re.sub(mention, self._pseudonym(folder), text)
        return text

    def _pseudonym(self, value: object) -> str:
        """Keyed, because a plain hash of a name can be found by trying names."""
        key_file = self.study / ".pseudonym-key"
        with suppress(FileExistsError), key_file.open("x") as file:
            file.write(secrets.token_hex())
        code = hmac.digest(key_file.read_bytes(), str(value).encode(), "sha256")
        return f"hidden-{code[:4].hex()}"


def _without_private(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    public: dict[str, Any] = {}
    for name, value in config.items():
        key = f"{prefix}{name}"
        is_section = "options" not in prefix.split(".")  # in an option, keys may be names too
        if is_section and isinstance(value, Mapping):
            public[name] = _without_private(value, f"{key}.")
        elif is_section and isinstance(value, list) and any(isinstance(v, Mapping) for v in value):
            public[name] = [_without_private(part, f"{key}.") for part in value]
        elif not is_private(key, value):
            public[name] = value
    return public
