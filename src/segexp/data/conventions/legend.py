"""One set of ids for label files that each number their segments or colours as they like."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import numpy as np

from segexp.data.conventions.edges import WHITE
from segexp.data.labels import MAX_CLASSES
from segexp.errors import UserError, unknown_name
from segexp.volumes.pictures import colour_name
from segexp.volumes.segments import FIRST_UNNUMBERED
from segexp.volumes.volume import Segments, Volume

OVERLAP = "+"  # joins the names of segments that cover the same voxels


@dataclass(frozen=True)
class Legend:
    """Empty where the files' own values are the ids."""

    ids: Mapping[str, int] = field(default_factory=dict)  # by `_key`
    names: Mapping[int, str] = field(default_factory=dict)
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # if segments overlap
    segments: tuple[str, ...] | None = None  # those that count; None for all
    only_class: int | None = None  # the id that both 1 and 255 stand for
    is_arbitrary: bool = False  # neither the user nor the files chose these ids

    def applied(self, labels: Volume) -> Volume:
        """The label map under these ids."""
        present = self._segments_of(labels) if self.ids else {}
        if present:
            new_ids = {value: self._id(labels, names) for value, names in present.items()}
        elif self.only_class and (value := _binary_value(labels)) and value != self.only_class:
            new_ids = {value: self.only_class}
        else:
            return labels
        size = max(int(labels.array.max()), *new_ids) + 1
        table = np.zeros(size, np.min_scalar_type(max(new_ids.values())))
        table[list(new_ids)] = list(new_ids.values())
        return replace(labels, array=table[labels.array])

    def _segments_of(self, labels: Volume) -> Mapping[int, Segments]:
        if labels.segments or labels.source.format != "pictures":
            return labels.segments
        greys = grey_segments(labels)
        return greys if segment_names([greys]) <= self.ids.keys() else {}

    def _id(self, labels: Volume, names: Segments) -> int:
        key = _key(_among(names, self.segments))
        if key and key not in self.ids:
            raise UserError(f"{labels.source.path} holds '{key}', which no class stands for.")
        return self.ids.get(key, 0)


def segment_names(files: Iterable[Mapping[int, Segments]]) -> set[str]:
    return {name.casefold() for own in files for names in own.values() for name in names}


def grey_segments(labels: Volume) -> dict[int, Segments]:
    """Among colour-coded masks, white and grey are colours too."""
    values = np.flatnonzero(np.bincount(labels.array.ravel())).tolist()
    return {value: frozenset([colour_name([value] * 3)]) for value in values if 0 < value <= WHITE}


def make_legend(
    files: Mapping[Path, Mapping[int, Segments]],
    declared: Mapping[int, str],
    chosen: Collection[str] | None = None,
    colours: Mapping[str, int] | None = None,
) -> Legend:
    """`files` gives what each file's values stand for, and `chosen` the segments that count.

    Segments go to the `declared` classes by name, or by `colours`, or else by their own numbers.
    """
    found = [entry for segments in files.values() for entry in segments.items()]
    spellings = {name.casefold(): name for _, names in reversed(found) for name in names}
    ids = {name.casefold(): label for label, name in declared.items()} | dict(colours or {})
    if not found:
        return Legend()
    if declared and not ids.keys() & spellings.keys():
        if len(declared) == len(spellings) == 1:
            return Legend(dict(zip(spellings, declared, strict=True)), declared)
        if all(value in declared for value, _ in found):
            return Legend()
    for name in chosen or ():
        if name.casefold() not in spellings.keys() | ids.keys():
            raise unknown_name("class", name, [*declared.values()] or spellings.values())
    segments = tuple(chosen) if chosen and not colours else None
    kept = _among(frozenset(spellings), segments)
    _refuse_undeclared(files, kept - ids.keys() if declared else frozenset())
    settled = ids or _own_numbers(found, kept)
    ids = settled or dict(zip(sorted(kept), count(1)))
    names = dict(declared) or {
        ids[key]: spellings[key] for key in sorted(kept, key=ids.__getitem__)
    }
    overlaps = {_key(both) for _, all_ in found if len(both := _among(all_, segments)) > 1}
    if len(names) + len(overlaps) > MAX_CLASSES:
        raise UserError(
            f"The {len(kept)} segments and their overlaps make over {MAX_CLASSES} classes. Pick "
            f"some with data.classes: {', '.join(sorted(spellings.values()))}."
        )
    legend = Legend(ids, names, segments=segments, is_arbitrary=not settled and len(kept) > 1)
    return _with_overlaps(legend, found, overlaps)


def _with_overlaps(
    legend: Legend, found: Sequence[tuple[int, Segments]], overlaps: Collection[str]
) -> Legend:
    """Each overlap is a class of its own, and each segment the region of all that it is in."""
    if not overlaps:
        return legend
    members = {_key(both): both for _, names in found if (both := _among(names, legend.segments))}
    ids, names = dict(legend.ids), dict(legend.names)
    regions = {name: [label] for label, name in names.items() if name.casefold() not in overlaps}
    regions.pop("ignore", None)
    unused = (label for label in count(1) if label not in names)
    for key in sorted(overlaps):
        label = ids.get(key) or next(unused)
        parts = [legend.names[legend.ids[name]] for name in sorted(map(str.casefold, members[key]))]
        ids[key], names[label] = label, OVERLAP.join(parts)
        for part in parts:
            regions.setdefault(part, []).append(label)
    return replace(legend, ids=ids, names=names, regions={n: tuple(i) for n, i in regions.items()})


def _own_numbers(found: Iterable[tuple[int, Segments]], kept: Segments) -> dict[str, int] | None:
    """The files' numbers, if they all agree on them."""
    pairs = {(key, value) for value, names in found if (key := _key(names)) in kept}
    numbers = dict(pairs)
    agree = len(pairs) == len(kept) == len(set(numbers.values()))
    return numbers if agree and max(numbers.values()) < FIRST_UNNUMBERED else None


def _refuse_undeclared(files: Mapping[Path, Mapping[int, Segments]], strays: Segments) -> None:
    for path, segments in files.items():
        if own := sorted(_among(frozenset().union(*segments.values()), strays)):
            advice = 'Give colours as "NAME": "#ff0000"' if own[0].startswith("rgb_") else "Add it"
            raise UserError(
                f"{path} holds '{own[0]}', which is no declared class. {advice} in dataset.json, "
                "or pick the classes that count."
            )


def _binary_value(labels: Volume) -> int | None:
    value = int(labels.array.max())
    if value == 1 or (value == WHITE and not ((labels.array > 0) & (labels.array < WHITE)).any()):
        return value
    return None


def _among(names: Segments, wanted: Collection[str] | None) -> Segments:
    if wanted is None:
        return names
    folded = {name.casefold() for name in wanted}
    return frozenset(name for name in names if name.casefold() in folded)


def _key(names: Segments) -> str:
    return OVERLAP.join(sorted({name.casefold() for name in names}))
