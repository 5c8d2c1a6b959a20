"""From sweep files and the command line to a study's variants, folds and seeds."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from segexp.errors import UserError, unknown_name
from segexp.files import bundled, read_yaml
from segexp.records.folders import RunFolder
from segexp.specs.base import AxisValue
from segexp.specs.naming import axes_of, is_choice, quote_text, variant_name
from segexp.specs.sweep import SweepSpec

MAX_RUNS = 10_000

_REPEATS = ("seed", "data.fold")
_PRETRAINED = "init=pretrained"


@dataclass(frozen=True)
class Variant:
    """A point on one axis or, joined with `|`, on several."""

    axes: dict[str, AxisValue] = field(default_factory=dict)
    overrides: dict[str, str] = field(default_factory=dict)  # each whole, under its key
    factors: dict[str, float] = field(default_factory=dict)

    def __or__(self, other: "Variant") -> "Variant":
        return Variant(
            self.axes | other.axes, self.overrides | other.overrides, self.factors | other.factors
        )


@dataclass(frozen=True)
class Grid:
    label: str  # what is swept, and under which settings
    sweep: SweepSpec
    variants: dict[str, Variant]
    baseline: str | None  # None if no file names one, or the command line has left it out
    seeds: list[AxisValue]  # these two are empty where the config decides
    folds: list[AxisValue]


def expand(files: Sequence[str], arguments: Sequence[str]) -> Grid:
    """The command line wins over the files, key by key."""
    sweep = _merged([read_sweep(name) for name in files])
    typed = _alternatives(arguments)
    listed = _keyed({"seed": sweep.seeds, "data.fold": sweep.folds})
    listed |= _keyed({key: axis for key, axis in sweep.axes.items() if isinstance(axis, list)})
    seeds, folds = (list(dict.fromkeys(_values((listed | typed)[key]))) for key in _REPEATS)
    typed = {key: lines for key, lines in typed.items() if key not in _REPEATS}
    if sweep.every_encoder:
        typed["init.weights"] = _encoders(typed.get("init.weights", []))

    axes = _file_axes(sweep, typed)
    name = "+".join([Path(file).stem for file in files] + _added_axes(typed, axes)) or "seeds"
    axes |= {key: _axis(lines) for key, lines in typed.items() if len(lines) > 1 or key in axes}
    if any(point.overrides.get("init") == _PRETRAINED for axis in axes.values() for point in axis):
        axes |= {key: _axis(lines) for key, lines in typed.items() if key.startswith("init.")}
    given = {key: lines[0] for key, lines in typed.items() if key not in axes}
    settings = dict(sorted(axes_of(given.values()).items()))
    settings = {key: value for key, value in settings.items() if is_choice(key) and key != "data"}
    if not axes:  # repeats of one run, which is named as it would be alone
        axes, settings = {"": [Variant(settings)]}, {}

    _refuse_too_many([*map(len, axes.values()), len(seeds) or 1, len(folds) or 1])
    first, last = Variant(overrides=_lines(sweep.fixed)), Variant(overrides=given)
    # Typed axes come last, so that they too win over a file's named sets of overrides.
    crossed = [
        _joined(first, *points, *(p for key, p in zip(axes, points, strict=True) if key in typed))
        | last
        for points in itertools.product(*axes.values())
    ]
    variants = _named(_sort_out_pretraining(crossed, asked="init" in typed))
    label = f"{name}-{variant_name(settings)}" if settings else name
    return Grid(label, sweep, variants, _baseline(sweep, variants), seeds, folds)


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
        if not isinstance(values, dict):
            raise UserError(f"A sweep file has the keys {', '.join(SweepSpec.model_fields)}.")
        values = {key.lower(): value for key, value in values.items()}
        for key in values.keys() - SweepSpec.model_fields.keys():
            raise unknown_name("key", key, SweepSpec.model_fields)
        sweep = SweepSpec.parse(values)
        _check_names(sweep)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return sweep


def _check_names(sweep: SweepSpec) -> None:
    axes = _file_axes(sweep, {})
    for key in sweep.fixed.keys() & axes.keys():
        raise UserError(f"'{key}' is both fixed and an axis.")
    for key, value in sweep.baseline.items():
        if key not in axes:
            raise unknown_name("baseline axis", key, axes)
        known = [point.axes[key] for point in axes[key]]
        if _values([f"{key}={value}"])[0] not in known:
            raise unknown_name(f"baseline {key}", value, map(str, known))


def _merged(sweeps: Sequence[SweepSpec]) -> SweepSpec:
    """Several files are crossed, and the first has the last word."""
    values: dict[str, object] = {}
    for sweep in reversed(sweeps):
        for key, value in sweep.model_dump(exclude_unset=True).items():
            earlier = values.get(key)
            values[key] = value | earlier | value if isinstance(earlier, dict) else value
    return SweepSpec.parse(values)


def _alternatives(arguments: Sequence[str]) -> dict[str, list[str]]:
    """`skip=none,repeat` is `{"skip": ["skip=none", "skip=repeat"]}`."""
    found = {}
    for override in OverridesParser.create().parse_overrides(list(arguments)):
        line = str(override.input_line)
        if not override.is_sweep_override():
            found[_key(line)] = [line]
        elif override.is_discrete_sweep():
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1))
            found[_key(line)] = [f"{override.get_key_element()}={value}" for value in values]
        else:
            raise UserError(f"'{line}' is a search space. Add hydra/sweeper=search.")
        if not found[_key(line)]:
            raise UserError(f"'{line}' has no values.")
    return found


def _file_axes(sweep: SweepSpec, typed: Mapping[str, list[str]]) -> dict[str, list[Variant]]:
    axes = {}
    for key, axis in sweep.axes.items():
        if isinstance(axis, dict):
            points = zip(_values([f"{key}={name}" for name in axis]), axis.values(), strict=True)
            axes[key] = [Variant({key: name}, _lines(values)) for name, values in points]
        elif key not in _REPEATS:
            axes[_key(key)] = _axis(_keyed({key: axis})[key])
    for key, factors in sweep.factors.items():
        if len(typed.get(key, ())) < 2:  # several typed values take the factors' place
            label = f"{key}_factor"
            shown = _values([f"{label}={factor:g}" for factor in factors])
            pairs = zip(shown, factors, strict=True)
            axes[label] = [Variant({label: name}, factors={key: factor}) for name, factor in pairs]
    return axes


def _added_axes(typed: Mapping[str, list[str]], axes: Mapping[str, object]) -> list[str]:
    own = {*axes, *["init.weights"] * ("init" in axes)}
    return sorted(key for key, lines in typed.items() if len(lines) > 1 and key not in own)


def _axis(lines: Sequence[str]) -> list[Variant]:
    """Two files can have one name, so a repeated label is numbered."""
    values, points = _values(lines), []
    for index, (line, value) in enumerate(zip(lines, values, strict=True)):
        repeats = values[:index].count(value)
        label = f"{value} ({repeats + 1})" if repeats else value
        points.append(Variant({_key(line): label}, {_key(line): line}))
    return points


def _encoders(lines: Sequence[str]) -> list[str]:
    if len(lines) != 1:
        raise UserError("This sweep needs init.weights=FOLDER, the folder of one `pretrain` run.")
    run = RunFolder(Path(lines[0].partition("=")[2].strip("'\"")).expanduser())
    if not (files := run.kept_encoders()):
        raise UserError(f"{run.encoders} holds no encoders. init.weights needs a `pretrain` run.")
    return [quote_text(f"init.weights={file}") for file in files]


def _sort_out_pretraining(variants: list[Variant], *, asked: bool) -> list[Variant]:
    """`init.*` concerns the pretrained variants alone, and a file's need weights to take part."""
    pretrained = [one for one in variants if one.overrides.get("init") == _PRETRAINED]
    if len(pretrained) in (0, len(variants)):
        return variants
    kept = []
    for one in variants:
        if one not in pretrained:
            axes = {k: v for k, v in one.axes.items() if not k.startswith("init.")}
            lines = {k: v for k, v in one.overrides.items() if not k.startswith("init.")}
            kept.append(replace(one, axes=axes, overrides=lines))
        elif asked or "init.weights" in one.overrides:
            kept.append(one)
    return kept


def _named(variants: Sequence[Variant]) -> dict[str, Variant]:
    return {variant_name(variant.axes): variant for variant in variants}


def _baseline(sweep: SweepSpec, variants: Mapping[str, Variant]) -> str | None:
    wanted = axes_of(f"{key}={value}" for key, value in sweep.baseline.items())

    def agreement(name: str) -> int:
        return sum(variants[name].axes.get(key, ...) == value for key, value in wanted.items())

    nearest = max(variants, key=agreement)
    return nearest if agreement(nearest) else None


def _refuse_too_many(sizes: Sequence[int]) -> None:
    if math.prod(sizes) > MAX_RUNS:
        raise UserError(f"That is more than {MAX_RUNS:,} runs, the limit for one command.")


def _joined(*points: Variant) -> Variant:
    return functools.reduce(Variant.__or__, points)


def _keyed(values: Mapping[str, Sequence[object]]) -> dict[str, list[str]]:
    return {key: [quote_text(f"{key}={one}") for one in many] for key, many in values.items()}


def _lines(values: Mapping[str, str]) -> dict[str, str]:
    return {_key(key): quote_text(f"{key}={value}") for key, value in values.items()}


def _key(line: str) -> str:
    return line.lstrip("+").partition("=")[0]


def _values(lines: Sequence[str]) -> list[AxisValue]:
    return [value for line in lines for value in axes_of([line]).values()]
