"""Fused kernels. `table` lists them, and each is checked against an fp32 formula before it is used."""
