"""Moving a host model to this rank's device one block at a time, so that a backend can shard as it goes."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.model.quantization import quantized
from shardrun.trainer.model.skeleton import layers_of, quantizable
from shardrun.trainer.ranks import Ranks

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Placement:
    """With `from_first_rank`, only rank 0's model has values, and the others receive them."""

    def __init__(
        self, model: nn.Module, ranks: Ranks, dtype: torch.dtype, quantization: str, from_first_rank: bool
    ) -> None:
        self._model, self._ranks, self._dtype, self._quantization = model, ranks, dtype, quantization
        self._broadcast = from_first_rank and ranks.world_size > 1
        self._buffer_types = {name: buffer.dtype for name, buffer in model.named_buffers()}
        if self._broadcast:
            self._buffer_types = ranks.from_first(self._buffer_types)
            shapes = [(name, parameter.shape) for name, parameter in model.named_parameters()]
            if shapes != ranks.from_first(shapes):
                raise UserError(
                    "The model's files tie or shape its weights otherwise than its config says, so it cannot "
                    "be loaded in shards. Check model.config.tie_word_embeddings, or use execution.backend=zero2."
                )

    def _moved(self, tensor: torch.Tensor, dtype: torch.dtype, copy: bool) -> torch.Tensor:
        if tensor.is_meta:
            moved = torch.empty(tensor.shape, dtype=dtype, device=self._ranks.device)
        else:
            moved = tensor.detach().to(self._ranks.device, dtype, copy=copy).contiguous()
        if self._broadcast:
            dist.broadcast(moved.view(-1).view(torch.uint8), src=0)
        return moved

    def _place(self, modules: dict[nn.Module, str], to_quantize: set[str]) -> None:
        placed: dict[torch.Tensor, nn.Parameter] = {}  # Keeps tied weights tied.
        for module, path in modules.items():
            for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if old not in placed:
                    dtype = torch.float32 if old.requires_grad else self._dtype
                    # A frozen weight on a CPU may stay mapped from its file, shared by the ranks.
                    values = self._moved(old, dtype, copy=old.requires_grad or self._broadcast)
                    placed[old] = nn.Parameter(values, requires_grad=old.requires_grad)
                module.register_parameter(name, placed[old])
            for name, buffer in list(module.named_buffers(recurse=False)):
                dtype = self._buffer_types.get(f"{path}.{name}".lstrip("."), buffer.dtype)
                setattr(module, name, self._moved(buffer, dtype, copy=True))
            if path in to_quantize:
                self._model.set_submodule(path, quantized(module, self._quantization, self._dtype))

    def blocks(self) -> Iterator[nn.Module]:
        """Yields each layer once it is on the device, and last the model, with all that is in no layer."""
        to_quantize = set(quantizable(self._model)) if self._quantization != "none" else set()
        waiting = {module: path for path, module in self._model.named_modules()}
        for layer in layers_of(self._model):
            self._place(
                {module: waiting.pop(module) for module in layer.modules() if module in waiting}, to_quantize
            )
            self._ranks.beat()
            yield layer
        self._place(waiting, to_quantize)
        yield self._model
