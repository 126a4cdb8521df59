"""Running the last layer's MLP only where its output is read: at the positions that predict a label."""

from typing import Any

from torch import Tensor, nn


class LastMlpOnLabels:
    """Hooks a packed model's last layer so that its MLP skips the tokens whose output no label reads.

    The MLP's input, (1, tokens, hidden_size), is narrowed to the `Packing.used_positions`,
    (1, used, hidden_size). Its output is scattered back into zeros of the full shape. Without a `packing`
    argument, as in generation, the layer runs as usual. The hooks keep this object alive.
    """

    def __init__(self) -> None:
        self._positions: Tensor | None = None
        self._length = 0

    def install(self, layer: nn.Module) -> None:
        mlp = getattr(layer, "mlp", None)
        # The load of an MoE's experts is counted over all tokens.
        if isinstance(mlp, nn.Module) and not hasattr(mlp, "experts"):
            layer.register_forward_pre_hook(self._note, with_kwargs=True)
            mlp.register_forward_pre_hook(self._select)
            mlp.register_forward_hook(self._scatter)

    def _note(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        # Kept until the layer's next call, because checkpointing runs the MLP again during backward.
        self._positions = getattr(kwargs.get("packing"), "used_positions", None)

    def _select(self, mlp: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._positions is None or len(args) != 1 or args[0].dim() != 3:
            self._length = 0
            return args
        self._length = args[0].shape[1]
        return (args[0].index_select(1, self._positions),)

    def _scatter(self, mlp: nn.Module, args: Any, output: Any) -> Any:
        if not self._length:
            return output
        first = output[0] if isinstance(output, tuple) else output
        whole = first.new_zeros(1, self._length, first.shape[-1]).index_copy(1, self._positions, first)
        return (whole, *output[1:]) if isinstance(output, tuple) else whole
