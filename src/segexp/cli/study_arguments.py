"""The arguments of `train` that are about a study, and that Hydra's config knows nothing of."""

from collections.abc import Sequence

from hydra.core.override_parser.types import Quote, QuotedString

from segexp.cli.compose import explaining_mistakes
from segexp.errors import UserError
from segexp.specs.naming import quote_text
from segexp.studies.sweep_files import is_study_argument, read_sweeps, typed_values

_MULTIRUN = {"-m", "--multirun", "hydra.mode=MULTIRUN"}
_DRY_RUN = {"--dry-run", "dry_run=true"}


def for_the_sweeper(arguments: Sequence[str]) -> list[str]:
    """Turn `sweeps=`, `tune=`, `--dry-run` and their like into options of the sweeper."""
    named = [argument for argument in arguments if argument.lstrip("+").startswith("sweeps=")]
    with explaining_mistakes():
        files = typed_values(quote_text(named[-1].lstrip("+"))) if named else []
    is_study = not (_MULTIRUN | _DRY_RUN).isdisjoint(arguments)
    sweep = read_sweeps(files if is_study else [])
    own = [argument for argument in arguments if is_study_argument(argument, sweep)]
    if (named or own) and not is_study:
        raise UserError(f"{[*named, *own][0]} is for a study of several runs. Add -m.")
    if own and any(one.startswith("hydra/sweeper=") for one in arguments):
        raise UserError(f"{own[0]} needs the default sweeper. Leave out hydra/sweeper=.")

    passed = [argument for argument in arguments if argument not in {*named, *own, *_DRY_RUN}]
    if _DRY_RUN.intersection(arguments):
        passed += ["--multirun", "hydra.sweeper.dry_run=true"]
    for option, texts in (("files", files), ("arguments", own)):
        if texts:
            passed.append(f"hydra.sweeper.{option}=[{','.join(map(_quoted, texts))}]")
    return passed


def _quoted(text: str) -> str:
    return QuotedString(text.replace("${", r"\${"), Quote.single).with_quotes()
