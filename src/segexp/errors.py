"""Errors that a user can fix. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class UserError(Exception):
    """A mistake in the user's command or files; the message names the cause and the fix."""


class Problems(UserError):
    """All that is wrong with an input, so that it can be fixed in one pass."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(list(dict.fromkeys(problems)))

    def __str__(self) -> str:
        (problems,) = self.args
        heading = [f"{len(problems)} problems:"] if len(problems) > 1 else []
        return "\n- ".join(heading + problems)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    guess = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return UserError(f"Unknown {kind} '{name}'.{guess} Choose from: {', '.join(choices)}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only one of the optional extras installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}. Install it from the segexp folder: pip install '.[{extra}]'"
        ) from error
