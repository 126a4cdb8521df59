"""`shardrun doctor`, `shardrun data` and `shardrun cache`: checks of a machine and of a job's data.

`doctor` checks the installation, and `all_reduce` tests the communication. `data_inspection` computes what `shardrun
data` reports, and `data_display` prints it. `cache_entries` lists and prunes the cache.

`doctor --train` trains tiny models to show whether a machine trains correctly. `cases` lists the runs that the hardware
calls for, and `synthetic` writes their models and data. `node_processes` and `node` start their ranks, `reference`
trains the same models in plain PyTorch, and `verdict` compares the two. `case_runner` does all that for one case, and
`training_check` for the list.
"""
