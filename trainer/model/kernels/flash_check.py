"""Checks the flash kernel against plain attention, at each head size and window that a model has."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from shardrun.trainer.batching.inputs import to_device
from shardrun.trainer.batching.packing import Packing, PrefixNode
from shardrun.trainer.model.config_values import layer_values, setting
from shardrun.trainer.model.kernels import attention
from shardrun.trainer.model.kernels.base import Checker
from shardrun.trainer.model.skeleton import base_of


def _check_size(checker: Checker, head_size: int, options: attention.AttentionOptions) -> str | None:
    kernel = attention.varlen_kernel(options, attention.flash_attn_works())
    if kernel is None:
        return "only the flash-attn package can soft-cap the scores"
    packing = to_device(Packing.of([PrefixNode(20, (3, 30)), PrefixNode(0, (6,))], "eager"), checker.device)
    return checker.compare(
        partial(attention.varlen_attention, kernel, packing, options=options),
        partial(attention.piecewise_attention, packing, options=options),
        *checker.random(packing.tokens, 8, head_size).split([4, 2, 2], dim=1),
    )


def check_flash_attention(model: Any, checker: Checker) -> Iterator[str | None]:
    text = base_of(model).config.get_text_config()
    sizes = layer_values(text, "qk_head_dim") or layer_values(text, "head_dim")
    sizes = sizes or [setting(text, "hidden_size") // setting(text, "num_attention_heads")]
    windows = [None, 7] if setting(text, "sliding_window") else [None]
    softcap = setting(text, "attn_logit_softcapping")
    sinks = checker.random(4) if any(hasattr(module, "sinks") for module in model.modules()) else None
    for size in sizes:
        if size <= attention.FLASH_HEAD_SIZE:
            for window in windows:
                yield _check_size(
                    checker, size, attention.AttentionOptions(size**-0.5, 0.0, window, softcap, sinks)
                )
