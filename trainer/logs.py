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
    """Sends all that this process and its libraries print to `file`. Returns the real output and error streams."""
    file.parent.mkdir(parents=True, exist_ok=True)
    screen, errors = (os.fdopen(os.dup(number), "w", buffering=1, errors="replace") for number in (1, 2))
    with file.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    return screen, errors
