"""Turns the user's files into tokenized examples on disk.

`readers` stream the rows, and `columns` finds the role of each column. The task's `row_encoder.RowEncoder` tokenizes
each row. `prepare` runs all of this once and caches the result, which the trainer reads through the types in
`examples`.

A row is one record of a file, an example is one token sequence, and a group is the examples that are sampled together.
A row that is valid but has nothing to learn from is "set aside": it is skipped, and the user is told.
"""
