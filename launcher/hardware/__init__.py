"""Hardware profiles: detected, named, or read from a file."""

from shardrun.launcher.hardware.catalogue import load_hardware
from shardrun.launcher.hardware.detection import detect_hardware
from shardrun.launcher.hardware.profile import Hardware

__all__ = ["Hardware", "detect_hardware", "load_hardware"]
