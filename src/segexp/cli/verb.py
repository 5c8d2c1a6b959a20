"""What every verb does alike: read `.env`, parse `key=value`, show help, and report mistakes."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TextIO

from segexp.allocator import keep_freed_memory
from segexp.environment import environment
from segexp.errors import UserError, unknown_name

if TYPE_CHECKING:
    from segexp.specs.base import Spec


MISTAKE, INTERRUPTED = 2, 130


class Command(Protocol):
    def __call__(self, arguments: Sequence[str] | None = None) -> int: ...


def command(main: Callable[[list[str]], int]) -> Command:
    """Make a function of the arguments into an entry point that returns an exit code."""

    @wraps(main)
    def guarded(arguments: Sequence[str] | None = None) -> int:
        _show_messages()
        if arguments is None:  # the process is ours
            _collect_garbage_rarely()
            keep_freed_memory()
            sys.path.append(str(Path.cwd()))  # for the user's own modules, as under `python -m`
        try:
            with env_file():
                code = main(list(sys.argv[1:] if arguments is None else arguments))
            sys.stdout.flush()
            return code
        except BrokenPipeError:  # as with `| head`; Python would flush into it again on exit
            _silence(sys.stdout)
            return 1
        except UserError as error:
            print(f"Error: {error}", file=sys.stderr)
            return MISTAKE
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return INTERRUPTED

    return guarded


@contextmanager
def env_file() -> Iterator[None]:
    """The working folder's `.env`. Names may be in any case; variables already set win."""
    values: dict[str, str | None] = {}
    if (path := Path(".env")).is_file():
        from dotenv import dotenv_values

        try:
            values = dotenv_values(path, encoding="utf-8-sig")
        except UnicodeError as error:
            raise UserError(f"{path.absolute()} is not UTF-8 text. Save it as UTF-8.") from error
    new = {name.upper(): v for name, v in values.items() if v and name.upper() not in os.environ}
    with environment(new):
        yield


def wants_help(arguments: Sequence[str]) -> bool:
    return "--help" in arguments or "-h" in arguments


def print_help(
    doc: str | None, kind: type[Spec], extra: str = "", unused: Sequence[str] = ()
) -> int:
    """`doc` is the verb's docstring: its job, then its examples."""
    options = {key: text for key, text in described_options(kind) if key not in unused}
    width = max(map(len, options)) + 2
    lines = [f"  {key:<{width}}{text}" for key, text in options.items()]
    print(doc, *[extra] * bool(extra), "Options:", *lines, sep="\n")
    return 0


def describe_groups(names: Sequence[str]) -> str:
    from segexp.files import bundled

    folders = {n: bundled("sweeps") if n == "sweeps" else bundled("conf") / n for n in names}
    groups = {name: sorted(folder.glob("*.yaml")) for name, folder in folders.items()}
    lines = [
        f"  {name:<14}{', '.join(f.stem for f in files)}" for name, files in groups.items() if files
    ]
    return "\n".join(
        ["Groups (--cfg job prints the values that your choices come to):", *lines, ""]
    )


def described_options(kind: type[Spec], prefix: str = "") -> Iterator[tuple[str, str]]:
    from segexp.specs.base import Spec

    for name, field in kind.model_fields.items():
        if isinstance(field.default, Spec):
            inner = described_options(type(field.default), f"{prefix}{name}.")
            # These two are set by a group's YAML file.
            yield from (option for option in inner if not option[0].endswith((".name", ".options")))
        elif field.description:
            yield f"{prefix}{field.alias or name}", field.description


def parse_options[Options: Spec](kind: type[Options], arguments: Sequence[str]) -> Options:
    """Flat `key=value` options. Values stay as typed, apart from `null` and `[a,b]` lists."""
    values: dict[str, Any] = {}
    known = [field.alias or name for name, field in kind.model_fields.items()]
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"'{argument}' is not of the form key=value. See --help.")
        if key not in known:
            raise unknown_name("option", key, known)
        values[key] = None if text == "null" else text
        if text.startswith("[") and text.endswith("]") and not Path(text).exists():
            values[key] = [item.strip(" '\"") for item in text[1:-1].split(",") if item.strip()]
    return kind.parse(values)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `print` finds the current stream, which a live display may have taken over.
        warning = record.levelno >= logging.WARNING
        print(
            ("Warning: " if warning else "") + record.getMessage(),
            file=sys.stderr if warning else None,
            flush=True,
        )


def _collect_garbage_rarely() -> None:
    """Searching torch's modules for cycles, on import and at exit, takes over a second."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    atexit.register(_silence, sys.stderr)  # Triton would list all that was not collected as leaks


def _silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _show_messages() -> None:
    logger = logging.getLogger("segexp")
    if not logger.handlers:
        logger.addHandler(_Messages())
        logger.setLevel(logging.INFO)
        logger.propagate = False
