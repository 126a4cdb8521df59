"""The copy in host memory from which a rank writes its part of a checkpoint, while training goes on."""

from contextlib import nullcontext

import torch
from torch import Tensor

from shardrun.trainer.checkpoint.parts import Part


class HostCopy:
    """Keeps one buffer for each file from save to save, since allocating and pinning take longer than copying."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._buffers))

    def reserve(self, parts: list[Part]) -> None:
        """Allocates the buffers for these files, unless they exist. It may run on any thread."""
        sizes = [sum(piece.nbytes for piece in part.values()) for part in parts]
        if sizes == list(map(len, self._buffers)):
            return
        self._buffers, on_gpu = [], self._device.type == "cuda"
        # A new thread would pin through the first GPU. Writing zeros makes the system hand out the pages now.
        with torch.cuda.device(self._device) if on_gpu else nullcontext():
            self._buffers = [torch.zeros(size, dtype=torch.uint8, pin_memory=on_gpu) for size in sizes]

    def take(self, parts: list[Part]) -> list[dict[str, Tensor]]:
        """Copies each file's pieces to the host. The result is valid until the next call."""
        self.reserve(parts)
        on_gpu = self._device.type == "cuda"
        copies: list[dict[str, Tensor]] = []
        for part, free in zip(parts, self._buffers, strict=True):
            copies.append({})
            # With the widest elements first, each piece starts at a multiple of its element's size.
            for name, piece in sorted(part.items(), key=lambda item: -item[1].shard.dtype.itemsize):
                values = piece.values()
                target, free = free[: piece.nbytes].view(values.dtype), free[piece.nbytes :]
                copies[-1][name] = target.view(values.shape).copy_(values, non_blocking=on_gpu)
        if on_gpu:
            torch.cuda.synchronize(self._device)
        return copies
