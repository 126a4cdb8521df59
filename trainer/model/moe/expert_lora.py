"""The LoRA layer around `experts.Experts`."""

from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from shardrun.trainer.model.moe.experts import StackAdapter


class AdaptedExperts(ParamWrapper):
    """Takes the place of the outermost of PEFT's nested wrappers, of which each stack has one.

    It hands all their matrices to the experts, and never adds them to the weights.
    """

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
