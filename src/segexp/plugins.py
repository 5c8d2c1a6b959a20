"""Finding a class by its built-in name, or as `package.module:Class` in a user's own code."""

import inspect
import pkgutil
import site
import sysconfig
import traceback
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from segexp.errors import UserError, unknown_name

_INSTALLED = (
    str(Path(__file__).parent),
    *site.getsitepackages(),
    sysconfig.get_path("stdlib"),
    "<",
)


def is_plugin(name: str) -> bool:
    return ":" in name


def find_class(name: str, table: Mapping[str, type], base: type) -> Any:
    if not is_plugin(name):
        if name not in table:
            raise unknown_name(base.__name__.lower(), name, table)
        return table[name]
    found = _imported(name)
    # Names also come from checkpoints, which must not be able to call just anything.
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{name} must be a subclass of {base.__module__}.{base.__name__}.")
    return found


def find_class_or_function(name: str, base: Any) -> Callable[..., Any]:
    found = _imported(name)
    return found if inspect.isfunction(found) else find_class(name, {}, base)


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Annotations stay unevaluated, since they may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def construct(name: str, kind: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a constructor with the options that a user typed."""
    with explaining_failures(f"Cannot build {name}"):
        return kind(*arguments, **options)


@contextmanager
def explaining_failures(heading: str) -> Iterator[None]:
    """Turn whatever others' code raises into one line, which says where it happened."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_INSTALLED)]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise UserError(f"{heading}: {cause or type(error).__name__}{place}.") from error


def _imported(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        fix = "Its module must be installed, in the working folder or on PYTHONPATH."
        if ".py:" in name:
            fix = "Name the module without .py, as in my_module:MyClass."
        raise UserError(f"Cannot import {name}: {error}. {fix}") from error
