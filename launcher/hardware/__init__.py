"""Hardware profiles, which tell the planner what the machines have.

`profile` defines them. One comes from `detection` (this machine, through `nvidia` and `libraries`), from
`catalogue` (a name such as `8xa100-80gb`, or a saved file) or from `partition` (a Slurm partition).
"""

from shardrun.launcher.hardware.catalogue import load_hardware
from shardrun.launcher.hardware.detection import detect_hardware
from shardrun.launcher.hardware.profile import Hardware

__all__ = ["Hardware", "detect_hardware", "load_hardware"]
