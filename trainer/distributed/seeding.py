"""Derives each seed from what it is for, so that random values never depend on the order of drawing."""

import hashlib

import torch


def seed_for(*parts: int | str) -> int:
    """Hashes the parts, such as the job's seed and a step, into a 63-bit seed."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def generator_for(seed: int, name: str) -> torch.Generator:
    """A CPU generator whose stream depends only on the seed and the name, such as a parameter's."""
    return torch.Generator().manual_seed(seed_for(seed, name))
