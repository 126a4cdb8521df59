"""The one error type for what the user can fix, and the exit statuses."""

import shlex
import sys
from enum import IntEnum


class UserError(Exception):
    """The job, the data or the hardware cannot work. The message names the cause and the remedy."""


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    REFUSED = 2
    STOPPED = 3


def install_command(extra: str) -> str:
    """By this Python, whose pip finds shardrun installed, however it got there, and adds only the extra."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"shardrun[{extra}]"])


def missing_extra(package: str, extra: str, needed_for: str) -> UserError:
    return UserError(f"{needed_for} needs {package}, which is not installed. Run: {install_command(extra)}")
