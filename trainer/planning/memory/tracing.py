"""What a model's own forward and backward passes hold in memory, found without its weights.

The model runs on the CPU, on one short example, with hollow weights: one zero, broadcast to the
weight's shape. Matmuls with them are skipped. Code that reads values, such as a router, still runs,
which it would not on the meta device. The example's length is a prime that divides no other size,
so a tensor's size tells how it grows with the batch. A hybrid's mixers pad a sequence to whole chunks, which would
hide that, so they are given whole chunks, and all that they allocate is taken to grow with the length.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AttentionInterface

from shardrun.trainer.model.forward.packable import NOT_REPLACEABLE
from shardrun.trainer.model.kernels.attention import check_packable
from shardrun.trainer.model.kernels.fused_modules import Recomputable
from shardrun.trainer.model.recompute.tiling import tileable
from shardrun.trainer.model.recurrent import chunk_length, mixers_of
from shardrun.trainer.model.towers import set_attention
from shardrun.trainer.planning.memory.shape import (
    Activations,
    LayerCosts,
    MemoryCost,
    MicroBatchShape,
    Numerics,
)

_PRIMES = (11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)
_TYPICAL = MicroBatchShape(tokens=1024, length=1024, target_tokens=256)
_aten = torch.ops.aten
_SKIPPED = {_aten.mm, _aten.addmm, _aten.embedding_dense_backward}
_TRACED = "shardrun_traced"


def _traced_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Stands for the packed attention: it refuses the same calls, and saves tensors of the same sizes."""
    check_packable(attention_mask, kwargs)
    kwargs["packing"].append(module)
    found = nn.functional.scaled_dot_product_attention(query.to(value.dtype), key.to(value.dtype), value)
    return found.transpose(1, 2).contiguous(), None


AttentionInterface.register(_TRACED, _traced_attention)


def _hollow(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros((), dtype=dtype).expand(tuple(shape))


class _LiveTensors(TorchDispatchMode):
    """Skips the work on hollow tensors, and keeps count of the live ones that grow with the batch."""

    def __init__(self, tokens: int, target_tokens: int, count_copies: bool) -> None:
        super().__init__()
        self.count_copies = count_copies
        self.tokens, self.target_tokens = tokens, target_tokens
        self.live: dict[int, MemoryCost] = {}
        self.now = self.peak = MemoryCost()
        self.mixer: _MixerLength | None = None
        """Set while a mixer runs forward or backward."""

    def cost(self, size: int) -> MemoryCost:
        """Tells how a tensor of this size grows with the micro-batch, from which prime lengths divide the size."""
        if self.mixer:
            return MemoryCost(per_token=size / self.mixer.length)
        source, target = self.tokens, self.target_tokens
        counts = {
            "per_pair": source * source,
            "per_cross_pair": source * target,
            "per_target_pair": target * target,
            "per_token": source,
            "per_target_token": target,
        }
        return next(
            (MemoryCost(**{kind: size / n}) for kind, n in counts.items() if size % n == 0), MemoryCost()
        )

    def _freed(self, address: int) -> None:
        self.now += self.live.pop(address) * -1

    def _stand_in(self, like: torch.Tensor) -> torch.Tensor:
        is_weight = self.mixer and sorted(like.squeeze().shape) in self.mixer.weight_shapes
        if self.cost(like.numel()) != MemoryCost() and not is_weight:
            return torch.zeros(like.shape, dtype=like.dtype)
        result = _hollow(like.shape, like.dtype)
        self._track(result, MemoryCost(fixed=like.nbytes * self.count_copies))
        return result

    def _track(self, tensor: torch.Tensor, cost: MemoryCost) -> None:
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


class _MixerLength:
    """Hooks that run a mixer on whole chunks of tokens, and tell `memory` while it does."""

    def __init__(self, mixer: nn.Module, memory: _LiveTensors) -> None:
        self.length, self._memory = max(128, chunk_length([mixer])), memory
        self.weight_shapes = [sorted(parameter.squeeze().shape) for parameter in mixer.parameters()]

    def install(self, mixer: nn.Module, stack: ExitStack) -> None:
        stack.enter_context(mixer.register_forward_pre_hook(self._lengthen, with_kwargs=True))
        stack.enter_context(mixer.register_forward_hook(self._shorten))

    def _switch(self, tensor: torch.Tensor, entering: bool) -> None:
        """Enters or leaves the mixer now, and does the reverse when the backward pass reaches `tensor`."""
        self._memory.mixer = self if entering else None
        if tensor.requires_grad:
            tensor.register_hook(lambda _: setattr(self._memory, "mixer", None if entering else self))

    def _lengthen(self, mixer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        short = args[0] if args else kwargs["hidden_states"]
        self._switch(short, entering=True)
        long = nn.functional.pad(short, (0, 0, 0, self.length - short.shape[1]))
        return ((long, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": long})

    def _shorten(self, mixer: nn.Module, args: Any, output: Any) -> Any:
        short = (output[0] if isinstance(output, tuple) else output)[:, : self._memory.tokens]
        self._switch(short, entering=False)
        return (short.clone(), *output[1:]) if isinstance(output, tuple) else short.clone()


def _kept_by_state_kernels(mixers: Sequence[nn.Module], element_bytes: int) -> MemoryCost:
    """About what mixers save with their GPU kernels: three copies of what they project to."""
    widths = (getattr(child, "out_features", 0) for mixer in mixers for child in mixer.children())
    return MemoryCost(per_token=3 * element_bytes * sum(widths))


class _Attention(TorchFunctionMode):
    """Runs the model's attention as a fused kernel or as plain matmuls, whichever is asked about."""

    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.fused = fused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        query, key, value = args[:3]
        if self.fused:
            size, narrower = value.shape[-1], query.shape[-1] - value.shape[-1]
            value = nn.functional.pad(value, (0, narrower)) if narrower > 0 else value
            return func(query, key, value, enable_gqa=True)[..., :size]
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


class _SavedTensors:
    """Adds up what autograd saves in each layer.

    Only one layer of each kind runs. The others pass their input on and are given the same costs.
    """

    def __init__(self, memory: _LiveTensors, count: int) -> None:
        self.memory = memory
        self.saved, self.inputs = [MemoryCost()] * count, [MemoryCost()] * count
        self.recomputable, self.in_mixers = [MemoryCost()] * count, [MemoryCost()] * count
        self.in_tiles, self._in_tile = [MemoryCost()] * count, False
        self.results: weakref.WeakSet[Any] = weakref.WeakSet()
        """The storages of the `Recomputable` modules' results."""
        self.outside = self.all_saved = MemoryCost()
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()  # Not addresses, which a later tensor may reuse.
        self._index: int | None = None
        self._kinds: dict[Any, tuple[int, Any]] = {}

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()) not in self._seen:
            self._seen.add(storage)
            cost = self.memory.live.get(storage.data_ptr(), MemoryCost())
            self.all_saved += cost
            if self._index is None:
                self.outside += cost
            else:
                self.saved[self._index] += cost
                self.recomputable[self._index] += cost * (storage in self.results)
                self.in_mixers[self._index] += cost * bool(self.memory.mixer)
                self.in_tiles[self._index] += cost * self._in_tile
        return tensor.detach()

    def enter_tileable(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """A forward pre-hook. In tiles, the module keeps its input and nothing else."""
        if self._index is not None and len(args) == 1:
            self._in_tile = True
            if args[0].untyped_storage() not in self._seen:
                self.in_tiles[self._index] += self.memory.cost(args[0].nbytes) * -1

    def leave_tileable(self, *_: Any) -> None:
        self._in_tile = False

    def watched(self, index: int, forward: Callable[..., Any], signature: int) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            hidden = args[0] if args else kwargs["hidden_states"]
            self.inputs[index] = self.memory.cost(hidden.nbytes)
            kind = (signature, hidden.requires_grad)
            if kind in self._kinds:
                twin, others = self._kinds[kind]
                for costs in (self.saved, self.recomputable, self.in_mixers, self.in_tiles):
                    costs[index] = costs[twin]
                return hidden if others is None else (hidden, *others)
            self._index = index
            output = forward(*args, **kwargs)
            self._index = None
            self._kinds[kind] = (index, None if isinstance(output, torch.Tensor) else tuple(output[1:]))
            return output

        return run


def _kind(layer: nn.Module) -> tuple[Any, ...]:
    """Returns a key that is equal for layers that behave alike: their parameters' shapes and their modules' flags."""
    flags = (v for module in layer.modules() for v in vars(module).values() if isinstance(v, bool | str))
    return tuple((p.shape, p.requires_grad) for p in layer.parameters()), tuple(flags)


class Tracer:
    """Measures a model's activations by running it on hollow weights, which replace its own for good."""

    def __init__(self, model: Any, layers: Sequence[nn.Module]) -> None:
        self._model, self._layers = model.train(), layers
        self._mixers = [mixers_of(layer) for layer in layers]
        kinds: dict[Any, int] = {}
        self._kinds = [kinds.setdefault(_kind(layer), len(kinds)) for layer in layers]
        # Two of each kind may run: the first one's input may not need a gradient.
        idle = [layer for i, layer in enumerate(layers) if self._kinds[:i].count(self._kinds[i]) >= 2]
        skipped = {id(module) for layer in idle for module in layer.modules()}
        self._modules = [
            (name, module) for name, module in model.named_modules() if id(module) not in skipped
        ]
        self._frozen_layers = any(not trains for parameters, _ in kinds for _, trains in parameters)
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

    @contextmanager
    def _packed(self) -> Iterator[list[nn.Module]]:
        """Gives the model the stand-in for the packed attention. Yields its `packing`, which collects its callers."""
        own = self._model.config.get_text_config()._attn_implementation
        set_attention(self._model, _TRACED)
        try:
            yield []
        finally:
            set_attention(self._model, own)

    def packing_obstacle(self) -> str | None:
        """Why the model's code rules out the packed attention, or None."""
        with self._packed() as callers:
            try:
                self._run("half", True, backward=False, packing=callers)
            except NotImplementedError as error:
                return str(error)
            except TypeError:
                return NOT_REPLACEABLE
        return None if callers or any(self._mixers) else NOT_REPLACEABLE

    def _forward(self, **arguments: Any) -> torch.Tensor:
        """Runs the model up to the output head, whose memory depends on how the loss is computed."""
        inputs = {"input_ids": torch.ones((1, self._lengths[0]), dtype=torch.long)}
        if self._model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.ones((1, self._lengths[1]), dtype=torch.long)
        try:
            return next(
                leaf for leaf in tree_leaves(self._model(**inputs, **arguments)) if torch.is_tensor(leaf)
            )
        except _ReachedHead as reached:
            return reached.hidden

    def trace(self, numerics: Numerics, fused: bool, packed: bool = False) -> Activations:
        """Measures the activations with eager attention, or with the model's `fused` one, or the `packed` one."""
        if numerics == "autocast" and self._only_adapters_train:
            numerics = "half"
        if (numerics, fused) not in self._traces and fused and packed:
            with self._packed() as callers:
                self._traces[numerics, fused] = self._run(numerics, fused, packing=callers)
        elif (numerics, fused) not in self._traces:
            self._traces[numerics, fused] = self._run(numerics, fused)
        return self._traces[numerics, fused]

    def _run(self, numerics: Numerics, fused: bool, backward: bool = True, **arguments: Any) -> Activations:
        _hollow_out(self._modules, numerics)
        # The gradients and casts of layers that train in full are counted with the model's state instead.
        memory = _LiveTensors(self._lengths[0], self._lengths[1], count_copies=self._frozen_layers)
        trace = _SavedTensors(memory, len(self._layers))
        for _, module in self._modules:
            if isinstance(module, Recomputable):
                module.on_result = lambda result, _: trace.results.add(result.untyped_storage())
        with ExitStack() as stack:
            for index, layer in enumerate(self._layers):
                layer.forward = trace.watched(index, layer.forward, self._kinds[index])
                stack.callback(delattr, layer, "forward")
                for mixer in self._mixers[index]:
                    _MixerLength(mixer, memory).install(mixer, stack)
                for module in tileable(layer):
                    stack.enter_context(module.register_forward_pre_hook(trace.enter_tileable))
                    stack.enter_context(module.register_forward_hook(trace.leave_tileable))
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
                end = self._forward(**arguments)
            if end.requires_grad and backward:
                trainable = [parameter for parameter in self._parameters() if parameter.requires_grad]
                torch.autograd.grad(end, trainable, torch.zeros_like(end), allow_unused=True)
        working = MemoryCost(*(max(0, part) for part in vars(memory.peak + trace.all_saved * -1).values()))
        saved, inputs, recomputable = map(LayerCosts, (trace.saved, trace.inputs, trace.recomputable))
        kept = (_kept_by_state_kernels(each, 4 if numerics == "fp32" else 2) for each in self._mixers)
        spared = (
            plain.per_token - fused.per_token for plain, fused in zip(trace.in_mixers, kept, strict=True)
        )
        spared_costs = LayerCosts(MemoryCost(per_token=max(0, each)) for each in spared)
        return Activations(
            saved, inputs, trace.outside, working, recomputable, spared_costs, LayerCosts(trace.in_tiles)
        )
