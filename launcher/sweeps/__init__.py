"""`shardrun sweep`: trains one ordinary run for each combination of values, and stops the poor ones early.

`grid` reads the combinations from the overrides, and `folder` holds the sweep's record. `rounds` decides from the runs'
scores which of them continue. `sweeping` checks the runs and passes them to `local`, which trains on this machine, or
to `on_slurm`. `status` shows and stops a sweep from another process.
"""
