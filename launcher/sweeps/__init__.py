"""`shardrun sweep`: one ordinary run for each combination of some keys' values, with the poor ones stopped early.

`grid` reads the combinations from the overrides. `folder` holds the sweep's record, and `rounds` decides, from the
runs' own events alone, which of them go on and how far. `sweeping` checks the runs and hands them to `local`, which
uses this machine and its `gpus`, or to `on_slurm`. `status` shows and stops a sweep from another process.
"""
