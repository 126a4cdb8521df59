"""Attention over a flat micro-batch, registered with transformers under the name `FLAT`."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention
from transformers import AttentionInterface

from shardrun.trainer.model.packing import Packing

FLAT = "shardrun_flat"


class Options(NamedTuple):
    scale: float
    dropout: float
    window: int | None
    softcap: float | None


def _mask(
    packing: Packing, prefix: int, members: tuple[int, ...], window: int | None, like: Tensor
) -> Tensor:
    """Rows are the members' tokens; columns are the prefix's, then the same tokens."""
    key = (prefix, members, window, like.dtype)
    if key not in packing.masks:
        position = torch.cat([torch.arange(prefix), *(torch.arange(prefix, prefix + n) for n in members)])
        owner = torch.repeat_interleave(torch.tensor([prefix, *members]))
        distance = position[prefix:, None] - position
        allowed = ((owner == 0) | (owner[prefix:, None] == owner)) & (distance >= 0)
        if window:
            allowed &= distance < window
        additive = torch.zeros(allowed.shape, dtype=like.dtype).masked_fill_(~allowed, -torch.inf)
        packing.masks[key] = additive.to(like.device, non_blocking=True)
    return packing.masks[key]


def _by_head(q: Tensor, k: Tensor, v: Tensor, by_hand: bool) -> tuple[Tensor, Tensor, Tensor]:
    """From (tokens, heads, size) to (batch, heads, tokens, size), with grouped heads as suits the kernel."""
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    group = len(q) // len(k)
    if group > 1 and (by_hand or q.device.type != "cpu"):
        # On a GPU, SDPA's only kernel for grouped heads with a mask or in fp32 is the quadratic one.
        k, v = (tensor.repeat_interleave(group, dim=0) for tensor in (k, v))
    elif group > 1 and len(k) % torch.get_num_threads():
        # The CPU's backward pass gives each thread whole key heads. As views, there is one for each query head.
        k, v = (tensor[:, None].expand(-1, group, -1, -1) for tensor in (k, v))
        return q.unflatten(0, (-1, group)), k, v
    return q[None], k[None], v[None]


def _attend(
    packing: Packing, q: Tensor, k: Tensor, v: Tensor, members: tuple[int, ...], options: Options
) -> Tensor:
    """Tensors are (tokens, heads, size). The keys may start with a prefix that has no queries here."""
    prefix = len(k) - len(q)
    window = options.window if options.window and options.window < prefix + max(members) else None
    by_hand = packing.kernel == "eager" or options.softcap is not None
    causal = not (prefix or window or by_hand or len(members) > 1)
    mask = None if causal else _mask(packing, prefix, members, window, q)
    q, k, v = _by_head(q, k, v, by_hand)
    if by_hand and mask is not None:
        scores = q @ k.mT * options.scale
        if options.softcap:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        weights = torch.softmax(scores + mask, dim=-1, dtype=torch.float32).to(q.dtype)
        result = dropout(weights, options.dropout) @ v
    else:
        grouped = q.shape[1] != k.shape[1]
        result = scaled_dot_product_attention(
            q, k, v, mask, options.dropout, is_causal=causal, scale=options.scale, enable_gqa=grouped
        )
    return result.permute(2, 0, 1, 3).flatten(1, 2)


def _bundles(prefix: int, members: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Members that are short beside their prefix share a call, and so one copy of its keys."""
    bundle: list[int] = []
    for length in members:
        if bundle and sum(bundle) + length > prefix // 2:
            yield tuple(bundle)
            bundle = []
        bundle.append(length)
    yield tuple(bundle)


def _piecewise(packing: Packing, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    families = [(prefix, list(_bundles(prefix, members))) for prefix, members in packing.families]
    sizes = [size for prefix, bundles in families for size in (prefix, *map(sum, bundles)) if size]
    # One split has one concatenation as its gradient; a slice for each piece would fill a whole row each.
    pieces = zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
    results = []
    for prefix, bundles in families:
        if not prefix:
            results += [_attend(packing, *next(pieces), bundle, options) for bundle in bundles]
            continue
        shared = next(pieces)
        results.append(_attend(packing, *shared, (prefix,), options))
        for bundle in bundles:
            own = next(pieces)
            keys, values = torch.cat([shared[1], own[1]]), torch.cat([shared[2], own[2]])
            if len(bundle) == 1 and bundle[0] > 8 * prefix:
                # Asking for the prefix's rows again costs less than a mask that hides half the scores.
                queries = torch.cat([shared[0], own[0]])
                results.append(_attend(packing, queries, keys, values, (len(keys),), options)[prefix:])
            else:
                results.append(_attend(packing, own[0], keys, values, bundle, options))
    return torch.cat(results) if len(results) > 1 else results[0]


def _flash_attn_kernel(q: Tensor, k: Tensor, v: Tensor, *bounds: Any, options: Options) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    window = (options.window - 1, 0) if options.window else (-1, -1)
    return flash_attn_varlen_func(
        q, k, v, *bounds, dropout_p=options.dropout, softmax_scale=options.scale,
        causal=True, window_size=window, softcap=options.softcap or 0.0,
    )  # fmt: skip


def _torch_kernel(q: Tensor, k: Tensor, v: Tensor, *bounds: Any, options: Options) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    grouping: dict[str, Any] = {"enable_gqa": True} if _torch_groups_heads() else {}
    if not grouping:
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    window = (options.window - 1 if options.window else -1, 0)
    result = varlen_attn(q, k, v, *bounds, scale=options.scale, window_size=window, **grouping)
    assert isinstance(result, Tensor)
    return result


@cache
def _torch_groups_heads() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


@cache
def _flash_attn_works() -> bool:
    try:
        return find_spec("flash_attn") is not None and hasattr(
            __import__("flash_attn"), "flash_attn_varlen_func"
        )
    except ImportError:  # Built against another torch.
        return False


def varlen_kernel(options: Options, flash_attn_works: bool) -> Callable[..., Tensor] | None:
    """torch's own kernel has neither dropout nor soft-capping."""
    if flash_attn_works:
        return _flash_attn_kernel
    return None if options.dropout or options.softcap else _torch_kernel


def in_one_call(
    kernel: Callable[..., Tensor], packing: Packing, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> Tensor:
    """Flash kernels align the causal mask at the last key, so a prefix is just more keys in front."""
    index = packing.varlen
    if index.keys is not None:
        k, v = k.index_select(0, index.keys), v.index_select(0, index.keys)
    return kernel(q.contiguous(), k.contiguous(), v.contiguous(), *index[:4], options=options)


@torch.compiler.disable
def _flat_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    packing = kwargs.get("packing")
    if packing is None:
        raise NotImplementedError("it does not hand extra arguments on to its attention")
    biased = any(kwargs.get(name) is not None for name in ("s_aux", "position_bias", "alibi"))
    if attention_mask is not None or biased:
        raise NotImplementedError("its attention has masks, sinks or biases of its own")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = Options(
        scale, kwargs.get("dropout") or 0.0, kwargs.get("sliding_window"), kwargs.get("softcap")
    )
    packing.windows_seen.append(options.window)
    # Rotary embeddings can leave queries and keys in fp32 while the values are in the compute type.
    q, k, v = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    kernel = varlen_kernel(options, _flash_attn_works()) if packing.kernel == "flash" else None
    result = (
        in_one_call(kernel, packing, q, k, v, options) if kernel else _piecewise(packing, q, k, v, options)
    )
    return result[None].contiguous(), None


AttentionInterface.register(FLAT, _flat_attention)
