"""Reading overrides: which are text, and the variant name and axes that they give a run."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from segexp.specs.base import AxisValue

# These say where and how a run is carried out, or which repeat it is, and not what is compared.
_NOT_CHOICES = (
    *("seed", "data.fold", "data.root", "data.images", "data.labels", "unlabelled"),
    *("study", "variant", "axes", "output_dir", "sweeps"),
    *("test", "scoring", "logger", "hydra", "reuse_across_code"),
)
_TRAINER_CHOICES = (
    *("trainer.max_steps", "trainer.max_epochs", "trainer.max_pflop", "trainer.precision"),
    *("trainer.gradient_clip_val", "trainer.accumulate_grad_batches"),
)
_PATH_KEYS = ("init.weights", "data.split", "data.root")
# Hydra's grammar refuses accents and brackets, and splits at commas; these are taken as typed.
_TEXT_KEYS = {
    *("data.root", "data.images", "data.labels", "data.patient_pattern"),
    *("unlabelled", "output_dir", "study", "variant"),
}
_SWEEPABLE_TEXT_KEYS = {"data.split", "init.weights", "sweeps"}


def quote_text(argument: str) -> str:
    """An override as Hydra needs it."""
    key, _, value = argument.partition("=")
    if "options" in key.split(".")[1:] and key[0] not in "+~":
        return f"++{argument}"  # no config lists the keywords of a user's class
    if key not in _TEXT_KEYS | _SWEEPABLE_TEXT_KEYS or value == "null" or value[:1] in "'\"":
        return argument
    datasets = key == "data.root" and all(part and Path(part).is_dir() for part in value.split(","))
    whole = (key in _TEXT_KEYS and not datasets) or Path(value).exists()
    values = [text.replace("${", r"\${") for text in ([value] if whole else value.split(","))]
    return f"{key}={','.join(QuotedString(text, Quote.single).with_quotes() for text in values)}"


def plain_values(config: DictConfig) -> dict[str, Any]:
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return {key: value for key, value in values.items() if key != "hydra"}


def is_choice(key: str) -> bool:
    group = key.partition(".")[0].partition("/")[0]
    if group == "trainer":
        return key in _TRAINER_CHOICES
    return key not in _NOT_CHOICES and group not in _NOT_CHOICES


def axes_of(overrides: Iterable[str]) -> dict[str, AxisValue]:
    axes: dict[str, AxisValue] = {}
    for override in overrides:
        key, _, text = override.lstrip("+").partition("=")
        text = text.strip("'\"")
        axes[key] = (
            Path(text).name.removesuffix(".safetensors") if key in _PATH_KEYS else _typed(text)
        )
    return axes


def variant_name(axes: Mapping[str, AxisValue]) -> str:
    return ",".join(f"{key}={_spelled(value)}" for key, value in axes.items()) or "default"


def with_names(values: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Give a single run its axes and any name it lacks, and pin paths to the working folder."""
    if not values.get("axes"):
        axes = {key: value for key, value in sorted(axes_of(overrides).items()) if is_choice(key)}
        if values.get("study") is None:
            axes.pop("data", None)  # the study is then named after it
        values = values | {"axes": axes}
    if values.get("variant") is None:
        values = values | {"variant": variant_name(values["axes"])}
    init = values.get("init")
    if isinstance(init, dict) and init.get("weights") not in (None, "hub"):
        init["weights"] = str(Path(str(init["weights"])).expanduser().absolute())
    data = values.get("data")
    for key in ("root", "split"):
        if isinstance(data, dict) and data.get(key):
            path = Path(str(data[key])).expanduser()
            if path.is_dir() if key == "root" else path.is_file():
                data[key] = str(path.absolute())
    return values


def _typed(text: str) -> AxisValue:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


def _spelled(value: AxisValue) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
