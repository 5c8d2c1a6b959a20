"""Main effects and interactions of crossed axes, as groups of variants to contrast."""

import math
from collections.abc import Hashable, Iterator, Mapping
from itertools import combinations, product

Choice = tuple[str, Hashable]  # an axis, and a level of it
Pairs = list[tuple[Hashable, Hashable]]  # of variants: one with a choice, and one without


def diagonals(first: Pairs, second: Pairs) -> tuple[list[Hashable], list[Hashable]]:
    """The groups whose means differ by half of `first`'s mean difference minus `second`'s."""
    plus = [pair[0] for pair in first] + [pair[1] for pair in second]
    minus = [pair[1] for pair in first] + [pair[0] for pair in second]
    return plus, minus


class Factorial:
    """Variants, each with its level of every axis. Effects are against the baseline's levels."""

    def __init__(self, variants: Mapping[str, Mapping[str, Hashable]], baseline: str) -> None:
        self._reference = variants[baseline]
        names = dict.fromkeys(axis for levels in variants.values() for axis in levels)
        found = {a: list(dict.fromkeys(v.get(a) for v in variants.values())) for a in names}
        self.levels = {axis: levels for axis, levels in found.items() if len(levels) > 1}
        self._cells = {
            tuple(levels.get(axis) for axis in self.levels): name
            for name, levels in variants.items()
        }
        cells = math.prod(map(len, self.levels.values()))
        self.is_crossed = len(self.levels) > 1 and cells == len(self._cells) == len(variants)

    def main_effects(self) -> Iterator[tuple[Choice, Pairs]]:
        """Each choice, with the pairs of variants that differ in it alone."""
        for choice in self._choices():
            yield choice, self._pairs(choice, {})

    def interactions(self) -> Iterator[tuple[Choice, Choice, Pairs, Pairs]]:
        """Two choices, and the first one's pairs with the second and without it."""
        for first, second in combinations(self._choices(), 2):
            axis, level = second
            if axis != first[0]:
                without = {axis: self._reference.get(axis)}
                yield first, second, self._pairs(first, {axis: level}), self._pairs(first, without)

    def _choices(self) -> list[Choice]:
        return [
            (axis, level)
            for axis, levels in self.levels.items()
            for level in levels
            if level != self._reference.get(axis)
        ]

    def _pairs(self, choice: Choice, fixed: Mapping[str, Hashable]) -> Pairs:
        def variants(axis: str, level: Hashable) -> list[str]:
            held = {**fixed, axis: level}
            ranges = [[held[a]] if a in held else levels for a, levels in self.levels.items()]
            return [self._cells[cell] for cell in product(*ranges)]

        axis, level = choice
        reference = variants(axis, self._reference.get(axis))
        return list(zip(variants(axis, level), reference, strict=True))
