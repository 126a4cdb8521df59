"""Running on Slurm.

`submitting` is `shardrun submit`: `sizing` picks the nodes and GPUs to request, and `batch_script` fills in
`job.sbatch`. `warning` times the stop before a time limit, and `requeueing` decides whether an interrupted job is
queued again. `allocation` lets `shardrun train` use an allocation that the user already has, and `kernel_caches`
keeps compiled kernels on each node's own disk.
"""
