"""From sweep files and the command line to a study's variants, folds and seeds."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from segexp.errors import UserError
from segexp.files import bundled
from segexp.records.folders import RunFolder
from segexp.specs.base import AxisValue
from segexp.specs.naming import axes_of, is_choice, quote_text, variant_name
from segexp.specs.sweep import SweepSpec
from segexp.studies.sweep_files import is_study_argument, read_sweeps, with_arguments

MAX_RUNS = 10_000

_REPEATS = ("seed", "data.fold")
_PRETRAINED = ("init=pretrained", "init=finetune")


@dataclass(frozen=True)
class Variant:
    """A point on one axis or, joined with `|`, on several."""

    axes: dict[str, AxisValue] = field(default_factory=dict)
    overrides: dict[str, str] = field(default_factory=dict)  # each whole, under its key
    factors: dict[str, float] = field(default_factory=dict)

    def __or__(self, other: Variant) -> Variant:
        return Variant(
            self.axes | other.axes, self.overrides | other.overrides, self.factors | other.factors
        )

    @property
    def axis_lines(self) -> list[str]:
        """The overrides that its axes' labels stand for."""
        return [line for key, line in self.overrides.items() if key in self.axes]

    def takes(self, group: str) -> bool:
        """Whether its choice in this group has options: any but the shipped ones, and `ema`."""
        keys = (group, f"{group}.name", f"{group}.architecture")
        chosen = [self.overrides[key].partition("=")[2] for key in keys if key in self.overrides]
        shipped = {file.stem for file in (bundled("conf") / group).glob("*.yaml")} - {"ema"}
        return not shipped.issuperset(chosen)

    def without(self, *prefixes: str) -> Variant:
        axes = {k: v for k, v in self.axes.items() if not k.startswith(prefixes)}
        lines = {k: v for k, v in self.overrides.items() if not k.startswith(prefixes)}
        return replace(self, axes=axes, overrides=lines)


@dataclass(frozen=True)
class Grid:
    files: list[str]
    written: SweepSpec  # as the files have it
    sweep: SweepSpec  # as the command line leaves it
    axes: dict[str, list[Variant]]
    typed: frozenset[str]  # the axes that the command line gives
    fixed: Variant  # the file's overrides for every run
    given: Variant  # the command line's
    seeds: list[AxisValue]  # these two are empty where the config decides
    folds: list[AxisValue]

    @functools.cached_property
    def settings(self) -> dict[str, AxisValue]:
        """The command line's choices that hold for every run."""
        settings = sorted(axes_of(self.given.overrides.values()).items())
        return {key: value for key, value in settings if is_choice(key) and key != "data"}

    @property
    def label(self) -> str:
        """What is swept, and under which settings."""
        own = {*map(_key, self.written.axes), *(f"{key}_factor" for key in self.written.factors)}
        own |= {"init.weights"} if "init" in own else set()
        added = [key for key, points in self.axes.items() if len(points) > 1 and key not in own]
        name = "+".join([Path(file).stem for file in self.files] + sorted(added)) or "seeds"
        return f"{name}-{variant_name(self.settings)}" if self.settings and self.axes else name

    @functools.cached_property
    def variants(self) -> dict[str, Variant]:
        if not self.axes:  # repeats of one run, which is named as it would be alone
            return _named([self.fixed | self.given | Variant(self.settings)])
        crossed = []
        for points in itertools.product(*self.axes.values()):
            # Typed axes come again, so that they too win over a file's named sets of overrides.
            typed = [p for key, p in zip(self.axes, points, strict=True) if key in self.typed]
            crossed.append(_joined(self.fixed, *points, *typed, self.given))
        return _named(_sort_out_options(_sort_out_pretraining(crossed, asked="init" in self.typed)))

    def baseline_among(self, variants: Mapping[str, Mapping[str, AxisValue]]) -> str | None:
        """None if no file names one, or the command line has left it out."""
        wanted = axes_of(f"{key}={value}" for key, value in self.sweep.baseline.items())

        def agreement(name: str) -> int:
            return sum(variants[name].get(key, ...) == value for key, value in wanted.items())

        nearest = max(variants, key=agreement)
        return nearest if agreement(nearest) else None

    def at(self, axis: str, point: Variant) -> Grid:
        """Without this axis, as if its value had been fixed."""
        axes = {key: points for key, points in self.axes.items() if key != axis}
        settled = replace(point, axes={})
        if axis in self.typed:
            return replace(self, axes=axes, given=settled | self.given)
        return replace(self, axes=axes, fixed=self.fixed | settled)

    def remakes(self, axes: Mapping[str, AxisValue], lines: Sequence[str]) -> Iterator[Variant]:
        """An earlier command's variant, under this command's settings for everything else."""
        stated, sets = {_key(line): line for line in lines}, _named_sets(self.written)
        named, own = Variant(dict(axes)), Variant()
        for key, value in axes.items():
            defined = [point for point in sets.get(key, ()) if point.axes[key] == value]
            if defined:
                named |= defined[0]
            elif key.endswith("_factor") and key not in stated and isinstance(value, int | float):
                own |= Variant(factors={key.removesuffix("_factor"): value})
            else:
                own |= Variant(overrides={key: stated.get(key, variant_name({key: value}))})
        shared = [self.given]
        if not self.axes:  # this command's choices are in its variant's name, so they may differ
            rest = {k: v for k, v in self.given.overrides.items() if k not in self.settings}
            shared.append(Variant(overrides=rest))
        for given in shared:
            yield (variant := _joined(self.fixed, named, given, own))
            if idle := [group for group in _with_options([variant]) if not variant.takes(group)]:
                yield variant.without(*(f"{group}.options" for group in idle))


def expand(files: Sequence[str], arguments: Sequence[str]) -> Grid:
    """The command line wins over the files, key by key."""
    written = read_sweeps(files)
    own = [argument for argument in arguments if is_study_argument(argument, written)]
    sweep = with_arguments(written, own)
    typed = _alternatives([argument for argument in arguments if argument not in own])
    if "seed" in typed:
        sweep = sweep.model_copy(update={"seed": None})
    if not sweep.seed and any(_key(argument) == "max_seeds" for argument in own):
        raise UserError("max_seeds has no effect without seed=auto.")
    listed = _keyed({"seed": sweep.seeds, "data.fold": sweep.folds})
    listed |= _keyed({key: axis for key, axis in sweep.axes.items() if isinstance(axis, list)})
    seeds, folds = (list(dict.fromkeys(_values((listed | typed)[key]))) for key in _REPEATS)
    typed = {key: lines for key, lines in typed.items() if key not in _REPEATS}
    if sweep.every_encoder:
        typed["init.weights"] = _encoders(typed.get("init.weights", []))

    axes = _file_axes(sweep, typed)
    axes |= {key: _axis(lines) for key, lines in typed.items() if len(lines) > 1 or key in axes}
    if any(point.overrides.get("init") in _PRETRAINED for axis in axes.values() for point in axis):
        axes |= {key: _axis(lines) for key, lines in typed.items() if key.startswith("init.")}
    most_seeds = (sweep.max_seeds or 1) if sweep.seed else 1
    repeats = max(len(seeds), most_seeds), len(folds) or 1, len(sweep.budgets)
    _refuse_too_many([*map(len, axes.values()), *repeats])
    return Grid(
        files=list(files),
        written=written,
        sweep=sweep,
        axes=axes,
        typed=frozenset(typed.keys() & axes.keys()),
        fixed=Variant(overrides=_lines(sweep.fixed)),
        given=Variant(overrides={key: lines[0] for key, lines in typed.items() if key not in axes}),
        seeds=seeds,
        folds=folds,
    )


def _alternatives(arguments: Sequence[str]) -> dict[str, list[str]]:
    """`skip=none,repeat` is `{"skip": ["skip=none", "skip=repeat"]}`."""
    found = {}
    for override in OverridesParser.create().parse_overrides(list(arguments)):
        line = str(override.input_line)
        if not override.is_sweep_override():
            found[_key(line)] = [line]
        elif override.is_discrete_sweep():
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1))
            values = [value.replace(r"\:", ":") for value in values]  # as in module:Class
            found[_key(line)] = [f"{override.get_key_element()}={value}" for value in values]
        else:
            raise UserError(f"'{line}' is a search space. Add hydra/sweeper=search.")
        if not found[_key(line)]:
            raise UserError(f"'{line}' has no values.")
    return found


def _named_sets(sweep: SweepSpec) -> dict[str, list[Variant]]:
    return {
        key: [Variant(axes_of([f"{key}={name}"]), _lines(values)) for name, values in axis.items()]
        for key, axis in sweep.axes.items()
        if isinstance(axis, dict)
    }


def _file_axes(sweep: SweepSpec, typed: Mapping[str, list[str]]) -> dict[str, list[Variant]]:
    axes, named = {}, _named_sets(sweep)
    for key, axis in sweep.axes.items():
        if key not in _REPEATS:
            axes[_key(key)] = named.get(key) or _axis(_keyed({key: list(axis)})[key])
    for key, factors in sweep.factors.items():
        if len(typed.get(key, ())) < 2:  # several typed values take the factors' place
            label = f"{key}_factor"
            shown = _values([f"{label}={factor:g}" for factor in factors])
            pairs = zip(shown, factors, strict=True)
            axes[label] = [Variant({label: name}, factors={key: factor}) for name, factor in pairs]
    return axes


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
    pretrained = [one for one in variants if one.overrides.get("init") in _PRETRAINED]
    if len(pretrained) in (0, len(variants)):
        return variants
    kept = []
    for one in variants:
        if one not in pretrained:
            kept.append(one.without("init."))
        elif asked or "init.weights" in one.overrides:
            kept.append(one)
    return kept


def _sort_out_options(variants: list[Variant]) -> list[Variant]:
    """Beside built-in parts, `GROUP.options` concerns the user's classes alone."""
    for group in _with_options(variants):
        takers = [one.takes(group) for one in variants]
        if any(takers):
            pairs = zip(variants, takers, strict=True)
            variants = [one if takes else one.without(f"{group}.options") for one, takes in pairs]
    return variants


def _with_options(variants: Sequence[Variant]) -> set[str]:
    """The groups to which every one of these variants gives options."""
    groups = [{k.partition(".")[0] for k in one.overrides if ".options" in k} for one in variants]
    return set.intersection(*groups) - {"data"}


def _named(variants: Sequence[Variant]) -> dict[str, Variant]:
    return {variant_name(variant.axes): variant for variant in variants}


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
