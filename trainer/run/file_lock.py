"""An exclusive lock between processes that ends with its holder, on any file system. It is two of filelock's locks.

An `flock` ends the moment its holder does, and lasts while that process is suspended. But some network file systems
lack it, or grant it to each node apart. So the holder also takes a lease: a file that it keeps touching, and that
another node may take over once the touching has stopped for `LEASE_SECONDS`.
"""

import errno
import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import filelock

LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 30
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def _unless(codes: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


class FileLock:
    """A lock on a path. As a context manager it waits for as long as another process holds it."""

    def __init__(self, file: Path) -> None:
        self._flock = filelock.FileLock(file, thread_local=False, fallback_to_soft=False)
        self._lease = filelock.SoftFileLease(
            f"{file}.lease",
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=LEASE_SECONDS / _RENEWALS_PER_LEASE,
            thread_local=False,
        )

    def _renewed_at(self) -> float:
        """When the lease was last touched, or 0. Unlike a plain stat, opening it bypasses an NFS client's cache."""
        with suppress(FileNotFoundError), Path(self._lease.lock_file).open("rb") as stream:
            return os.fstat(stream.fileno()).st_mtime
        return 0

    def _is_left_by_this_node(self) -> bool:
        """Whether the lease's holder was on this node, and so has died, since it would still have the flock."""
        owner = self._lease.owner if self._flock.is_locked else None
        return owner is not None and owner.hostname.partition("?")[0] == socket.gethostname()

    def _take_lease(self, deadline: float) -> None:
        """Raises `Timeout` once the deadline has passed and the holder has shown that it lives."""
        first = seen = self._renewed_at()
        seen_at = time.monotonic()
        while not self._lease.is_locked:
            # filelock takes no lease over from a zombie, on a full disk, or if a power cut has left it empty.
            if self._is_left_by_this_node() or time.monotonic() - seen_at > 2 * LEASE_SECONDS:
                self._lease.force_break()
            try:
                self._lease.acquire(LEASE_SECONDS / _RENEWALS_PER_LEASE)
            except filelock.Timeout:
                if (renewed_at := self._renewed_at()) != seen:
                    seen, seen_at = renewed_at, time.monotonic()
                if time.monotonic() > deadline and seen != first:
                    raise

    def acquire(self, seconds: float = math.inf) -> bool:
        """Take the lock. Returns False if a live process still holds it after `seconds`."""
        deadline = time.monotonic() + seconds
        try:
            with _unless(_NO_FLOCK):
                self._flock.acquire(seconds)
            with _unless(_NO_ROOM):  # Making room on a full disk, as --restart does, needs the lock too.
                self._take_lease(deadline)
        except BaseException as error:
            self.release()
            if not isinstance(error, filelock.Timeout):
                raise
            return False
        return True

    def is_held(self) -> bool:
        """Return whether another holder has the lock. One that died on another node counts until its lease expires."""
        try:
            if Path(self._flock.lock_file).exists():
                with _unless(_NO_FLOCK):
                    self._flock.acquire(0.05)  # Another process may be making this same test.
            if time.time() - self._renewed_at() < LEASE_SECONDS and not self._is_left_by_this_node():
                self._lease.acquire(0.05)
        except filelock.Timeout:
            return True
        finally:
            self.release()
        return False

    def release(self) -> None:
        self._lease.release()
        self._flock.release()

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
