"""A study's runs as validated specs. Imports no torch, so that a typo is answered at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from segexp.errors import UserError
from segexp.specs.base import AxisValue
from segexp.specs.naming import plain_values, quote_text, with_names
from segexp.specs.train import TrainSpec
from segexp.studies.grid import Grid, Variant

Compose = Callable[[list[str]], DictConfig]


@dataclass(frozen=True)
class Cell:
    spec: TrainSpec
    overrides: list[str]  # what makes this spec again, for launchers that compose it themselves


def compose_cells(grid: Grid, compose: Compose) -> list[Cell]:
    """Seed by seed, so that a study cut short still has every variant."""
    cells: list[list[Cell]] = []
    study = None
    for name, variant in grid.variants.items():
        with naming_variant(name, len(grid.variants)):
            config, overrides = _compose_variant(variant, compose)
            if config.variant is not None and len(grid.variants) > 1:
                raise UserError("variant= names one variant, and this study has several.")
            if study not in (None, config.study or study):
                raise UserError("The variants of a study cannot differ in study=.")
            study = study or config.study or f"{config.data.name}-{grid.label}"
            names = {"study": study, "variant": config.variant or name}
            overrides += [quote_text(f"{key}={value}") for key, value in names.items()]
            overrides.append(f"++axes={_as_dict(variant.axes)}")
            repeats = product(grid.seeds or [config.seed], grid.folds or [config.data.fold])
            cells.append([])
            # Composing is slow, and updating is enough for values that follow `${seed}`.
            for config.seed, config.data.fold in repeats:
                values = plain_values(config) | names | {"axes": variant.axes}
                repeat = [f"seed={config.seed}", f"data.fold={config.data.fold}"]
                cells[-1].append(Cell(TrainSpec.parse(with_names(values, ())), overrides + repeat))
    ordered = [cell for of_variant in cells for cell in of_variant]
    if len({cell.spec.output_dir for cell in ordered}) > 1:
        raise UserError("The variants of a study cannot differ in output_dir=.")
    return sorted(ordered, key=lambda cell: (cell.spec.seed, str(cell.spec.data.fold)))


@contextmanager
def naming_variant(variant: str, variants: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise (UserError(f"In {variant}: {error}") if variants > 1 else error) from None


def _compose_variant(variant: Variant, compose: Compose) -> tuple[DictConfig, list[str]]:
    overrides = list(variant.overrides.values())
    config = compose(overrides)
    for key, factor in variant.factors.items():
        value = OmegaConf.select(config, key)
        if type(value) not in (int, float):
            raise UserError(f"'{key}' has no number for a factor to multiply.")
        scaled = round(value * factor) if isinstance(value, int) else value * factor
        OmegaConf.update(config, key, scaled)
        overrides.append(f"{key}={scaled}")
    return config, overrides


def _as_dict(axes: dict[str, AxisValue]) -> str:
    def spelled(value: Any) -> str:
        if isinstance(value, str):
            return QuotedString(value.replace("${", r"\${"), Quote.single).with_quotes()
        return "null" if value is None else str(value)

    return f"{{{','.join(f'{key}:{spelled(value)}' for key, value in axes.items())}}}"
