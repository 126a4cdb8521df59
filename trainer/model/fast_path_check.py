"""Deciding whether a model may run flat: by its config, then against its own forward pass."""

from typing import Any

import numpy as np
import torch

from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.prefixes import SHORTEST_PREFIX

# The root mean square difference between the labels' losses, relative to their spread.
_TOLERANCE = {"fp32": 1e-3, "fp16": 0.03, "bf16": 0.1}


def probe_examples(vocabulary: int) -> list[Example]:
    """Two short examples with a common start, the second labelled from the middle on."""
    random = np.random.RandomState(0)
    start = random.randint(vocabulary, size=SHORTEST_PREFIX + 1)
    first, second = (np.concatenate([start, random.randint(vocabulary, size=size)]) for size in (12, 7))
    return [Example(first, first), Example(second, np.where(np.arange(len(second)) < 6, IGNORED, second))]


def config_objection(config: Any, longest: int) -> str | None:
    """What two short examples cannot show."""
    text = config.get_text_config()
    if (getattr(text, "attention_chunk_size", None) or longest) < longest:
        return "it attends in chunks"
    kinds = set(getattr(text, "layer_types", None) or ())
    unknown = kinds - {"full_attention", "sliding_attention", "chunked_attention", "attention"}
    return f"it has {min(unknown)} layers, which carry state from token to token" if unknown else None


def window_objection(config: Any, windows_seen: list[int | None], longest: int) -> str | None:
    """Some models apply a sliding window through the mask alone, which the flat path never builds."""
    text = config.get_text_config()
    if (getattr(text, "sliding_window", None) or longest) >= longest:
        return None
    kinds = getattr(text, "layer_types", None)
    expected = kinds.count("sliding_attention") if kinds else len(windows_seen)
    applied = sum(window is not None for window in windows_seen)
    return None if applied == expected else "it does not tell its attention about the sliding window"


def loss_objection(flat: torch.Tensor, own: torch.Tensor, precision: str) -> str | None:
    difference = float((flat - own).square().mean().sqrt())
    if difference <= _TOLERANCE[precision] * float(own.std()) + 1e-5:
        return None
    return f"its own forward pass gives other losses (by {difference:.2g})"


def rope_switch_length(config: Any) -> int | None:
    """The length past which the rotary frequencies of a whole micro-batch change."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings") or text.max_position_embeddings
    return text.max_position_embeddings if rope.get("rope_type") == "dynamic" else None
