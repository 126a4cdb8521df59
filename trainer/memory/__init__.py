"""Predicts a rank's memory, and picks the fastest settings that fit: the memory plan.

`measuring` counts a model's parameters and, by `tracing` it without weights, its activations; the result is a
`shape.ModelShape`. For one `setup`, `estimate` and `activations` turn that into bytes on a `device`, and
`step_time` into seconds. `search` finds the fastest of the `options` that fits, `choices` picks the settings that
need no search, and `planning` joins them with their `reasons`.
`saving` adds what checkpoints and the export take. `watch` measures a running rank and enforces its limits.

`workload.plan_layout` is the entry point. A layout is a backend with its offload and numbers of processes and
nodes. The launcher plans each layout that it considers. Rank 0 plans the one that it was started in, on the
devices that `local` and `host` find.
"""
