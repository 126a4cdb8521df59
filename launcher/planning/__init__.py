"""Chooses how a job runs on given hardware. Nothing here starts a process.

`planner` is the entry point. `search` plans every layout that the job allows and keeps the fastest that fits. When none
fits, `advice` finds changes that do. `ladder` lists what to try after a run has failed, `user_configs` applies the
user's DeepSpeed file, and `display` formats a plan. `dry_run` is `shardrun plan`.
"""
