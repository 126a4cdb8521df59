"""An exclusive lock between processes that ends with its holder, on any file system.

It is `flock` where the file system has that. Lustre without the `flock` mount option and NFS without its lock
service do not, and some others grant it to each node apart. There the lock is a lease: a file that its holder keeps
touching, and that anyone may take over once the touching has stopped.
"""

import errno
import fcntl
import math
import os
import threading
import time
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Self

from shardrun.trainer.run.mounts import flock_stays_on_this_node

LEASE_SECONDS = 60.0
_RENEWALS_PER_LEASE = 30
_POLL_SECONDS = 0.05
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class _Lease:
    """A lock that is held for as long as a thread keeps updating a file's modification time."""

    def __init__(self, file: Path) -> None:
        self._file, self._token, self._released = file, uuid.uuid4().hex, threading.Event()

    def _renewed_at(self) -> int | None:
        """Return the file's mtime in nanoseconds. Unlike a plain stat, opening it bypasses an NFS client's cache."""
        try:
            with self._file.open("rb") as stream:
                return os.fstat(stream.fileno()).st_mtime_ns
        except FileNotFoundError:
            return None

    def is_live(self) -> bool:
        renewed_at = self._renewed_at()
        return renewed_at is not None and time.time() - renewed_at / 1e9 < LEASE_SECONDS

    def _create(self) -> bool:
        try:
            with self._file.open("x") as stream:
                stream.write(self._token)
        except FileExistsError:
            return False
        threading.Thread(target=self._renew, name="lease", daemon=True).start()
        return True

    def _break(self, renewed_at: int) -> None:
        """Remove an expired lease. Only the first process to try does so: a later one would remove a new lease."""
        with suppress(FileExistsError):
            Path(f"{self._file}-{renewed_at}-{int(time.time() // LEASE_SECONDS)}").touch(exist_ok=False)
            if self._renewed_at() == renewed_at:
                self._file.unlink(missing_ok=True)

    def acquire(self, deadline: float) -> bool:
        """Take the lease, waiting past the deadline if that is needed to tell a live holder from a dead one."""
        seen, seen_at, holder_lives = self._renewed_at(), time.monotonic(), False
        while not self._create():
            renewed_at, now = self._renewed_at(), time.monotonic()
            if renewed_at != seen:
                seen, seen_at, holder_lives = renewed_at, now, renewed_at is not None
            # The first test needs no agreement between this node's clock and the file server's.
            elif seen is not None and (now - seen_at > LEASE_SECONDS or not self.is_live()):
                self._break(seen)
            if holder_lives and now > deadline:
                return False
            time.sleep(LEASE_SECONDS / _RENEWALS_PER_LEASE / 4)
        return True

    def _is_ours(self) -> bool:
        return self._file.read_text() == self._token

    def _renew(self) -> None:
        while not self._released.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with suppress(OSError):
                if self._is_ours():
                    os.utime(self._file)

    def release(self) -> None:
        self._released.set()
        with suppress(OSError):
            if self._is_ours():
                self._file.unlink()


class FileLock:
    """A lock on a path. As a context manager it waits for as long as another process holds it."""

    def __init__(self, file: Path) -> None:
        self._file, self._lease_file = file, Path(f"{file}.lease")
        self._descriptor: int | None = None
        self._lease: _Lease | None = None

    def _flock(self, deadline: float) -> bool | None:
        """Try to take the flock until the deadline. Returns None if the file system has none that all nodes see."""
        descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if flock_stays_on_this_node(self._file):
                return None
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._descriptor = descriptor
                    _HELD.add(self)
                    return True
                if time.monotonic() > deadline:
                    return False
                time.sleep(_POLL_SECONDS)
        except OSError as error:
            if error.errno in _NO_FLOCK:
                return None
            raise
        finally:
            if self._descriptor is None:
                os.close(descriptor)

    def acquire(self, seconds: float = math.inf) -> bool:
        """Take the lock. Returns False if a live process still holds it after `seconds`."""
        self._file.parent.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + seconds
        if (acquired := self._flock(deadline)) is not None:
            return acquired
        lease = _Lease(self._lease_file)
        self._lease = lease if lease.acquire(deadline) else None
        return self._lease is not None

    def is_held(self) -> bool:
        """Return whether another holder has the lock. A dead holder's lease counts until it expires."""
        if not self._file.exists():
            return False
        acquired = self._flock(time.monotonic() + _POLL_SECONDS)
        self.release()
        return _Lease(self._lease_file).is_live() if acquired is None else not acquired

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        if self._lease:
            self._lease.release()
        self._descriptor = self._lease = None

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


_HELD: weakref.WeakSet[FileLock] = weakref.WeakSet()


def _close_inherited() -> None:
    """Close the locks in a forked child, which would otherwise keep a flock after its holder was killed."""
    for lock in list(_HELD):
        lock.release()


os.register_at_fork(after_in_child=_close_inherited)
