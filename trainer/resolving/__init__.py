"""Turns a job into all that planning and training need to know, without reading any weights.

`job.resolve` is the entry point. `spec` describes the job's model, `starting_model` finds the files that a run starts
from, `second_model` finds a teacher or a reference, and `identity` takes the checksums of all of them.
"""
