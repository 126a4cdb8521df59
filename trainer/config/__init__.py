"""The job (what to learn) and the plan (how to run it). Nothing here imports torch.

`job` is the job's schema, and `job_file` loads one from a file and overrides. `traits` lists the tasks, objectives,
backends and optimizers. `plan` is what the planner decides. `model_files` finds a model on disk or on the Hub.
"""
