"""Tells the network file systems on which `flock` succeeds, but holds only on the node that took it."""

from pathlib import Path

import psutil

_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=flock", "local_lock=all", "nobrl"}
# BeeGFS can be set to share them, which its mount options do not show.
_LOCAL_LOCK_TYPES = {"gpfs", "beegfs", "fuse.sshfs", "fuse.s3fs", "fuse.gcsfuse", "fuse.rclone"}


def flock_stays_on_this_node(path: Path) -> bool:
    """Whether another node could take an `flock` on this path while this one holds it."""
    path = path.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)]
    # Of several mounts at one place, the last hides the others.
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    if mount is None:
        return False
    return mount.fstype in _LOCAL_LOCK_TYPES or not _LOCAL_LOCK_OPTIONS.isdisjoint(mount.opts.split(","))
