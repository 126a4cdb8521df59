"""The interface to Slurm, which knows nothing of models or plans.

`commands` runs Slurm's programs. On top of it, `partitions` reads a partition's nodes and limits, `jobs`
submits, queries and cancels jobs, and `allocation` describes the allocation that this process is in. `script`
renders the batch script, and `quantities` parses and formats Slurm's times and sizes.
"""
