"""Reads the rows of data files. `sources` finds a source's files and picks the reader for each.

The readers are `json_files`, `tables`, `arrow_files`, `conll` and `text_files`, which also decompresses and
decodes for the others. Each streams `rows.Row`s, which carry their line or row number for error messages.
"""
