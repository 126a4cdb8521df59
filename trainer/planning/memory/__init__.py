"""The memory model.

`measuring` counts a model's parameters and `tracing` its activations, both without weights, into a `shape.ModelShape`.
`estimate` turns that into bytes on a device and its host. `watch` measures a running rank and enforces its limits.
"""
