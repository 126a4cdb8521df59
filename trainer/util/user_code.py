"""Loading a function that a job names as `module:function` or `file.py:function`."""

import ast
import hashlib
import inspect
import runpy
import site
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from shardrun.trainer.util.errors import UserError


def load_function(name: str) -> Callable[..., Any]:
    """Imports the user's module, from the working directory too, or runs their file. Their code may raise anything."""
    module, _, function = name.rpartition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return (runpy.run_path(module) if module.endswith(".py") else vars(import_module(module)))[function]


def load_objective_function(name: str) -> Callable[..., Any]:
    """Load the function that the job names as its objective, or raise `UserError`."""
    try:
        function = load_function(name)
        inspect.signature(function)
    except (Exception, SystemExit) as error:
        cause = f"there is no {error}" if isinstance(error, KeyError) else f"{type(error).__name__}: {error}"
        raise UserError(
            f"The objective {name} cannot be loaded ({cause}). Give module:function or file.py:function."
        ) from None
    return function


def source_checksum(file: Path) -> str:
    """Hash a module's code, without its comments and layout."""
    code = file.read_bytes()
    with suppress(SyntaxError, ValueError):  # It is compiled, or is never run as it is.
        code = ast.unparse(ast.parse(code)).encode()
    return hashlib.sha256(code).hexdigest()


def _imported_names(file: Path, module: str) -> Iterator[str]:
    """Yields the absolute name of everything that a module imports, anywhere in its code. Not all are modules."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    depth = len(package.split(".")) if package else 0
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level <= depth:
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{source}.{alias.name}" for alias in node.names)


def _own_modules(name: str, package: str) -> Iterator[tuple[str, Path]]:
    """Yields the name and file of each module that importing `name` runs, except installed ones outside `package`."""
    top, *inner = name.split(".")
    try:
        spec = None if top in (*sys.stdlib_module_names, "shardrun") else find_spec(top)
    except ValueError:  # It was imported without a spec, as `__main__` is.
        return
    libraries = [*site.getsitepackages(), site.getusersitepackages()]
    for depth in range(len(inner) + 1):
        if spec is None:
            return
        if spec.has_location and spec.origin:
            if top != package and any(map(Path(spec.origin).is_relative_to, libraries)):
                return
            yield ".".join([top, *inner[:depth]]), Path(spec.origin)
        places = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(inner[depth], places) if depth < len(inner) else None


def code_checksums(name: str) -> tuple[str, dict[str, str]]:
    """Hash the file that `name` points to and, by their names, the user's own modules that it imports.

    The function must be loadable. Installed libraries are left out, so that upgrading one stops no run.
    """
    source = name.rpartition(":")[0]
    load_objective_function(name)
    module = "" if source.endswith(".py") else source
    file = Path(sys.modules[module].__file__ or "" if module else source)
    imported, unread = dict[str, str](), [(module, file)]
    while unread:
        importer, code = unread.pop()
        for wanted in _imported_names(code, importer):
            for found, path in _own_modules(wanted, module.partition(".")[0]):
                if found not in imported and path != file:
                    imported[found] = source_checksum(path)
                    unread.append((found, path))
    return source_checksum(file), imported
