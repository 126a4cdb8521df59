"""Rows for causal language models. `detection` picks one of the `formats`, and `encoder` tokenizes its `records`."""
