"""The command line and the Python API. The names exported here are shardrun's whole public Python surface.

`cli` and `commands` parse the command line, and `api` offers the main commands as functions. The work is done
by `hardware` (what the machines have), `planning` (how a job runs on them), `runs` (starting and supervising a
run), `cluster` and `slurm_steps` (Slurm), `sweeps`, `results` (eval, predict and export), `diagnostics` (doctor and
data inspection) and `importing` (other tools' job files). `python_values` stores a notebook's rows.
"""

from shardrun.launcher.api import data, evaluate, export, plan, predict, status, sweep, train
from shardrun.trainer.util.errors import UserError

__all__ = ["UserError", "data", "evaluate", "export", "plan", "predict", "status", "sweep", "train"]
