"""What a label map's values mean: exclusive classes, regions that unite them, and `ignore`.

A network always gives a softmax over the background and the exclusive classes. A region, such as
BraTS's whole tumour, is a set of those classes, and is scored as their union.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from segexp.errors import UserError, unknown_name
from segexp.specs.data import Plan

IGNORED = 255  # the class index of voxels that nobody annotated
MAX_CLASSES = IGNORED - 1


@dataclass(frozen=True)
class LabelScheme:
    classes: Mapping[int, str]  # id to name, in the order of the network's outputs
    regions: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # name to ids
    ignore: int | None = None

    @staticmethod
    def of(plan: Plan) -> LabelScheme:
        return LabelScheme(plan.classes, plan.regions, plan.ignore_label)

    @staticmethod
    def declared(
        names: Mapping[int, str], regions: Mapping[str, Sequence[int]], ignore: int | None
    ) -> LabelScheme:
        """From a dataset's own words, where a class called `ignore` is the ignore label."""
        if ignore is None:
            ignore = next((i for i, name in names.items() if name.lower() == "ignore"), None)
        classes = {label: name for label, name in names.items() if label != ignore}
        united = {name: tuple(sorted(set(ids))) for name, ids in regions.items()}
        for name, ids in united.items():
            if not ids or 0 in ids or ignore in ids:
                raise UserError(f"The region '{name}' needs ids other than background and ignore.")
        if len(set(united.values())) < len(united):
            raise UserError("Two regions have the same ids. Remove one of them.")
        if united:  # only regions are scored, so a class outside them all is one by itself
            covered = {label for ids in united.values() for label in ids}
            united |= {name: (label,) for label, name in classes.items() if label not in covered}
        alone = {ids[0]: name for name, ids in united.items() if len(ids) == 1}
        for label in sorted({label for ids in united.values() for label in ids}):
            classes.setdefault(label, alone.get(label, f"class_{label}"))
        return LabelScheme(classes, united, ignore)

    @property
    def scored(self) -> dict[tuple[int, ...], str]:
        """The ids behind each row of a score table: the regions, or else the classes."""
        if self.regions:
            return {ids: name for name, ids in self.regions.items()}
        return {(label,): name for label, name in self.classes.items()}

    def select(self, names: Sequence[str]) -> LabelScheme:
        """Only these regions or classes, by name or id. All else becomes background."""
        known = {name.lower(): ids for ids, name in self.scored.items()}
        known |= {str(ids[0]): ids for ids in self.scored if len(ids) == 1}
        for name in names:
            if name.lower() not in known:
                raise unknown_name("class", name, self.scored.values())
        chosen = [known[name.lower()] for name in names]
        classes = {label: self.classes[label] for ids in chosen for label in ids}
        regions = {self.scored[ids]: ids for ids in chosen} if self.regions else {}
        return replace(self, classes=classes, regions=regions)

    def indexed(self) -> LabelScheme:
        """The same scheme, for the maps that `indices` gives."""
        index = {label: place for place, label in enumerate(self.classes, start=1)}
        return LabelScheme(
            {index[label]: name for label, name in self.classes.items()},
            {name: tuple(index[label] for label in ids) for name, ids in self.regions.items()},
            IGNORED,
        )

    def matched_to(self, other: LabelScheme, present: Collection[int]) -> np.ndarray:
        """A table from `other`'s indices to ours, by name, for a scan with the ids `present`.

        Ids of two datasets match where they belong to the same regions, whatever their numbers.
        """
        known = {name.lower() for name in other.scored.values()}
        ours = self
        if not other.regions and known.issuperset(map(str.lower, self.classes.values())):
            ours = LabelScheme(self.classes)
        wanted = {name.lower() for name in ours.scored.values()}
        if missing := [name for name in ours.scored.values() if name.lower() not in known]:
            raise UserError(
                f"The run segments {missing[0]}; this dataset has {', '.join(sorted(known))}. "
                f"If it is among them, name the dataset's ids: classes=[1:{missing[0]},...]."
            )
        our_rows = {own: ours._rows_with(own) for own in ours.classes}
        table = np.zeros(IGNORED + 1, np.uint8)
        table[IGNORED] = IGNORED
        for index, label in enumerate(other.classes, start=1):
            names = other._rows_with(label) & wanted
            alike = [own for own, rows in our_rows.items() if rows == names]
            if alike:
                table[index] = list(ours.classes).index(label if label in alike else alike[0]) + 1
            elif names and label in present:
                raise UserError(
                    f"This dataset has voxels that are exactly {' and '.join(sorted(names))}, and "
                    "the run has no such class. Score it on data that overlap as its own did."
                )
        return table

    def _rows_with(self, label: int) -> set[str]:
        return {name.lower() for ids, name in self.scored.items() if label in ids}

    def indices(self, labels: np.ndarray) -> np.ndarray:
        """Ids as a network's indices 1, 2, ..., or as `IGNORED`. Any other id is background."""
        table = np.zeros(max(int(labels.max()), self.ignore or 0, *self.classes) + 1, np.uint8)
        table[list(self.classes)] = range(1, len(self.classes) + 1)
        if self.ignore is not None:
            table[self.ignore] = IGNORED
        return np.stack([table.take(one_slice) for one_slice in labels])

    def ids(self, indices: np.ndarray) -> np.ndarray:
        """A network's indices as the dataset's ids."""
        ids = [0, *self.classes]
        if ids == list(range(len(ids))):
            return indices
        return np.array(ids, np.min_scalar_type(max(ids)))[indices]


def annotated_part(
    pred: np.ndarray, truth: np.ndarray, ignore: int | None = IGNORED
) -> tuple[np.ndarray, np.ndarray]:
    """Both maps with background wherever the truth is `ignore`, so that nothing there counts."""
    if ignore is None or truth.max() < ignore:
        return pred, truth
    annotated = truth != ignore
    return pred * annotated, truth * annotated


def resized_labels(labels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """(slices, rows, columns) at another size, resampled as their probabilities would be."""
    resized = np.zeros((len(labels), *size), labels.dtype)
    for index in np.flatnonzero(labels.any(axis=(1, 2))):
        resized[index] = _resized(labels[index], size)
    return resized


def places_among(old: int, new: int) -> np.ndarray:
    """Where each of `new` slices or pixels lies among `old` ones that fill the same length."""
    return ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)


def resliced_labels(labels: np.ndarray, count: int) -> np.ndarray:
    """With so many slices, each the nearest old one, which interpolation gives the most weight."""
    ties = 1e-6 * (-1) ** np.arange(count)  # go up and down by turns, or the labels would shift
    return labels[(places_among(len(labels), count) + ties).round().astype(int)]


def _resized(labels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Each new pixel takes the class with the most bilinear weight among its four sources."""
    rows, row_weights = _sources(labels.shape[0], size[0])
    columns, column_weights = _sources(labels.shape[1], size[1])
    corners = np.stack([labels[r].take(c, axis=1) for r in rows for c in columns])
    resized = corners[0]
    down, across = np.divmod(np.flatnonzero((corners[1:] != resized).any(axis=0)), size[1])
    classes = corners[:, down, across]
    weights = np.stack([r[down] * c[across] for r in row_weights for c in column_weights])
    # A tie goes to the lowest index, as in an argmax.
    votes = ((classes[:, None] == classes) * weights).sum(axis=1) - 1e-9 * classes
    resized[down, across] = np.choose(votes.argmax(axis=0), classes)
    return resized


def _sources(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """Along one axis: the two old pixels that each new one lies between, and their weights."""
    places = places_among(old, new)
    before, share = places.astype(int), places % 1
    return np.stack([before, np.minimum(before + 1, old - 1)]), np.stack([1 - share, share])
