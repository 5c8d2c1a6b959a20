"""A variant's runs as validated specs. Imports no torch, so that a typo is answered at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf

from segexp.errors import UserError
from segexp.specs.base import AxisValue
from segexp.specs.naming import plain_values, with_names
from segexp.specs.train import TrainSpec
from segexp.studies.grid import Grid, Variant

Compose = Callable[[list[str]], DictConfig]


class Cell:
    """One point of the grid. It is composed once, because that is slow."""

    def __init__(self, name: str, variant: Variant, compose: Compose) -> None:
        self.name, self.variant = name, variant
        self._config = config = compose(list(variant.overrides.values()))
        self.given_name, self.seed, self.fold = config.variant, config.seed, config.data.fold
        for key, factor in variant.factors.items():
            value = OmegaConf.select(config, key)
            if type(value) not in (int, float):
                raise UserError(f"'{key}' has no number for a factor to multiply.")
            scaled = round(value * factor) if isinstance(value, int) else value * factor
            OmegaConf.update(config, key, scaled)

    def first_spec(self, grid: Grid) -> TrainSpec:
        return self.spec((grid.folds or [self.fold])[0], (grid.seeds or [self.seed])[0])

    def spec(self, fold: AxisValue, seed: AxisValue) -> TrainSpec:
        # Updating is enough for values that follow `${seed}`.
        self._config.seed, self._config.data.fold = seed, fold
        values = plain_values(self._config) | {"variant": self.name, "axes": self.variant.axes}
        return TrainSpec.parse(with_names(values, ()))


def compose_cells(grid: Grid, compose: Compose) -> list[Cell]:
    cells, specs = [], []
    for name, variant in grid.variants.items():
        with naming_variant(name, len(grid.variants)):
            cell = Cell(name, variant, compose)
            if cell.given_name is not None:
                if len(grid.variants) > 1:
                    raise UserError("variant= names one variant, and this study has several.")
                cell.name = str(cell.given_name)
            specs.append(cell.first_spec(grid))
            cells.append(cell)
    for key in ("study", "output_dir"):
        if len({getattr(spec, key) for spec in specs}) > 1:
            raise UserError(f"The variants of a study cannot differ in {key}=.")
    return cells


def updated(spec: TrainSpec, **changes: Any) -> TrainSpec:
    """With other values. A group takes a dict of its own."""
    values = spec.model_dump()
    for key, change in changes.items():
        values[key] = values[key] | change if isinstance(change, dict) else change
    return TrainSpec.parse(values)


@contextmanager
def naming_variant(variant: str, variants: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise (UserError(f"In {variant}: {error}") if variants > 1 else error) from None
