"""One set of ids for label files that each number their segments or colours as they like."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import numpy as np

from segexp.data.conventions.edges import WHITE
from segexp.data.labels import MAX_CLASSES
from segexp.errors import UserError, unknown_name
from segexp.volumes.pictures import colour_name
from segexp.volumes.segments import FIRST_UNNUMBERED, is_wanted
from segexp.volumes.volume import Segments, Volume

OVERLAP = "+"  # joins the names of segments that cover the same voxels

Contents = Mapping[int, Segments]  # what each value of one file stands for


@dataclass(frozen=True)
class Legend:
    """Empty where the files' own values are the ids. Names are compared in any case."""

    ids: Mapping[str, int] = field(default_factory=dict)  # by `_key`
    names: Mapping[int, str] = field(default_factory=dict)
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # if segments overlap
    chosen: tuple[str, ...] | None = None  # the classes that count; None for all
    # A colour or a segment, to its class's name or to nothing for the background.
    aliases: Mapping[str, str] = field(default_factory=dict)
    only_class: int | None = None  # the id that both 1 and 255 stand for
    is_arbitrary: bool = False  # neither the user nor the files chose these ids

    @property
    def segments(self) -> list[str] | None:
        """Those worth reading; None for all."""
        return None if self.chosen is None else [*self.chosen, *self.aliases]

    def classes_of(self, segments: Segments) -> Segments:
        names = (self.aliases.get(name.casefold(), name) for name in segments)
        return frozenset(name for name in names if name and is_wanted(name, self.chosen))

    def applied(self, labels: Volume) -> Volume:
        """The label map under these ids."""
        if contents := self._contents_of(labels):
            new_ids = {value: self._id(labels, segments) for value, segments in contents.items()}
        elif self.only_class and (value := _binary_value(labels)) and value != self.only_class:
            new_ids = {value: self.only_class}
        else:
            return labels
        size = max(int(labels.array.max()), *new_ids) + 1
        table = np.zeros(size, np.min_scalar_type(max(new_ids.values())))
        table[list(new_ids)] = list(new_ids.values())
        return replace(labels, array=table[labels.array])

    def _contents_of(self, labels: Volume) -> Contents:
        if not self.ids:
            return {}
        if labels.segments or labels.source.format != "pictures":
            return labels.segments
        greys = grey_segments(labels)
        return greys if segment_names([greys]) <= {*self.ids, *self.aliases} else {}

    def _id(self, labels: Volume, segments: Segments) -> int:
        key = _key(self.classes_of(segments))
        if key and key not in self.ids:
            raise UserError(f"{labels.source.path} holds '{key}', which no class stands for.")
        return self.ids.get(key, 0)


def segment_names(files: Iterable[Contents], aliases: Mapping[str, str] | None = None) -> set[str]:
    found = {name.casefold() for own in files for names in own.values() for name in names}
    return {(aliases or {}).get(name, name).casefold() for name in found}


def grey_segments(labels: Volume) -> dict[int, Segments]:
    """Among colour-coded masks, white and grey are colours too."""
    values = np.flatnonzero(np.bincount(labels.array.ravel())).tolist()
    return {value: frozenset([colour_name([value] * 3)]) for value in values if 0 < value <= WHITE}


def make_legend(
    files: Mapping[Path, Contents],
    declared: Mapping[int, str],
    chosen: Collection[str] = (),
    aliases: Mapping[str, str] | None = None,
) -> Legend:
    """Segments go to the `declared` classes by name or alias, or else by their own numbers."""
    present, aliases = segment_names(files.values()), aliases or {}
    ids = {name.casefold(): label for label, name in declared.items()}
    if not present:
        return Legend()
    if declared and not present & {*ids, *aliases}:
        if len(declared) == len(present) == 1:
            aliases = dict(zip(present, declared.values(), strict=True))
        elif all(value in declared for contents in files.values() for value in contents):
            return Legend()
    for name in chosen:
        if name.casefold() not in (ids or present):
            raise unknown_name("class", name, declared.values() or present)

    legend = Legend(chosen=tuple(chosen) or None, aliases=aliases)
    found = [
        (path, value, classes)
        for path, contents in files.items()
        for value, segments in contents.items()
        if (classes := legend.classes_of(segments))
    ]
    if declared:
        _refuse_undeclared(found, ids)
        legend = replace(legend, ids=ids, names=declared)
    else:
        legend = _numbered(legend, found)
    return _with_overlaps(legend, [classes for _, _, classes in found if len(classes) > 1])


def _numbered(legend: Legend, found: Collection[tuple[Path, int, Segments]]) -> Legend:
    """By the files' own numbers if they all agree on them, and else by the alphabet."""
    spellings: dict[str, str] = {}
    for name in sorted(name for _, _, classes in found for name in classes):
        spellings.setdefault(name.casefold(), name)
    pairs = {(_key(classes), value) for _, value, classes in found if len(classes) == 1}
    ids = dict(pairs)
    agree = len(pairs) == len(spellings) == len(set(ids.values())) == len(ids)
    are_own = agree and max(ids.values()) < FIRST_UNNUMBERED
    if not are_own:
        ids = dict(zip(sorted(spellings), count(1)))
    ids = dict(sorted(ids.items(), key=lambda entry: entry[1]))
    names = {label: spellings[key] for key, label in ids.items()}
    return replace(legend, ids=ids, names=names, is_arbitrary=not are_own and len(ids) > 1)


def _with_overlaps(legend: Legend, overlaps: Iterable[Segments]) -> Legend:
    """Each overlap is a class of its own, and each segment the region of all that it is in."""
    members = {_key(both): sorted(map(str.casefold, both)) for both in overlaps}
    if not members:
        return legend
    if len(legend.ids.keys() | members.keys()) > MAX_CLASSES:
        raise UserError(
            f"The segments and their overlaps make over {MAX_CLASSES} classes. Pick some with "
            f"data.classes: {', '.join(legend.names.values())}."
        )
    ids, names = dict(legend.ids), dict(legend.names)
    regions = {
        name: [i] for i, name in names.items() if name.casefold() not in {*members, "ignore"}
    }
    unused = (label for label in count(1) if label not in names)
    for key in sorted(members):
        label = ids.get(key) or next(unused)
        parts = [names[ids[name]] for name in members[key]]
        ids[key], names[label] = label, OVERLAP.join(parts)
        for part in regions.keys() & parts:
            regions[part].append(label)
    return replace(legend, ids=ids, names=names, regions={n: tuple(i) for n, i in regions.items()})


def _refuse_undeclared(found: Iterable[tuple[Path, int, Segments]], ids: Collection[str]) -> None:
    for path, _, classes in found:
        for name in sorted(classes):
            if name.casefold() not in ids:
                value = name.replace("rgb_", "#")
                raise UserError(
                    f"{path} holds '{name}', which is no declared class. Add it to dataset.json, "
                    f'as in "CLASS": "{value}", or pick the classes that count.'
                )


def _binary_value(labels: Volume) -> int | None:
    value = int(labels.array.max())
    if value == 1 or (value == WHITE and not ((labels.array > 0) & (labels.array < WHITE)).any()):
        return value
    return None


def _key(names: Segments) -> str:
    return OVERLAP.join(sorted({name.casefold() for name in names}))
