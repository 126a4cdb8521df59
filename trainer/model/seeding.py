"""Seeds that depend on what is being drawn, and never on the order of drawing."""

import hashlib

import torch


def seed_for(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def generator_for(seed: int, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(seed, name))
