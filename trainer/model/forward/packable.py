"""What a model's config and modules say about packing it. The planner and the ranks both ask here."""

from collections.abc import Sequence
from typing import Any

from shardrun.trainer.model.config_values import layer_values, setting
from shardrun.trainer.model.recurrent import mixers_of
from shardrun.trainer.model.skeleton import layers_of
from shardrun.trainer.model.towers import body_of

_STATELESS_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "moe", "mlp"}
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
NOT_REPLACEABLE = "its attention cannot be replaced"
TOO_LONG = "it attends in chunks, and an example is longer than one"


def has_adapted_head(model: Any) -> bool:
    """Whether the output head has an adapter, which the chunked head would skip."""
    return hasattr(model.get_output_embeddings(), "lora_A")


def longest_row(config: Any) -> int | None:
    """The most tokens that a packed row may have. Llama 4 scales its queries by their place in the row."""
    text = config.get_text_config()
    return text.floor_scale - 1 if getattr(text, "attn_temperature_tuning", False) else None


def longest_packable(config: Any) -> int | None:
    """The length of the longest example that can run packed, if there is a limit."""
    limits = (setting(config.get_text_config(), "attention_chunk_size"), longest_row(config))
    return min(filter(None, limits), default=None)


def packing_obstacle(model: Any, longest: int = 0) -> str | None:
    """Returns a reason from the config why the model must not run packed. The packing check cannot find these."""
    if has_adapted_head(model):
        return "its output head has an adapter"
    if (longest_packable(model.config) or longest) < longest:
        return TOO_LONG
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    for kind, layer in zip(kinds, layers_of(body_of(model)), strict=False):
        if kind not in _STATELESS_LAYERS and not (kind in _RECURRENT_LAYERS and mixers_of(layer)):
            return f"its {kind} layers cannot keep the examples of one row apart"
    return None


def window_failure(config: Any, windows_seen: Sequence[int | None], longest: int) -> str | None:
    """Some models apply a sliding window through the mask alone, which the packed attention is never given.

    `windows_seen` has the window that each attention layer was called with.
    """
    text = config.get_text_config()
    if min(layer_values(text, "sliding_window"), default=0) not in range(1, longest):
        return None
    kinds = getattr(text, "layer_types", None)
    expected = sum("sliding" in kind for kind in kinds) if kinds else len(windows_seen)
    applied = sum(window is not None for window in windows_seen)
    return None if applied == expected else "it does not tell its attention about the sliding window"
