"""What a model's own forward and backward passes hold in memory, found without its weights.

The model runs on the CPU, on one short example, with hollow weights: one zero, broadcast to the
weight's shape. Products with them are skipped. Code that reads values, such as a router, still runs,
which it would not on the meta device. The example's length is a prime that divides no other size,
so a tensor's size tells how it grows with the batch.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardrun.trainer.fit.shape import Activations, Cost, Load, Numerics

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)
_TYPICAL = Load(tokens=1024, length=1024, target_tokens=256)
_aten = torch.ops.aten
_SKIPPED = {_aten.mm, _aten.addmm, _aten.embedding_dense_backward}


def _hollow(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros((), dtype=dtype).expand(tuple(shape))


class _Memory(TorchDispatchMode):
    """Skips the work on hollow tensors, and keeps count of the live ones that grow with the batch."""

    def __init__(self, tokens: int, target_tokens: int, count_copies: bool) -> None:
        super().__init__()
        self.count_copies = count_copies
        self.tokens, self.target_tokens = tokens, target_tokens
        self.live: dict[int, Cost] = {}
        self.now = self.peak = Cost()

    def cost(self, size: int) -> Cost:
        source, target = self.tokens, self.target_tokens
        counts = {
            "per_pair": source * source,
            "per_cross_pair": source * target,
            "per_target_pair": target * target,
            "per_token": source,
            "per_target_token": target,
        }
        return next((Cost(**{kind: size / n}) for kind, n in counts.items() if size % n == 0), Cost())

    def _freed(self, address: int) -> None:
        self.now += self.live.pop(address) * -1

    def _stand_in(self, like: torch.Tensor) -> torch.Tensor:
        if self.cost(like.numel()) != Cost():
            return torch.zeros(like.shape, dtype=like.dtype)
        result = _hollow(like.shape, like.dtype)
        self._track(result, Cost(fixed=like.nbytes * self.count_copies))
        return result

    def _track(self, tensor: torch.Tensor, cost: Cost) -> None:
        storage = tensor.untyped_storage()
        if storage.nbytes() and storage.data_ptr() not in self.live:
            self.live[storage.data_ptr()] = cost
            self.now += cost
            weakref.finalize(storage, self._freed, storage.data_ptr())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        weighty = any(
            isinstance(arg, torch.Tensor) and arg.ndim > 1 and not any(arg.stride()) for arg in args
        )
        if func.overloadpacket is _aten._grouped_mm:
            left, right = args[:2]
            groups = (len(args[2]),) if left.ndim == right.ndim == 2 else ()
            shape = (*groups, left.shape[-2], right.shape[-1])
            result = self._stand_in(_hollow(shape, left.dtype))
        elif weighty and func._schema.is_mutable:
            result = kwargs["out"].zero_() if "out" in kwargs else args[0]
        elif weighty or func.overloadpacket in _SKIPPED:
            on_meta = tree_map_only(
                torch.Tensor,
                lambda arg: torch.empty(arg.shape, dtype=arg.dtype, device="meta"),
                (args, kwargs),
            )
            on_meta[1].pop("device", None)
            result = tree_map_only(torch.Tensor, self._stand_in, func(*on_meta[0], **on_meta[1]))
        else:
            result = func(*args, **kwargs)
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, torch.Tensor):
                self._track(tensor, self.cost(tensor.untyped_storage().nbytes()))
        self.peak = max(self.peak, self.now, key=lambda cost: cost.at(_TYPICAL))
        return result


class _Attention(TorchFunctionMode):
    """Runs the model's attention as a fused kernel or as plain products, whichever is asked about."""

    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.fused = fused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        query, key, value = args[:3]
        if self.fused:
            return func(query, key, value, enable_gqa=True)
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        scores = (query @ key.transpose(-1, -2)).softmax(-1, dtype=torch.float32).to(query.dtype)
        return nn.functional.dropout(scores, kwargs.get("dropout_p", 0.0)) @ value


class _ReachedHead(Exception):
    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


def _stop_at_head(module: nn.Module, args: tuple[Any, ...]) -> None:
    raise _ReachedHead(args[0])


def _hollow_out(modules: Iterable[tuple[str, nn.Module]], numerics: Numerics) -> None:
    compute = torch.float32 if numerics == "fp32" else torch.bfloat16
    for prefix, module in modules:
        for name, old in list(module.named_parameters(recurse=False)):
            upcast = numerics == "autocast" and old.requires_grad and "lora_" not in prefix
            dtype = torch.float32 if upcast else compute
            module.register_parameter(name, nn.Parameter(_hollow(old.shape, dtype), old.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))


class _Trace:
    """Runs one layer of each kind. The others pass their input on and are given the same costs."""

    def __init__(self, memory: _Memory, count: int) -> None:
        self.memory = memory
        self.saved, self.inputs = [Cost()] * count, [Cost()] * count
        self.outside = self.all_saved = Cost()
        self._seen: set[int] = set()
        self._index: int | None = None
        self._kinds: dict[Any, tuple[int, Any]] = {}

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        address = tensor.untyped_storage().data_ptr()
        if address not in self._seen:
            self._seen.add(address)
            cost = self.memory.live.get(address, Cost())
            self.all_saved += cost
            if self._index is None:
                self.outside += cost
            else:
                self.saved[self._index] += cost
        return tensor.detach()

    def watched(self, index: int, forward: Callable[..., Any], signature: int) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs["hidden_states"]
            self.inputs[index] = self.memory.cost(hidden.nbytes)
            kind = (signature, hidden.requires_grad)
            if kind in self._kinds:
                twin, others = self._kinds[kind]
                self.saved[index] = self.saved[twin]
                return hidden if others is None else (hidden, *others)
            self._index = index
            output = forward(*args, **kwargs)
            self._index = None
            self._kinds[kind] = (index, None if isinstance(output, torch.Tensor) else tuple(output[1:]))
            return output

        return run


class Tracer:
    """Leaves the model with hollow weights."""

    def __init__(self, model: Any, layers: Sequence[nn.Module]) -> None:
        self._model, self._layers = model.train(), layers
        kinds: dict[Any, int] = {}
        signatures = (tuple((p.shape, p.requires_grad) for p in layer.parameters()) for layer in layers)
        self._kinds = [kinds.setdefault(signature, len(kinds)) for signature in signatures]
        # Two of each kind may run: the first one's input may not need a gradient.
        idle = [layer for i, layer in enumerate(layers) if self._kinds[:i].count(self._kinds[i]) >= 2]
        skipped = {id(module) for layer in idle for module in layer.modules()}
        self._modules = [
            (name, module) for name, module in model.named_modules() if id(module) not in skipped
        ]
        self._frozen_layers = any(not trains for signature in kinds for _, trains in signature)
        self._only_adapters_train = all(
            "lora_" in name
            for name, module in self._modules
            if any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        )
        self._traces: dict[tuple[Numerics, bool], Activations] = {}
        sizes = {size for parameter in self._parameters() for size in parameter.shape}
        self._lengths = [prime for prime in _PRIMES if all(size % prime for size in sizes)][:2]

    def _parameters(self) -> list[nn.Parameter]:
        return [parameter for _, module in self._modules for parameter in module.parameters(recurse=False)]

    def _forward(self) -> torch.Tensor:
        """Up to the output head, whose memory depends on how the loss is taken."""
        inputs = {"input_ids": torch.ones((1, self._lengths[0]), dtype=torch.long)}
        if self._model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.ones((1, self._lengths[1]), dtype=torch.long)
        try:
            return next(leaf for leaf in tree_leaves(self._model(**inputs)) if torch.is_tensor(leaf))
        except _ReachedHead as reached:
            return reached.hidden

    def trace(self, numerics: Numerics, fused: bool) -> Activations:
        if numerics == "autocast" and self._only_adapters_train:
            numerics = "half"
        if (numerics, fused) not in self._traces:
            self._traces[numerics, fused] = self._run(numerics, fused)
        return self._traces[numerics, fused]

    def _run(self, numerics: Numerics, fused: bool) -> Activations:
        _hollow_out(self._modules, numerics)
        # The gradients and casts of layers that train in full are counted with the model's state instead.
        memory = _Memory(self._lengths[0], self._lengths[1], count_copies=self._frozen_layers)
        trace = _Trace(memory, len(self._layers))
        with ExitStack() as stack:
            for index, layer in enumerate(self._layers):
                layer.forward = trace.watched(index, layer.forward, self._kinds[index])
                stack.callback(delattr, layer, "forward")
            if (head := self._model.get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(_stop_at_head))
            # Dropout draws numbers, and a rank's generator must not depend on whether it made the plan.
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(memory)
            with (
                torch.autocast("cpu", torch.bfloat16, enabled=numerics != "fp32"),
                torch.autograd.graph.saved_tensors_hooks(trace.pack, lambda tensor: tensor),
                _Attention(fused),
            ):
                end = self._forward()
            if end.requires_grad:
                trainable = [parameter for parameter in self._parameters() if parameter.requires_grad]
                torch.autograd.grad(end, trainable, torch.zeros_like(end), allow_unused=True)
        working = Cost(*(max(0, part) for part in vars(memory.peak + trace.all_saved * -1).values()))
        return Activations(tuple(trace.saved), tuple(trace.inputs), trace.outside, working)
