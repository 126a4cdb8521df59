"""The training process of one rank, the same for every task, objective and backend.

`rank` is the entry point. It calls `setup` to load everything and resume, `loop` to train, and `finishing` to score
and export. `step` is one optimizer step. `live_plan` owns the plan, and `state` holds what all these share.
`inference` loads a model for `shardrun eval` and `shardrun predict`.
"""
