"""Turning a model's dropout off while it stays in training mode, which activation checkpointing needs."""

import re

from torch import nn

_RANDOM_SETTING = re.compile(r"dropout|pdrop|layerdrop|drop_prob|jitter_noise")
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.AlphaDropout)


def disable_dropout(model: nn.Module) -> None:
    """Zeroes the rates of the dropout modules, and those that a module or its config holds as plain numbers."""
    for module in model.modules():
        if isinstance(module, _DROPOUTS):
            module.p = 0.0
        for holder in (module, vars(module).get("config")):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if isinstance(value, float) and value and _RANDOM_SETTING.search(name):
                    setattr(holder, name, 0.0)
