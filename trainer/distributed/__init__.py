"""Starts the ranks, communicates between them, and detects their failures.

Start at `ranks`, which checks the device, joins the process group, and has the small collectives that the engine uses.
`watchdog` ends a rank whose peers have died or hang, and `mesh` groups the ranks for sharding and context parallelism.
"""
