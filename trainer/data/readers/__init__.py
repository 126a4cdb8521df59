"""Streams the rows of data files, each with its line or row number. `sources` finds the files and picks a reader."""
