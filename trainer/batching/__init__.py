"""Turns a step number into this rank's micro-batches.

`sampler` picks the step's groups of examples, and is the only part that affects what is learned. `balancing`
divides them among ranks and micro-batches by their cost. `prefixes` finds the prefixes that examples share, and
`packing` lays examples end to end with each such prefix once. `batcher` puts these together, and `loader`
prefetches its results, reading only the `lazy_groups` that it uses. `facts` summarizes the data for the planner.
"""
