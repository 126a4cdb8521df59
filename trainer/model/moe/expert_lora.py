"""The LoRA layer around `experts.Experts`."""

from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from shardrun.trainer.model.moe.grouped_matmul import StackAdapter


class AdaptedExperts(ParamWrapper):
    """Replaces PEFT's nested wrappers, one for each stack. It passes their matrices to the experts, unmerged."""

    def __init__(self, wrapper: ParamWrapper) -> None:
        nn.Module.__init__(self)
        self.__dict__.update(vars(wrapper))

    def forward(self, *inputs: Any, **named_inputs: Any) -> Tensor:
        adapters, layer = {}, self
        while isinstance(layer, ParamWrapper):
            if not layer.disable_adapters:
                (name,) = layer.active_adapters
                matrices = layer.lora_A[name].weight, layer.lora_B[name].weight
                adapters[layer.parameter_name] = StackAdapter(*matrices, layer.scaling[name])
            layer = layer.base_layer
        return layer(*inputs, **named_inputs, adapters=adapters)
