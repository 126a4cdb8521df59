"""shardrun's exception types and exit statuses, and the message for a missing extra."""

import shlex
import sys
from enum import IntEnum


class UserError(Exception):
    """The job, the data or the hardware cannot work. The message names the cause and the remedy."""


class BackendError(Exception):
    """The planned backend gives wrong results on this machine. The launcher then tries another."""


class Exit(IntEnum):
    """The exit statuses of the commands and of the ranks."""

    DONE = 0
    FAILED = 1
    REFUSED = 2
    """The job cannot work as given: a `UserError`."""
    STOPPED = 3
    """The run was stopped before its end, and can be resumed."""


def install_command(extra: str) -> str:
    """Returns the pip command for an extra. This Python's pip finds shardrun installed, and adds only the extra."""
    built_against_torch = {"flash", "causal-conv1d", "mamba-ssm"} & set(extra.split(","))
    flags = ["--no-build-isolation"] if built_against_torch else []
    return shlex.join([sys.executable, "-m", "pip", "install", *flags, f"shardrun[{extra}]"])


def missing_extra(package: str, extra: str, needed_for: str) -> UserError:
    return UserError(f"{needed_for} needs {package}, which is not installed. Run: {install_command(extra)}")


def first_line(error: BaseException | str) -> str:
    """Return the first line of an error's message without its full stop, or the error's type if it has no message."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def one_line(error: BaseException) -> str:
    """Return up to 300 characters of an error's message as one line, for libraries whose first line says too little."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
