"""One checkpoint format for every backend.

A checkpoint is a `folder` with a `state.json`, files of pieces of tensors, and an `index` of those pieces. A piece
is a range of a full tensor, so a checkpoint resumes on any backend and world size. `checkpointer` saves and loads
during a run: each rank picks its `parts`, takes a `host_copy` of them, and writes them into a `draft`. `tensors`
reads them back, and `retention` deletes and moves. `integrity` verifies a checkpoint's files.

`run_identity` compares all that a run depends on with what it stored; `base_model` works out the model's part of that.
"""
