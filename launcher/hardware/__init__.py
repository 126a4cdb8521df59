"""Hardware profiles, which tell the planner what the machines have.

`profile` defines them. `detection` profiles this machine, `partition` profiles a Slurm partition, and `catalogue` loads
a profile from a saved file or by a name such as `8xa100-80gb`.
"""

from shardrun.launcher.hardware.catalogue import load_hardware
from shardrun.launcher.hardware.detection import detect_hardware
from shardrun.launcher.hardware.profile import Hardware

__all__ = ["Hardware", "detect_hardware", "load_hardware"]
