"""Keeps a large model's layers out of host memory while it is exported, and loads a few of them at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardrun.trainer.model.loading.stored_weights import load_deferred
from shardrun.trainer.model.skeleton import layers_of
from shardrun.trainer.run.progress import counted


class _Weight(NamedTuple):
    module: nn.Module
    name: str
    stand_in: nn.Parameter
    load: Callable[[torch.dtype], Tensor]


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _narrow(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.dtype in (torch.bfloat16, torch.float16)]


def _widened_bytes(tensors: Iterable[Tensor]) -> int:
    return 4 * sum(tensor.numel() for tensor in _narrow(tensors))


@contextmanager
def _in_fp32(tensors: Iterable[Tensor]) -> Iterator[None]:
    originals = [(tensor, tensor.data) for tensor in _narrow(tensors)]
    try:
        for tensor, values in originals:
            tensor.data = values.float()
        yield
    finally:
        for tensor, values in originals:
            tensor.data = values


class LayerStream:
    """Loads a model's frozen weights in `dtype`: those outside the layers at once, and each layer's on demand.

    Without `file_bytes`, the whole model is loaded. With it, a layer's frozen weights stay on the meta device, and are
    read again whenever `running` or `by_file` needs them. A layer that shares weights with another is always loaded.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, file_bytes: int | None) -> None:
        self._dtype, self._file_bytes = dtype, file_bytes or 0
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        self._layers = layers_of(model)
        layers = self._layers if file_bytes else []
        own = [layer for layer in layers if all(uses[parameter] == 1 for parameter in layer.parameters())]
        self._weights = {layer: list(self._set_aside(layer)) for layer in own}
        self.after_loading: dict[nn.Module, list[Callable[[], object]]] = {layer: [] for layer in own}
        """For each layer that is loaded on demand, what is then done to its weights, such as merging an adapter."""
        for module in model.modules():
            load_deferred(module, dtype)
        for parameter in model.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)

    def _set_aside(self, layer: nn.Module) -> Iterator[_Weight]:
        for module in layer.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if not parameter.requires_grad:
                    deferred = getattr(module, "deferred", {}).pop(name, None)
                    # A copy, since a merge would turn the pages of a mapped file into private ones for good.
                    load = deferred.load if deferred else partial(parameter.data.to, copy=True)
                    stand_in = nn.Parameter(
                        torch.empty(parameter.shape, dtype=self._dtype, device="meta"), False
                    )
                    module.register_parameter(name, stand_in)
                    yield _Weight(module, name, stand_in, load)

    def _load(self, layer: nn.Module, *_: Any) -> None:
        for module, name, _stand_in, load in self._weights[layer]:
            module.register_parameter(name, nn.Parameter(load(self._dtype), requires_grad=False))
        for action in self.after_loading[layer]:
            action()

    def _unload(self, layer: nn.Module, *_: Any) -> None:
        for module, name, stand_in, _load in self._weights[layer]:
            module.register_parameter(name, stand_in)

    def _nbytes(self, layer: nn.Module) -> int:
        return sum(weight.stand_in.nbytes for weight in self._weights[layer])

    def running_bytes(self, model: nn.Module) -> int:
        """The most bytes of weights that a forward pass holds at once."""
        held = sum(parameter.nbytes for parameter in model.parameters() if not parameter.is_meta)
        largest = max((_widened_bytes(layer.parameters()) for layer in self._layers), default=0)
        widened = _widened_bytes(self._outside_layers(model)) + largest
        return held + max(map(self._nbytes, self._weights), default=0) + widened

    def _outside_layers(self, model: nn.Module) -> list[Tensor]:
        inside = {id(tensor) for layer in self._layers for tensor in _tensors(layer)}
        return [tensor for tensor in _tensors(model) if id(tensor) not in inside]

    @contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        """A context in which the model computes in fp32. Each layer is loaded and widened for its own forward pass."""
        current = ExitStack()

        def enter(layer: nn.Module, *_: Any) -> None:
            if layer in self._weights:
                self._load(layer)
                current.callback(self._unload, layer)
            current.enter_context(_in_fp32(_tensors(layer)))

        with ExitStack() as hooks, _in_fp32(self._outside_layers(model)):
            for layer in dict.fromkeys(self._layers):
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(lambda *_: current.close(), always_call=True))
            yield

    def _files(self) -> list[list[nn.Module]]:
        files: list[list[nn.Module]] = []
        for layer in self._weights:
            if not files or sum(map(self._nbytes, [*files[-1], layer])) > self._file_bytes:
                files.append([])
            files[-1].append(layer)
        return files

    def by_file(self, model: nn.Module) -> Iterator[dict[str, Tensor]]:
        """Yields the state dict in parts: first the weights that are always loaded, and then a file's worth of layers.

        Each part is freed when the next is asked for, so the model is unusable afterwards.
        """
        paths = {module: f"{path}." for path, module in model.named_modules()}
        in_layers = tuple(paths[layer] for layer in self._weights)
        part = {name: values for name, values in model.state_dict().items() if not name.startswith(in_layers)}
        yield part
        part.clear()
        for name, parameter in model.named_parameters():
            if not name.startswith(in_layers):
                parameter.data = parameter.data.new_zeros(()).expand(parameter.shape)
        files = self._files()
        for layers in counted(files, len(files), "files of layers"):
            for layer in layers:
                self._load(layer)
                part |= layer.state_dict(prefix=paths[layer])
            yield part
            part.clear()
            for layer in layers:
                self._unload(layer)
