"""Loading a function that a job names as `module:function` or `file.py:function`."""

import ast
import hashlib
import inspect
import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from shardrun.trainer.config.errors import UserError


def load_function(name: str) -> Callable[..., Any]:
    """Import the user's module or run their file, and return the function. This can raise anything.

    Modules are looked for in the working directory too.
    """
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


def code_checksum(name: str) -> str:
    """Hash the code of the file that `name` points to, without its comments and layout. It must be loadable."""
    module = name.rpartition(":")[0]
    load_objective_function(name)
    file = Path(module if module.endswith(".py") else sys.modules[module].__file__ or "")
    code = ast.unparse(ast.parse(file.read_bytes())).encode() if file.suffix == ".py" else file.read_bytes()
    return hashlib.sha256(code).hexdigest()
