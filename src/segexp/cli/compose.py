"""Hydra composes the config; this turns it into a typed spec, and its errors into messages."""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from segexp.cli.verb import described_options, load_env
from segexp.errors import UserError, unknown_name
from segexp.files import bundled
from segexp.specs.base import Spec
from segexp.specs.naming import plain_values, quote_text, with_names
from segexp.specs.train import TrainSpec

if TYPE_CHECKING:
    from segexp.records.folders import RunFolder

CONF = bundled("conf")
_EXTRAS = {"submitit_slurm": "slurm", "optuna": "search"}


def register_defaults(name: str, kind: type[Spec]) -> None:
    """A spec's defaults are the base of its config, so that each is stated once."""
    ConfigStore.instance().store(name, kind().model_dump(mode="json"))


register_defaults("train_defaults", TrainSpec)
OmegaConf.register_new_resolver("if", lambda test, then, otherwise: then if test else otherwise)
OmegaConf.register_new_resolver("equal", lambda first, second: first == second)


def compose_values(
    config_name: str, overrides: Sequence[str], config_dir: str | Path | None = None
) -> dict[str, Any]:
    quoted = list(map(quote_text, overrides))
    if config_dir:
        folder = QuotedString(f"file://{Path(config_dir).absolute()}", Quote.single).with_quotes()
        quoted.append(f"hydra.searchpath=[{folder}]")
    with explaining_mistakes(), initialize_config_dir(str(CONF), version_base="1.3"):
        return plain_values(compose(config_name, quoted))


def configure(*overrides: str, config_dir: str | Path | None = None) -> TrainSpec:
    """The spec that `segexp train` would make of these arguments."""
    return TrainSpec.parse(with_names(compose_values("config", overrides, config_dir), overrides))


def fit(*overrides: str, config_dir: str | Path | None = None) -> "RunFolder":
    """Train from Python, as `fit("data=acdc", "data.root=ACDC", "skip=repeat")`."""
    load_env()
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
