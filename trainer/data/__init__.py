"""Turns the user's files into tokenized examples on disk.

`readers` stream rows, and `columns` finds what each column is for. `unread_fields` refuses a file if a field
that is not read could overturn the reading. A task's `row_encoder.RowEncoder` turns a
row into examples with the job's `tokenizer`. `causal` and `chat` do so for language models,
and `labels` serves the other tasks. `prepare` runs the
encoder once and stores the result, which the rest of the trainer sees through the types in `examples`.

A row is one record of a file, an example is one token sequence, and a group is the examples that are sampled
together. A row that is valid but has nothing to learn from is "set aside": it is skipped, and the user is told.
"""
