"""Clears the stale lock that a process leaves when it is killed while compiling a DeepSpeed op.

torch's lock is the mere existence of a file, so every later start would wait for it without end.
"""

import fcntl
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torch.utils.cpp_extension import get_default_build_root


@contextmanager
def compiling(operations: Collection[str]) -> Iterator[None]:
    """Wraps code that may compile these DeepSpeed ops, and first deletes their stale lock files.

    It holds a shared `flock`, which the system releases when the process ends. A process that can take that
    lock exclusively knows that no rank is compiling, so any of torch's lock files is stale.
    """
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    with ExitStack() as stack:
        # The folder may be read-only, or on a disk without locks. Operations that are built already still load.
        with suppress(OSError):
            root.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((root / "shardrun.lock").open("a+"))
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for lock in root.rglob("lock"):
                    if lock.parent.name in operations:
                        lock.unlink()
            fcntl.flock(file, fcntl.LOCK_SH)
        yield
