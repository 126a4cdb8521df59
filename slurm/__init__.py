"""The batch script, and calls to Slurm's commands."""
