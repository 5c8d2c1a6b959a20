"""The names that a report shows for variants, datasets and classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from segexp.errors import UserError, unknown_name
from segexp.reporting.scores import Scores
from segexp.reporting.study import Study
from segexp.specs.naming import variant_name
from segexp.typed_files import read_yaml


@dataclass(frozen=True)
class DisplayNames:
    """By the name of a variant, of one choice such as `skip=none`, of a dataset or of a class."""

    names: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, given: str | Sequence[str]) -> Self:
        """From a YAML file's path, or from entries such as `skip=none:Plain`."""
        if isinstance(given, str) and (":" not in given or Path(given).expanduser().is_file()):
            names = read_yaml(Path(given).expanduser(), as_text=True)
            if not isinstance(names, dict) or not all(isinstance(v, str) for v in names.values()):
                raise UserError(f"{given} needs a line for each name, such as `skip=none: Plain`.")
        else:
            names = {}
            for entry in [given] if isinstance(given, str) else given:
                name, colon, shown = entry.rpartition(":")
                if not colon:
                    raise UserError(
                        f"names needs NAME:SHOWN, as in skip=none:Plain, not '{entry}'."
                    )
                names[name.strip()] = shown.strip()
        if blank := [name for name, shown in names.items() if not shown]:
            raise UserError(f"names gives '{blank[0]}' an empty name.")
        return cls(names)

    def require_known(self, studies: Sequence[Study]) -> None:
        known = set()
        for study in studies:
            known |= {study.runs[0].summary.data.name, study.name, *study.classes, *study.variants}
            known |= {variant_name({k: v}) for a in study.variants.values() for k, v in a.items()}
        for name in self.names:
            if name not in known:
                raise unknown_name("name", name, known)

    def of(self, name: str) -> str:
        return self.names.get(name, name)

    def choice(self, axis: str, value: Any) -> str:
        return self.of(variant_name({axis: value}))

    def variant(self, name: str, axes: Mapping[str, Any]) -> str:
        choices = [variant_name({axis: value}) for axis, value in axes.items()]
        if name in self.names or name != ",".join(choices) or not self.names.keys() & choices:
            return self.of(name)
        return ", ".join(map(self.of, choices))

    def applied(self, scores: Scores) -> Scores:
        variants = {name: self.variant(name, axes) for name, axes in scores.variants.items()}
        classes = {name: self.of(name) for name in scores.classes}
        for shown in (list(variants.values()), list(classes.values())):
            if repeated := [name for name in shown if shown.count(name) > 1]:
                raise UserError(f"names would show two things as '{repeated[0]}'.")
        # Two studies of one dataset can be told apart by their own names.
        dataset = self.names.get(scores.study.name) or self.of(scores.dataset)
        return replace(scores.renamed(variants), dataset=dataset, classes=classes)
