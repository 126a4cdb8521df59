"""The job (what to train) and the plan (how to run it), with the small helpers that every package needs.

`job` is the job's schema, built from the value types of `job_values` and the tables of `traits`. `job_file`
loads a job from a file and overrides, through `yaml_text` and `decoding`. `job_schema` exports the JSON Schema,
and `identity` says which keys a resume may not change. `plan` is what the planner decides. `deepspeed_file` and
`launch_environment` reconcile a job with a DeepSpeed config and with `accelerate launch`. `model_files` finds a
model on disk or on the Hub.

Importing this package's modules does not import torch.
"""
