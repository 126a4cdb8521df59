"""The command line and the Python API. The names exported here are shardrun's whole public Python surface."""

from shardrun.launcher.api import data, plan, status, train
from shardrun.trainer.config.errors import UserError

__all__ = ["UserError", "data", "plan", "status", "train"]
