"""Reading sweep files, and the arguments that override what only a sweep file holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from segexp.errors import UserError, unknown_name
from segexp.files import bundled
from segexp.specs.naming import axes_of
from segexp.specs.sweep import SweepSpec
from segexp.typed_files import read_yaml

RATE_FACTOR = "optim.lr_factor"

_DESIGN_KEYS = ("tune", "budgets", "max_seeds", "margin")


def read_sweeps(names: Sequence[str]) -> SweepSpec:
    """Several files are crossed. The first lists its axes first, and has the last word."""
    values: dict[str, Any] = {}
    for name in names:
        for key, value in read_sweep(name).model_dump(exclude_unset=True).items():
            if isinstance(value, dict) and key in values:
                values[key] |= {k: v for k, v in value.items() if k not in values[key]}
            else:
                values.setdefault(key, value)
    return SweepSpec.parse(values)


def read_sweep(name: str) -> SweepSpec:
    """A path, or a name in the working folder, in its `sweeps/`, or among the shipped ones."""
    folders = (Path(), Path("sweeps"), bundled("sweeps"))
    places = [Path(name).expanduser()]
    places += [folder / f"{name}{suffix}" for folder in folders for suffix in (".yaml", ".yml")]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        known = {file.stem for folder in folders[1:] for file in folder.glob("*.y*ml")}
        raise unknown_name("sweep", name, known)
    values = read_yaml(path, as_text=True)
    try:
        sweep = _parse(values)
        _check_names(sweep)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return sweep


def is_study_argument(argument: str, sweep: SweepSpec) -> bool:
    """Whether it sets the study's design, or narrows an axis that is no option of a run."""
    key, _, value = argument.lstrip("+").partition("=")
    named_axes = [name for name, axis in sweep.axes.items() if isinstance(axis, dict)]
    factor_axes = [RATE_FACTOR, *(f"{name}_factor" for name in sweep.factors)]
    return key in (*_DESIGN_KEYS, *named_axes, *factor_axes) or (key, value) == ("seed", "auto")


def with_arguments(sweep: SweepSpec, arguments: Sequence[str]) -> SweepSpec:
    """The sweep as these study arguments leave it."""
    values = sweep.model_dump(exclude_unset=True)
    for argument in arguments:
        key, texts = argument.lstrip("+").partition("=")[0], typed_values(argument)
        if isinstance(named := sweep.axes.get(key), dict):
            for unknown in set(texts) - named.keys():
                raise unknown_name(key, unknown, named)
            values["axes"][key] = {name: named[name] for name in texts}
        elif key.endswith("_factor"):
            values.setdefault("factors", {})[key.removesuffix("_factor")] = texts
        else:
            values[key] = texts if key == "budgets" else ",".join(texts)
    return SweepSpec.parse(values)


def typed_values(argument: str) -> list[str]:
    """The values of `key=a,b`, `key=[a,b]` or `key=a`, as text."""
    (override,) = OverridesParser.create().parse_overrides([argument])
    if override.is_discrete_sweep():
        return [str(getattr(value, "text", value)) for value in override.sweep_iterator()]
    value = override.value()
    return [str(one) for one in (value if isinstance(value, list) else [value])]


def _parse(values: object) -> SweepSpec:
    if not isinstance(values, dict):
        raise UserError(f"A sweep file has the keys {', '.join(SweepSpec.model_fields)}.")
    values = {key.lower(): value for key, value in values.items()}
    if values.get("seeds") == "auto":
        values["seed"] = values.pop("seeds")
    if values.get("seed", "auto") != "auto":
        raise UserError("'seed' can only be auto. Did you mean 'seeds'?")
    for key in values.keys() - SweepSpec.model_fields.keys():
        raise unknown_name("key", key, SweepSpec.model_fields)
    return SweepSpec.parse(values)


def _check_names(sweep: SweepSpec) -> None:
    axes = {key.lstrip("+"): list(axis) for key, axis in sweep.axes.items()}
    axes |= {f"{key}_factor": [f"{one:g}" for one in many] for key, many in sweep.factors.items()}
    for key in {key.lstrip("+") for key in sweep.fixed} & axes.keys():
        raise UserError(f"'{key}' is both fixed and an axis.")
    for key, value in sweep.baseline.items():
        if key not in axes:
            raise unknown_name("baseline axis", key, axes)
        if axes_of([f"{key}={value}"]) not in [axes_of([f"{key}={one}"]) for one in axes[key]]:
            raise unknown_name(f"baseline {key}", value, axes[key])
