"""Clears the lock that a process leaves when it is killed while compiling one of DeepSpeed's operations.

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
    """Holds a share of a lock that ends with its process. Whoever gets all of it knows that no rank compiles."""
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
