"""Gradient checkpointing for some or all of the layers."""

from typing import Any

from shardrun.trainer.model.skeleton import base_of, layers_of


def checkpoint_layers(model: Any, count: int) -> int:
    """Makes the first `count` layers recompute their activations. Returns how many now do."""
    model = base_of(model)
    if not count or not model.supports_gradient_checkpointing:
        return 0
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    # The reentrant kind would cut adapters off from their gradients when the embeddings are frozen.
    enable({"use_reentrant": False})
    if hasattr(model, "_require_grads_hooks"):
        model.disable_input_require_grads()
    layers = layers_of(model)
    for layer in layers[count:]:
        for switch in ("gradient_checkpointing", "activation_checkpointing"):
            if getattr(layer, switch, False):
                setattr(layer, switch, False)
    return min(count, len(layers))
