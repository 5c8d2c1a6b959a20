"""Hashes of Python code: of segexp's own, and of all that a `module:Class` name brings in.

Imports are followed in the source text, and nothing is run. So every process gets the same answer,
whatever it has imported so far.
"""

import ast
import importlib.metadata
import importlib.util
import inspect
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType

from segexp.errors import UserError
from segexp.files import digest, file_digest, file_error

log = logging.getLogger(__name__)

_REFERENCE = re.compile(r"([^\W\d]\w*(?:\.\w+)*):[^\W\d][\w.]*")
# Every run stands on these, and its summary gives their versions.
_FOUNDATIONS = {"segexp", "torch", "numpy", "pytorch_lightning", *sys.stdlib_module_names}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_DOCUMENTED = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_HASH_LENGTH = 16

# Each module's hash when this process was first seen to have imported it. A reload has a new spec.
_imported: dict[str, tuple[ModuleSpec | None, str]] = {}


def code_digest(*sources: Path) -> str:
    """A hash of Python files, and of all those under folders, without comments and docstrings."""
    files = [f for s in sources for f in (sorted(s.rglob("*.py")) if s.is_dir() else [s])]
    return digest([_source_digest(_read(file)) for file in files])


def user_code(values: object) -> dict[str, str]:
    """The modules that `module:Class` strings in these plain values name, and those they import.

    A user's module gives its hash, and an installed library its version.
    """
    found: dict[str, str] = {}
    waiting, seen = list(_named_modules(values)), set()
    while waiting:
        name = waiting.pop()
        library, parent = name.partition(".")[0], name.rpartition(".")[0]
        if name in seen or library in _FOUNDATIONS:
            continue
        seen.add(name)
        if version := _library_version(library):
            found[library] = version
        elif own := _module_digest(name):
            found[name] = own
            waiting += _imported_by(name)
        waiting += [parent] if parent else []
    return dict(sorted(found.items()))


def edited_since(recorded: Mapping[str, str]) -> list[str]:
    """The modules of an earlier `user_code` that are here, and are not what they were."""
    today = {name: _library_version(name) or _module_digest(name) for name in recorded}
    return [name for name, now in today.items() if now not in (None, recorded[name])]


def warn_if_edited(recorded: Mapping[str, str], weights: Path | str) -> None:
    if edited := edited_since(recorded):
        log.warning(
            "The code of %s has changed since %s was trained, so its results may be wrong. "
            "Restore that code, or train it again.",
            ", ".join(edited),
            weights,
        )


def require_current(code: Mapping[str, str]) -> None:
    """Python does not read a module again after an edit, so a run would get the old code."""
    for name in code:
        module, (spec, first_seen) = sys.modules.get(name), _imported.get(name, (None, code[name]))
        if module and spec and module.__spec__ is spec and first_seen != code[name]:
            raise UserError(
                f"{spec.origin} was edited after this process imported it. Reload it with "
                "importlib.reload, or restart Python."
            )


def _named_modules(values: object) -> Iterator[str]:
    if isinstance(values, str):
        if match := _REFERENCE.fullmatch(values):
            yield match[1]
    elif isinstance(values, Mapping | list | tuple):
        for value in values.values() if isinstance(values, Mapping) else values:
            yield from _named_modules(value)


def _find(name: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, this imports no parent package."""
    if module := sys.modules.get(name):
        return getattr(module, "__spec__", None)
    parent, _, own = name.rpartition(".")
    if not parent:
        return importlib.util.find_spec(name)
    package = _find(parent)
    folders = list(package.submodule_search_locations or ()) if package else []
    spec = PathFinder.find_spec(own, folders)
    if spec and not spec.has_location:  # a folder without __init__.py
        spec.submodule_search_locations = [str(Path(folder, own)) for folder in folders]
    return spec


def _file(name: str) -> Path | None:
    spec = _find(name)
    origin = spec.origin if spec else getattr(sys.modules.get(name), "__file__", None)
    return Path(origin) if origin and Path(origin).is_file() else None


def _library_version(library: str) -> str | None:
    spec = None if "." in library else _find(library)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    if any(_LIBRARY_FOLDERS.intersection(Path(place).parts) for place in places):
        return _released_version(library)
    return None


@cache
def _released_version(library: str) -> str | None:
    """None if it was installed from a folder, whose code changes under one version."""
    try:
        distribution = importlib.metadata.distribution(library)
    except importlib.metadata.PackageNotFoundError:
        names = importlib.metadata.packages_distributions().get(library)
        if not names:
            return None
        distribution = importlib.metadata.distribution(min(names))
    origin = distribution.read_text("direct_url.json") or ""
    if '"dir_info"' in origin:
        return None
    commit = f" {digest(origin)[:_HASH_LENGTH]}" if '"vcs_info"' in origin else ""
    return f"version {distribution.version}{commit}"


def _module_digest(name: str) -> str | None:
    file, module = _file(name), sys.modules.get(name)
    if file is None:
        return _typed_in_digest(module) if module and name == "__main__" else None
    found = _source_digest(_read(file)) if file.suffix == ".py" else file_digest(file)
    found = found[:_HASH_LENGTH]
    if module and (name not in _imported or _imported[name][0] is not module.__spec__):
        _imported[name] = module.__spec__, found
    return found


def _typed_in_digest(module: ModuleType) -> str:
    """A notebook has no file, so its functions and classes give their bytecode."""
    own = [v for v in vars(module).values() if getattr(v, "__module__", None) == module.__name__]
    methods = [member for one in own if inspect.isclass(one) for member in vars(one).values()]
    functions = [inspect.unwrap(getattr(one, "fget", one)) for one in (*own, *methods)]
    parts = [
        _bytecode(f.__code__) + repr(f.__defaults__) for f in functions if inspect.isfunction(f)
    ]
    return digest(sorted(parts))[:_HASH_LENGTH]


def _bytecode(code: CodeType) -> str:
    constants = [_bytecode(one) if inspect.iscode(one) else repr(one) for one in code.co_consts]
    return digest(code.co_code.hex(), code.co_names, constants)


def _imported_by(name: str) -> list[str]:
    """Inside functions too. Some names are no modules, as in `from helper import SCALE`."""
    file = _file(name)
    if file is None or file.suffix != ".py":
        return []
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    names = _imports(_read(file), package)
    if None in names:  # so it may be any module beside it
        beside = (f"{package}.{other.stem}" for other in file.parent.glob("*.py"))
        names |= {other.lstrip(".").removesuffix(".__init__") for other in beside}
    return [name for name in names if name]


@cache
def _imports(source: bytes, package: str) -> frozenset[str | None]:
    """None stands for one whose name is known only at run time."""
    names: set[str | None] = set()
    for node in ast.walk(_parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names |= {f"{base}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Call) and _is_dynamic_import(node):
            wanted = node.args[0].value if isinstance(node.args[0], ast.Constant) else None
            names.add(wanted if isinstance(wanted, str) and not wanted.startswith(".") else None)
    return frozenset(names)


def _is_dynamic_import(call: ast.Call) -> bool:
    called = getattr(call.func, "attr", getattr(call.func, "id", None))
    return called in ("import_module", "__import__") and bool(call.args)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise file_error("read", file, error) from error


def _parse(source: bytes) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError, ValueError:  # importing it will say where
        return ast.Module([ast.Expr(ast.Constant(source))], [])


@cache
def _source_digest(source: bytes) -> str:
    tree = _parse(source)
    _drop_docstrings(tree)
    return digest(ast.unparse(tree))  # unlike the tree, its text is the same in the next Python


def _drop_docstrings(
    node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef,
) -> None:
    """Those of attributes too: any string that stands alone."""
    node.body = [statement for statement in node.body if not _is_text(statement)]
    for statement in node.body:
        if isinstance(statement, _DOCUMENTED):
            _drop_docstrings(statement)


def _is_text(statement: ast.stmt) -> bool:
    value = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(value, ast.Constant) and isinstance(value.value, str)
