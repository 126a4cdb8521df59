"""One checkpoint format for every backend, and the export that is made from it.

A checkpoint is a `folder` with a `state.json`, files of pieces of tensors, and an `index` of those pieces. A piece
is a range of a full tensor, so a checkpoint resumes on any backend and world size. `checkpointer` saves and loads
during a run: each rank picks its `parts`, takes a `host_copy` of them, and writes them into a `draft`. `tensors`
reads them back, and `retention` deletes and moves. `integrity` verifies a checkpoint's files, and `base_model` the
model beneath it.

`export` turns a checkpoint into a folder that Transformers and PEFT load, after `merging` if asked, with a
`model_card`. A large model passes through a `layer_stream` into its `weight_files`. `export_check` compares the
result with the trained model, and `hub` pushes it. `older_readers` and `serving` see to it that Transformers 4 and
vLLM take it.
"""
