"""Each rank's log file."""

import faulthandler
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

_FORMAT = logging.Formatter("%(asctime)s %(levelname).1s %(message)s", "%Y-%m-%d %H:%M:%S")


@contextmanager
def logging_to(*handlers: logging.Handler, level: int) -> Iterator[None]:
    """Send shardrun's log records to these handlers within the block, and close the handlers after it."""
    logger = logging.getLogger("shardrun")
    logger.setLevel(level)
    logger.propagate = False
    for handler in handlers:
        handler.setFormatter(_FORMAT)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()


def capture_output(file: Path) -> tuple[TextIO, TextIO]:
    """Redirect this process's stdout and stderr, native code's included, to `file`. Returns the original streams."""
    file.parent.mkdir(parents=True, exist_ok=True)
    screen, errors = (os.fdopen(os.dup(number), "w", buffering=1, errors="replace") for number in (1, 2))
    with file.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    return screen, errors
