"""A sweep file, and the local launcher's options."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from segexp.specs.base import Spec


def _as_typed(value: object) -> object:
    """A YAML list or mapping, as it would be typed on the command line."""
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_as_typed(one)}' for key, one in value.items())}}}"
    return f"[{','.join(str(_as_typed(v)) for v in value)}]" if isinstance(value, list) else value


def _dotted(values: object, prefix: str = "") -> Any:
    """`trainer: {max_steps: 5}` is `trainer.max_steps: 5`."""
    if not isinstance(values, Mapping):
        return values or {}
    flat: dict[str, object] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping) and value
        flat |= _dotted(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


Value = Annotated[str, BeforeValidator(_as_typed)]
Overrides = Annotated[dict[str, Value], BeforeValidator(_dotted)]
Axis = Annotated[list[Value] | dict[str, Overrides], Field(min_length=1)]
Budgets = Annotated[
    list[Annotated[float, Field(gt=0, le=100)]],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]


class SweepSpec(Spec):
    question: str | None = None
    """What the study asks. It heads the report."""
    axes: dict[str, Axis] = {}
    """An option and its values, or a name of your own and named sets of overrides."""
    factors: dict[str, Annotated[list[PositiveFloat], Field(min_length=1)]] = {}
    """Axes whose values multiply what the option would otherwise be."""
    baseline: Overrides = {}
    """The baseline's value on each axis; by default the first listed."""
    seeds: list[NonNegativeInt] = []
    """Every variant is trained with each of these seeds..."""
    folds: list[NonNegativeInt | Literal["all"]] = []
    """...on each of these folds."""
    seed: Literal["auto"] | None = None
    """`auto` adds seeds until the answer is precise enough."""
    max_seeds: int | None = Field(None, ge=2, le=1000)
    """The most that `seed=auto` gives a variant; 10 by default."""
    tune: Literal["lr", "none"] | None = None
    """`lr` trains each variant at its own best rate. It is the default for a sweep file."""
    budgets: Budgets = [1.0]
    """The shares of the training budget at which to compare. The largest gives the verdict."""
    fixed: Overrides = {}
    """Overrides for every run."""
    margin: PositiveFloat = 0.01
    """Smaller differences in Dice count as equivalent."""
    every_encoder: bool = False
    """Read `init.weights` as a `pretrain` run, and try each encoder that it kept."""


class LauncherSpec(Spec):
    runs_per_device: PositiveInt | None = None
    """Runs that share a GPU, 1 by default. Without a GPU, runs at a time: up to one per core."""
    runs_per_process: PositiveInt = 1
    """Above 1, a process whose run succeeded takes another, and saves starting CUDA again."""
    cores: PositiveInt | None = None
    """Cores to divide among the runs; by default all that this process may use."""
