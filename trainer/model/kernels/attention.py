"""Causal attention over a packed micro-batch, registered with Transformers under the name `PACKED`.

`batching.packing` describes the row. There are two ways to the same result: `varlen_attention` makes one call
of a flash kernel, and `piecewise_attention` makes SDPA or eager calls for each prefix node. Both take `q` as
(tokens, heads, head_size) and `k` and `v` as (tokens, kv_heads, head_size), and return the shape of `q`.

An attention *sink* is a learned score for each head that joins every softmax, and has no value.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad, scaled_dot_product_attention
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface

from shardrun.trainer.batching.packing import Packing, copy_rows
from shardrun.trainer.model.kernels.ulysses import attend_across_ranks

PACKED = "shardrun_packed"
FLASH_HEAD_SIZE = 256
"""The largest head that flash kernels take. Layers with larger ones attend piecewise."""
# The first layer builds a row's masks and the others reuse them. They are filed under one of the row's tensors, so
# that they are freed with the row.
_masks = WeakTensorKeyDictionary()
_SINK_CHANNELS = 8  # One is needed, and kernels want multiples of 8.


class AttentionOptions(NamedTuple):
    """One layer's attention settings: score scale, dropout rate, sliding window, and soft cap on the scores."""

    scale: float
    dropout: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None
    """(heads,)."""


def _mask(
    packing: Packing, prefix: int, members: tuple[int, ...], window: int | None, like: Tensor
) -> Tensor:
    """The additive mask of members that share a prefix, (queries, prefix + queries).

    The queries are the members' own tokens. The keys are the prefix's tokens, then those same tokens.
    """
    key = (prefix, members, window, like.dtype)
    masks = _masks.setdefault(packing.varlen.cu_seqlens_q, {})
    if key not in masks:
        position = torch.cat([torch.arange(prefix), *(torch.arange(prefix, prefix + n) for n in members)])
        owner = torch.repeat_interleave(torch.tensor([prefix, *members]))
        distance = position[prefix:, None] - position
        allowed = ((owner == 0) | (owner[prefix:, None] == owner)) & (distance >= 0)
        if window:
            allowed &= distance < window
        additive = torch.zeros(allowed.shape, dtype=like.dtype).masked_fill_(~allowed, -torch.inf)
        masks[key] = additive.to(like.device, non_blocking=True)
    return masks[key]


def _heads_first(q: Tensor, k: Tensor, v: Tensor, eager: bool) -> tuple[Tensor, Tensor, Tensor]:
    """From (tokens, heads, head_size) to (batch, heads, tokens, head_size), with GQA laid out to suit the kernel.

    The batch is 1, except where the CPU path makes each key head a batch entry of its own.
    """
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
    group = len(q) // len(k)
    if group > 1 and (eager or q.device.type != "cpu"):
        # On a GPU, SDPA's only kernel for grouped heads with a mask or in fp32 is the quadratic one.
        k, v = (tensor.repeat_interleave(group, dim=0) for tensor in (k, v))
    elif group > 1 and len(k) % torch.get_num_threads():
        # The CPU's backward pass gives each thread whole key heads. As views, there is one for each query head.
        k, v = (tensor[:, None].expand(-1, group, -1, -1) for tensor in (k, v))
        return q.unflatten(0, (-1, group)), k, v
    return q[None], k[None], v[None]


def _with_sink_key(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Puts a token in front whose value is zero, and whose key scores `sinks` against every query.

    A new channel holds each head's sink in the queries, 1 in the new key and 0 in the others.
    """
    channels = pad(sinks.to(q.dtype)[:, None], (0, _SINK_CHANNELS - 1)).expand(len(q), -1, -1)
    k, v = (pad(tensor, (0, _SINK_CHANNELS, 0, 0, 1, 0)) for tensor in (k, v))
    k[0, :, q.shape[-1]] = 1
    return pad(torch.cat([q, channels], dim=-1), (0, 0, 0, 0, 1, 0)), k, v


def _attend(
    packing: Packing, q: Tensor, k: Tensor, v: Tensor, members: tuple[int, ...], options: AttentionOptions
) -> Tensor:
    """One SDPA or eager call for members of the given lengths. Returns (queries, heads, head_size).

    `q` has that shape too. `k` and `v` are (prefix + queries, kv_heads, head_size): they may start with a
    shared prefix that has no queries in this call.
    """
    prefix = len(k) - len(q)
    window = options.window if options.window and options.window < prefix + max(members) else None
    eager = packing.kernel == "eager" or options.softcap is not None
    causal = not (prefix or window or eager or len(members) > 1)
    mask = None if causal else _mask(packing, prefix, members, window, q)
    queries, _, size = q.shape
    if options.sinks is not None:
        q, k, v = _with_sink_key(q, k, v, options.sinks / options.scale)
        mask = None if mask is None else pad(mask, (1, 0, 1, 0))
    q, k, v = _heads_first(q, k, v, eager)
    if eager and mask is not None:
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
    result = result.permute(2, 0, 1, 3).flatten(1, 2)
    return result if options.sinks is None else result[-queries:, :, :size]


def _bundles(prefix: int, members: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Groups the members' lengths into attention calls, so that short members share one copy of the prefix's keys."""
    bundle: list[int] = []
    for length in members:
        if bundle and sum(bundle) + length > prefix // 2:
            yield tuple(bundle)
            bundle = []
        bundle.append(length)
    yield tuple(bundle)


def piecewise_attention(
    packing: Packing, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> Tensor:
    """Attends over the packed row in several small calls, so that no (tokens, tokens) mask is ever built.

    1. Split `q`, `k` and `v` along the row into each node's prefix and its bundles of members.
    2. Attend within each prefix, once.
    3. For each bundle, put the prefix's keys and values before its own, and attend under `_mask`.
    4. Concatenate the results in row order: (tokens, heads, head_size).
    """
    nodes = [(prefix, list(_bundles(prefix, members))) for prefix, members in packing.nodes]
    sizes = [size for prefix, bundles in nodes for size in (prefix, *map(sum, bundles)) if size]
    # The backward pass of `split` is one concatenation. That of each slice would fill a row-sized tensor.
    pieces = zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
    results = []
    for prefix, bundles in nodes:
        if not prefix:
            results += [_attend(packing, *next(pieces), bundle, options) for bundle in bundles]
            continue
        shared = next(pieces)
        results.append(_attend(packing, *shared, (prefix,), options))
        # Autograd sums the bundles' gradients in the dtype of the tensor that they share, so make that fp32.
        exact = [part.float() for part in shared[1:]]
        for bundle in bundles:
            own = next(pieces)
            keys, values = (torch.cat([a.to(b.dtype), b]) for a, b in zip(exact, own[1:], strict=True))
            if len(bundle) == 1 and bundle[0] > 8 * prefix:
                # Repeating a short prefix's queries allows a plain causal call, which is cheaper than a mask.
                queries = torch.cat([shared[0], own[0]])
                results.append(_attend(packing, queries, keys, values, (len(keys),), options)[prefix:])
            else:
                results.append(_attend(packing, own[0], keys, values, bundle, options))
    return torch.cat(results) if len(results) > 1 else results[0]


def _flash_attn_kernel(
    q: Tensor, k: Tensor, v: Tensor, *bounds: Any, options: AttentionOptions, with_lse: bool = False
) -> Any:
    from flash_attn import flash_attn_varlen_func

    window = (options.window - 1, 0) if options.window else (-1, -1)
    result = flash_attn_varlen_func(
        q, k, v, *bounds, dropout_p=options.dropout, softmax_scale=options.scale,
        causal=True, window_size=window, softcap=options.softcap or 0.0, return_attn_probs=with_lse,
    )  # fmt: skip
    return result[:2] if with_lse else result


def _torch_kernel(
    q: Tensor, k: Tensor, v: Tensor, *bounds: Any, options: AttentionOptions, with_lse: bool = False
) -> Any:
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    grouping: dict[str, Any] = {"enable_gqa": True} if _torch_groups_heads() else {}
    if not grouping:
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    window, wanted = (options.window - 1 if options.window else -1, 0), AuxRequest(lse=with_lse)
    return varlen_attn(
        q, k, v, *bounds, return_aux=wanted, scale=options.scale, window_size=window, **grouping
    )


@cache
def _torch_groups_heads() -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


@cache
def flash_attn_works() -> bool:
    """Whether the flash-attn package imports. One that was built against another torch does not."""
    try:
        return hasattr(import_module("flash_attn"), "flash_attn_varlen_func")
    except ImportError:
        return False


def varlen_kernel(options: AttentionOptions, has_flash_attn: bool) -> Callable[..., Tensor] | None:
    """Picks flash-attn's variable-length kernel, or else torch's.

    Returns None if only torch's is available and the options need dropout or soft-capping, which it lacks.
    With `with_lse`, a kernel also returns the log of each softmax's sum, (heads, tokens), without a gradient.
    """
    if has_flash_attn:
        return _flash_attn_kernel
    return None if options.dropout or options.softcap else _torch_kernel


def varlen_attention(
    kernel: Callable[..., Tensor],
    packing: Packing,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """Attends over the packed row in one call of a variable-length flash kernel.

    These kernels align the causal mask with the last key, so a shared prefix is just more keys in front of each
    member's. With shared prefixes, `k` and `v` are first expanded to (cu_seqlens_k[-1], kv_heads, head_size).
    """
    index = packing.varlen
    if index.keys is not None:
        k, v = copy_rows(k, index.keys), copy_rows(v, index.keys)
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if options.sinks is None:
        return kernel(q, k, v, *index[:4], options=options)
    # A sink takes the share `sigmoid(sink - lse)` of each softmax, where `lse` is the log of the others' sum.
    result, lse = kernel(q, k, v, *index[:4], options=options, with_lse=True)
    lse = lse.detach().T
    if torch.is_grad_enabled():
        # The mean score under fixed weights has the gradient of `lse`. Attending to the keys themselves gives it.
        keys = kernel(q.detach(), k.detach(), k, *index[:4], options=options._replace(dropout=0.0))
        score = (q * keys).sum(-1, dtype=torch.float32) * options.scale
        lse = lse + (score - score.detach())
    return result * torch.sigmoid(lse - options.sinks.float())[..., None].to(result.dtype)


def check_packable(attention_mask: Tensor | None, arguments: dict[str, Any]) -> None:
    """Raises `NotImplementedError`, with a reason for the user, if an attention call cannot be run packed."""
    if arguments.get("packing") is None:
        raise NotImplementedError("it does not hand extra arguments on to its attention")
    biased = any(arguments.get(name) is not None for name in ("position_bias", "alibi"))
    if attention_mask is not None or biased:
        raise NotImplementedError("its attention has masks or biases of its own")


@torch.compiler.disable
def _packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """The function that Transformers calls in each attention layer. Returns (1, tokens, heads, head_size).

    `query` is (1, heads, tokens, head_size), and `key` and `value` are (1, kv_heads, tokens, head_size).
    """
    check_packable(attention_mask, kwargs)
    packing, scale = kwargs["packing"], kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = AttentionOptions(
        scale, kwargs.get("dropout") or 0.0, *map(kwargs.get, ("sliding_window", "softcap", "s_aux"))
    )
    if packing.on_window:
        packing.on_window(options.window)
    # Rotary embeddings can leave queries and keys in fp32 while the values are in the compute dtype.
    q, k, v = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    if narrower := max(0, q.shape[-1] - v.shape[-1]):  # As in latent attention. Fused kernels take one size.
        v = pad(v, (0, narrower))
    flash = packing.kernel == "flash" and v.shape[-1] == q.shape[-1] <= FLASH_HEAD_SIZE
    kernel = varlen_kernel(options, flash_attn_works()) if flash else None

    def attend(q: Tensor, k: Tensor, v: Tensor, heads: range) -> Tensor:
        own = (
            options
            if options.sinks is None
            else options._replace(sinks=options.sinks[heads.start : heads.stop])
        )
        return (
            varlen_attention(kernel, packing, q, k, v, own)
            if kernel
            else piecewise_attention(packing, q, k, v, own)
        )

    if packing.context.size > 1:
        result = attend_across_ranks(packing.context, packing.tokens, attend, q, k, v)
    else:
        result = attend(q, k, v, range(q.shape[1]))
    return (result[..., :-narrower] if narrower else result)[None].contiguous(), None


AttentionInterface.register(PACKED, _packed_attention)
