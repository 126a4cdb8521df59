"""Fused kernels. `table` lists them, and each passes its `checks` against an fp32 formula before it is used."""
