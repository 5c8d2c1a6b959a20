"""Hydra composes the config; this turns it into a typed spec, and its errors into messages."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from segexp.cli.verb import described_options, env_file
from segexp.errors import UserError, unknown_name
from segexp.files import bundled
from segexp.plugins import is_plugin
from segexp.specs.base import Spec, instead_of_target
from segexp.specs.naming import plain_values, quote_text, with_names
from segexp.specs.presets import default_option
from segexp.specs.train import TrainSpec
from segexp.typed_files import describe_yaml_error

if TYPE_CHECKING:
    from segexp.records.folders import RunFolder

CONF = bundled("conf")
_TAKE_PLUGINS = (
    *("model", "block", "stem", "downsampling", "upsampling", "skip", "lateral"),
    *("loss", "optim", "augment", "callbacks", "data"),
)
_RESOLVERS: dict[str, Callable[..., Any]] = {
    "if": lambda test, then, otherwise: then if test else otherwise,
    "equal": lambda first, second: first == second,
    "is_plugin": is_plugin,
}
_EXTRAS = {"submitit_slurm": "slurm", "optuna": "search"}


def register_defaults(name: str, kind: type[Spec]) -> None:
    """A spec's defaults are the base of its config, so that each is stated once."""
    defaults = OmegaConf.create(kind().model_dump(mode="json"))
    for group in defaults.values():
        if OmegaConf.is_dict(group) and "options" in group:
            OmegaConf.set_struct(group.options, False)  # so that a new key needs no `+`
    ConfigStore.instance().store(name, defaults)


def register_plugins(overrides: Iterable[str]) -> None:
    """Make `loss=module:Class` an option of its group, as if a YAML file had named it."""
    for override in overrides:
        key, _, text = override.lstrip("+").partition("=")
        group, _, field = key.partition(".")
        if field == "_target_":
            raise UserError(instead_of_target(group, text))
        for name in re.findall(r"[\w.]+:[\w.]+", text) if key in _TAKE_PLUGINS else ():
            # The recipe's other values stay: the rate, the augmentations, the U-Net's options.
            base = [default_option(key), "_self_"] if key in ("model", "optim", "augment") else []
            values = {"model": {"architecture": name}} if key == "model" else {"name": name}
            package = "_global_" if key == "model" else None
            ConfigStore.instance().store(name, {"defaults": base, **values}, key, package)


register_defaults("train_defaults", TrainSpec)
for _name, _resolver in _RESOLVERS.items():
    OmegaConf.register_new_resolver(f"segexp.{_name}", _resolver, replace=True)


def compose_values(
    config_name: str, overrides: Sequence[str], config_dir: str | Path | None = None
) -> dict[str, Any]:
    register_plugins(overrides)
    quoted = list(map(quote_text, overrides))
    if config_dir:
        folder = QuotedString(f"file://{Path(config_dir).absolute()}", Quote.single).with_quotes()
        quoted.append(f"hydra.searchpath=[{folder}]")
    with explaining_mistakes(), initialize_config_dir(str(CONF), version_base="1.3"):
        return plain_values(compose(config_name, quoted))


def configure(*overrides: str, config_dir: str | Path | None = None) -> TrainSpec:
    """The spec that `segexp train` would make of these arguments."""
    return single_run(compose_values("config", overrides, config_dir), overrides)


def typed_keys(overrides: Iterable[str]) -> set[str]:
    return {override.lstrip("+").partition("=")[0] for override in overrides}


def single_run(values: dict[str, Any], overrides: Sequence[str]) -> TrainSpec:
    """In a study, the U-Net's options may be meant for another variant. Here they are mistakes."""
    spec = TrainSpec.parse(with_names(values, overrides))
    typed = typed_keys(overrides)
    if idle := sorted(typed.intersection(spec.unused_options())):
        raise UserError(f"'{idle[0]}' has no effect on {spec.model.architecture}. Leave it out.")
    spec.data.refuse_idle_context(typed)
    if spec.init.name == "finetune":
        from segexp.runs.transfer.finetuning import refuse_overruled

        refuse_overruled(spec, typed)
    return spec


def fit(*overrides: str, config_dir: str | Path | None = None) -> RunFolder:
    """Train from Python, as `fit("data=acdc", "data.root=ACDC", "skip=repeat")`."""
    with env_file():
        spec = configure(*overrides, config_dir=config_dir)
        from segexp.runs.job import prepare
        from segexp.runs.run import run

        job = prepare(spec)
        run(job)
    return job.folder


@contextmanager
def explaining_mistakes(kind: type[Spec] = TrainSpec) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        if extra := _EXTRAS.get(choice):
            raise UserError(
                f"This needs the {extra} extra. In the segexp folder: pip install '.[{extra}]'"
            ) from None
        if not (group and error.options):
            raise UserError(str(error).splitlines()[0]) from None
        raise unknown_name(group, choice, error.options) from None
    except yaml.YAMLError as error:
        raise UserError(describe_yaml_error(error)) from None
    except OverrideParseException as error:
        raise UserError(
            f"Cannot read '{error.override}'. Write key=value, and put a value with unusual "
            "characters in quotes: \"key='value'\"."
        ) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_reworded(str(error) or str(error.__cause__), kind)) from None


def _reworded(message: str, kind: type[Spec]) -> str:
    if match := re.match(r"Could not override '(.+?)'", message):
        if match[1] in ("hydra.sweeper.files", "hydra.sweeper.dry_run"):
            return "sweeps= and --dry-run need the default sweeper. Leave out hydra/sweeper=."
        known = [*kind.model_fields, *dict(described_options(kind)), "experiment", "sweeps"]
        nearest = difflib.get_close_matches(match[1], known, n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else "--help lists the options."
        return f"Unknown option '{match[1]}'. {hint}"
    if match := re.match(r"Ambiguous value for argument '(.+)'", message):
        return f"'{match[1]}' has several values. Add -m to run a study, or write a list as [a,b]."
    return message.strip().splitlines()[0]
