"""The one error type for what the user can fix, and the exit statuses."""

from enum import IntEnum


class UserError(Exception):
    """The job, the data or the hardware cannot work. The message names the cause and the remedy."""


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    REFUSED = 2
    STOPPED = 3


def missing_extra(package: str, extra: str, needed_for: str) -> UserError:
    return UserError(
        f"{needed_for} needs {package}, which is not installed. "
        f'In the shardrun checkout, run: pip install ".[{extra}]"'
    )
