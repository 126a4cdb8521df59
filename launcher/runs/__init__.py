"""Starts a run on this machine, supervises it, and reports its status.

Start at `training`, which is `shardrun train`. It checks the job and prepares the data (`preflight`), locks the run
folder (`claiming`), picks the checkpoint (`starting_point`), writes the Accelerate and DeepSpeed configs
(`generated_files`) and starts the ranks (`site`, `supervising`). `restarting` deletes an old run, and `job_inputs`
protects the files that the job reads. `status` and `submitted` report a run's state.
"""
