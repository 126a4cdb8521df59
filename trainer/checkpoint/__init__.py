"""One checkpoint format for every backend.

A checkpoint is a folder with `state.json`, safetensors files and an index. Each rank writes ranges of the flattened
full tensors, called pieces, so a checkpoint resumes on any backend and world size. Start at `checkpointer`, which saves
and loads during a run. `run_identity` decides whether a job may resume from a checkpoint.
"""
