"""Turns a step number into this rank's micro-batches.

`sampler` picks the step's groups, and is the only part that affects what is learned. `balancing` divides them among
ranks and micro-batches. `batcher` collates those into `inputs`, and `loader` prefetches them.
"""
