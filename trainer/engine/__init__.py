"""The training process of one rank, the same for every task, objective and backend.

`rank` is the entry point. It calls `setup` to load everything and resume, `loop` to train, and `finishing` to
score and export. `step` is one optimizer step, and `recovery` lowers its memory use after an out-of-memory
error. `device_settings`, `starting`, `planning`, `resuming`, `loading`, `second_models`, `reference_pass` and `trial`
are the stages of the set-up, and `state` holds what all these share.
`inference` loads a model for `shardrun eval` and `shardrun predict`.
"""
