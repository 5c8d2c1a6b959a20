"""From a run's resolved spec back to overrides that would make it."""

from collections.abc import Iterator, Mapping
from typing import Any

from segexp.cli.compose import CONF, compose_values
from segexp.specs.train import TrainSpec

# These name a run or say which repeat it is, which a study decides for itself.
_OF_ONE_RUN = ("study", "variant", "axes", "seed", "data.fold")


def overrides_for(spec: TrainSpec) -> dict[str, Any]:
    """Group options where there are any that fit, then each value that still differs."""
    wanted = dict(_leaves(spec.model_dump(mode="json")))
    groups = {key: name for key, name in spec.axes.items() if _is_option(key, name)}
    composed = _compose(groups)
    for key in TrainSpec.model_fields:
        name = wanted.get(f"{key}.name")
        if name != composed.get(f"{key}.name") and _is_option(key, name):
            groups[key] = name
    composed = _compose(groups)
    return groups | {
        key if key in composed else f"+{key}": value
        for key, value in wanted.items()
        if key.partition(".")[0] not in _OF_ONE_RUN and key not in _OF_ONE_RUN
        if key not in composed or composed[key] not in _spellings(value)
    }


def _is_option(group: str, name: object) -> bool:
    return any(file.stem == name for file in CONF.glob("*/*.yaml") if file.parent.name == group)


def _compose(groups: Mapping[str, object]) -> dict[str, Any]:
    return dict(_leaves(compose_values("config", [f"{k}={v}" for k, v in groups.items()])))


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _spellings(value: Any) -> list[Any]:
    """A square size may be given as one number."""
    is_square = isinstance(value, list) and len(value) == 2 and value[0] == value[1]
    return [value, value[0]] if is_square else [value]
