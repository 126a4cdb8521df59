"""Keeping the inputs of checkpointed layers in host memory, from the forward pass until the backward pass.

Copies run on a stream of their own. A layer's input goes out while the next layer runs forward, and comes back
while that one runs backward, so the backward pass holds two at most. A CPU runs the same code, with streams that
do nothing.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from shardrun.trainer.model.skeleton import layers_of

# torch rounds pinned blocks up to a power of two. Pieces of this size waste little, and suit any later length.
_PIECE_BYTES = 64 * 2**20


class _Saved:
    """A tensor that autograd has saved: on the device as `tensor`, on the host as `pieces`, or on its way."""

    def __init__(self, tensor: Tensor) -> None:
        # Keep a parameter itself, which sharding refills. Detach the rest, or they keep their own graph alive.
        self.tensor: Tensor | None = tensor if tensor.is_leaf else tensor.detach()
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.pieces: list[Tensor] = []
        self.offloaded = False
        self.earlier: _Saved | None = None
        """The input that was offloaded before this one, and so is needed next."""


def _in_pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(_PIECE_BYTES // tensor.element_size())


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage() and one.shape == other.shape


class ActivationOffload:
    """Hooks a model so that each checkpointed layer's input waits on the host. The hooks keep this object alive.

    A checkpoint saves its inputs, and hides what its layer saves. So when a layer ends, the saved tensor that is
    its input is the one to move.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._copying, self._hooks = self._streams.Stream(), ExitStack()
        self._recent: list[_Saved] = []
        self._leaving: _Saved | None = None
        self.bytes_to_host = self.bytes_to_device = 0

    def install(self, model: nn.Module) -> None:
        layers = layers_of(model)
        for layer in layers:
            layer.register_forward_hook(torch.compiler.disable(self._offload))
        for stack in model.modules():
            lists = (child for child in stack.children() if isinstance(child, nn.ModuleList))
            if any(len(each) and each[0] in layers for each in lists):
                stack.register_forward_pre_hook(self._enter)
                stack.register_forward_hook(self._leave, always_call=True)

    def _enter(self, *_: Any) -> None:
        self._hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack))

    def _leave(self, *_: Any) -> None:
        self._hooks.close()
        self._finish_leaving()
        self._recent, self._leaving = [], None

    def _pack(self, tensor: Tensor) -> _Saved:
        self._recent.append(_Saved(tensor))
        return self._recent[-1]

    def _finish_leaving(self) -> None:
        """Frees the last input on the device. Whatever reuses its memory waits for the copy."""
        if self._leaving:
            self._streams.current_stream().wait_stream(self._copying)
            self._leaving.tensor = None

    def _offload(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        recent, self._recent = self._recent, []
        if not (recent and args and layer.training and getattr(layer, "gradient_checkpointing", False)):
            return
        for saved in reversed(recent):
            if saved.tensor is not None and _is_same(saved.tensor, args[0]):
                self._finish_leaving()
                saved.tensor, saved.offloaded = saved.tensor.detach().contiguous(), True
                saved.earlier, self._leaving = self._leaving, saved
                self._copying.wait_stream(self._streams.current_stream())
                with self._streams.stream(self._copying):
                    for piece in _in_pieces(saved.tensor):
                        host = torch.empty(piece.shape, dtype=piece.dtype, pin_memory=piece.is_cuda)
                        saved.pieces.append(host.copy_(piece, non_blocking=True))
                self.bytes_to_host += saved.tensor.nbytes
                return

    def _fetch(self, saved: _Saved | None) -> None:
        if saved is None or not saved.pieces:
            return
        saved.tensor = torch.empty(saved.shape, dtype=saved.dtype, device=self._device)
        self._copying.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._copying):
            for piece, host in zip(_in_pieces(saved.tensor), saved.pieces, strict=True):
                piece.copy_(host, non_blocking=True)
        saved.pieces = []
        self.bytes_to_device += saved.tensor.nbytes

    def _unpack(self, saved: _Saved) -> Tensor:
        if saved.offloaded:
            self._fetch(saved)
            self._streams.current_stream().wait_stream(self._copying)
            self._fetch(saved.earlier)
            saved.earlier = None
        assert saved.tensor is not None
        return saved.tensor
