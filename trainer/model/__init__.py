"""Builds the model that a `spec.ModelSpec` describes. Nothing here knows a task.

`build.build_model` shows the order of the steps, which are in `loading`, `adapters`, `moe`, `kernels` and `recompute`.
`forward` runs the result. `skeleton` builds the same module tree on the meta device, for the planner.

A model's special parts are found by what they are, and not by its family's name: `towers` finds those of a multimodal
model, `recurrent` those of a hybrid, and `projections` the layers to adapt.
"""
