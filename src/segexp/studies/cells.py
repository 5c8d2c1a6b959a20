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

Compose = Callable[[list[str]], DictConfig]  # quick when it is given the same overrides again


class Cell:
    """One point of the grid, which gives a spec for any fold and seed."""

    def __init__(self, name: str, variant: Variant, compose: Compose) -> None:
        self.name, self.variant, self._compose = name, variant, compose
        config = self._config()
        self.given_name, self.seed, self.fold = config.variant, config.seed, config.data.fold

    def first_spec(self, grid: Grid) -> TrainSpec:
        return self.spec((grid.folds or [self.fold])[0], (grid.seeds or [self.seed])[0])

    def spec(self, fold: AxisValue, seed: AxisValue) -> TrainSpec:
        config = self._config()
        config.seed, config.data.fold = seed, fold  # enough for values that follow `${seed}`
        values = plain_values(config) | {"variant": self.name, "axes": self.variant.axes}
        return TrainSpec.parse(with_names(values, ()))

    def _config(self) -> DictConfig:
        config = self._compose(list(self.variant.overrides.values()))
        for key, factor in self.variant.factors.items():
            value = OmegaConf.select(config, key)
            if type(value) not in (int, float):
                raise UserError(f"'{key}' has no number for a factor to multiply.")
            scaled = round(value * factor) if isinstance(value, int) else value * factor
            OmegaConf.update(config, key, scaled)
        return config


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
