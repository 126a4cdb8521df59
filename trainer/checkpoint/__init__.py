"""One checkpoint format for every backend, and the export that is made from it.

A checkpoint is a `folder` with a `state.json`, files of pieces of tensors, and an `index` of those pieces. A piece
is a range of a full tensor, so a checkpoint resumes on any backend and world size. `checkpointer` saves and loads
during a run: each rank picks its `parts`, takes a `host_copy` of them, and writes them into a `draft`. `tensors`
reads them back, and `retention` deletes and moves. `integrity` verifies a checkpoint's files.

`run_identity` compares all that a run depends on with what it stored; `base_model` works out the model's part of that.
`starting_model` finds the run's own copy of the adapter that it began from.

`export` turns a checkpoint into a folder that Transformers and PEFT load, after `merging` if asked and `rounding`,
with a `model_card` and what `sharing` lets out of the job. A large model passes through a `layer_stream` into its
`weight_files`. `export_check` and `export_logits` compare the result with the trained model, and `hub` pushes it.
`older_readers` and `serving` see to it that Transformers 4 and vLLM take it.
"""
