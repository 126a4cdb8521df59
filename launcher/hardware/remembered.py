"""Profiles this machine for `shardrun hardware`, and caches the results of the checks that take seconds."""

import os
import socket
import sys
from pathlib import Path
from typing import Any

from shardrun.launcher.hardware.detection import detect_hardware
from shardrun.launcher.hardware.nvidia import read_driver
from shardrun.launcher.hardware.profile import Hardware, Library
from shardrun.trainer.run.cache import recall, remember
from shardrun.trainer.run.progress import activity

_VARIABLES = ("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "PYTHONPATH")


def _installation() -> list[Any]:
    """Return a cache key that changes with the packages, the driver or the library path."""
    sites = [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    driver = read_driver()
    return [
        socket.gethostname(),
        sys.executable,
        {str(site): site.stat().st_mtime_ns for site in sites if site.exists()},
        driver and [driver.version, [gpu.uuid for gpu in driver.gpus]],
        [os.environ.get(name) for name in _VARIABLES],
    ]


def profile_this_machine() -> Hardware:
    """Profile this machine, with its library imports and GPU check cached. A problem with the GPUs is never cached.

    Memory, disk space and the GPUs' use are read anew each time.
    """
    key = ["hardware", _installation()]
    if known := recall(key):
        libraries = {name: Library.model_validate(values) for name, values in known.items()}
        return detect_hardware(check_gpus=False).model_copy(update={"libraries": libraries})
    with activity("Trying the libraries, which is needed only once"):
        hardware = detect_hardware(try_imports=True)
    has_timed_out = any("did not end" in (each.problem or "") for each in hardware.libraries.values())
    if not hardware.gpu_problem and not has_timed_out:
        remember(key, {name: library.model_dump() for name, library in hardware.libraries.items()})
    return hardware
