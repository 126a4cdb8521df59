"""Starting a run on this machine, supervising it, and reporting its status.

`training` is the whole of `shardrun train`. It checks the job and prepares the data (`preflight`), locks the
run folder (`claiming`), picks the checkpoint (`starting_point`) or deletes the old run (`restarting`) but never
what the job reads (`job_inputs`), writes the Accelerate and DeepSpeed configs
(`generated_files`) and starts the ranks (`site`, `supervising`). `plan_files` writes those files without starting
anything. `status` and `submitted` read a run folder, and ask Slurm about a job that was submitted.
"""
