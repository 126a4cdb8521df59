"""Tokenizes a job's data once, into a cache that all ranks and later runs memory-map.

`splits` is the entry point. It makes two passes: `survey` checks and counts every row and picks the held-out
ones, then `workers` encode the rows and `store` writes the examples.
"""
