"""A model's shape, counted from its module tree on the meta device."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, get_args

from torch import nn

from shardrun.trainer.fit.shape import Activations, Cost, ModelShape, Numerics, Weights
from shardrun.trainer.fit.tracing import Tracer

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task


def measure_model(task: Task) -> ModelShape:
    from shardrun.trainer.model.skeleton import build_skeleton, layers_of, quantizable

    model = build_skeleton(task)
    return measure_modules(model, layers_of(model), quantizable(model))


def _setting(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None))), None)


def _estimated(layers: Sequence[nn.Module], hidden: int, heads: int, size: int, fused: bool) -> Activations:
    """For a model that cannot be traced: as if each matrix kept its input and its output."""
    scores = Cost(per_pair=0 if fused else heads * (4 + size))
    saved = tuple(
        scores
        + Cost(size * sum(sum(p.shape[-2:]) for p in layer.parameters() if min(p.shape[-2:]) > 1 < p.ndim))
        for layer in layers
    )
    largest = max(saved, key=lambda cost: cost.per_token, default=Cost())
    return Activations(saved, (Cost(hidden * 4),) * len(layers), Cost(hidden * 12), largest * 0.5)


def measure_modules(model: Any, layers: Sequence[nn.Module], quantized_names: Collection[str]) -> ModelShape:
    """`model` is used up: its weights are replaced."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config = base.config.get_text_config() if not base.config.is_encoder_decoder else base.config
    modules = dict(base.named_modules()) | dict(model.named_modules())
    quantized = {id(modules[name].weight) for name in quantized_names}

    def count(parameters: Iterable[nn.Parameter]) -> Weights:
        listed = list(parameters)
        frozen = [p for p in listed if not p.requires_grad]
        return Weights(
            sum(p.numel() for p in listed if p.requires_grad),
            sum(p.numel() for p in frozen),
            sum(p.numel() for p in frozen if id(p) in quantized),
        )

    in_layers = {id(p): p for layer in layers for p in layer.parameters()}
    trainable = [p for p in model.parameters() if p.requires_grad]
    experts = _setting(config, "num_local_experts", "num_experts", "n_routed_experts")
    stacked = [p for p in in_layers.values() if p.ndim == 3 and p.shape[0] == experts]
    unused_share = 1 - (_setting(config, "num_experts_per_tok") or 1) / experts if stacked else 0
    active = sum(p.numel() for p in in_layers.values()) - unused_share * sum(p.numel() for p in stacked)
    head = base.get_output_embeddings()
    hidden = _setting(config, "hidden_size", "d_model") or base.get_input_embeddings().weight.shape[1]
    heads = _setting(config, "num_attention_heads") or 1
    head_width = _setting(config, "head_dim") or hidden // heads
    counted: dict[str, Any] = {
        "layers": tuple(count(layer.parameters()) for layer in layers),
        "outer": count(p for p in model.parameters() if id(p) not in in_layers),
        "vocabulary": 0 if head is None else head.weight.shape[0],
        "head_trains": head is not None and head.weight.requires_grad,
        "largest_trainable": max((p.numel() for p in trainable), default=0),
        "largest_quantizable": max((p.numel() for p in model.parameters() if id(p) in quantized), default=0),
        "factored_moments": sum(
            p.numel() // p.shape[-1] + p.numel() // p.shape[-2] if p.ndim > 1 else p.numel()
            for p in trainable
        ),
        "frozen_experts": sum(p.numel() for p in stacked if not p.requires_grad),
    }
    variants = [(numerics, fused) for numerics in get_args(Numerics) for fused in (True, False)]
    failure = None
    for module in base.modules():
        settings: Any = getattr(module, "config", None)
        if getattr(settings, "use_cache", False):
            settings.use_cache = False
    try:
        tracer = Tracer(base, layers)
        activations = {variant: tracer.trace(*variant) for variant in variants}
    except Exception as error:  # The forward pass may be anyone's code. The plan reports the failure.
        failure = f"{type(error).__name__}: {error}".splitlines()[0]
        activations = {
            (numerics, fused): _estimated(layers, hidden, heads, 4 if numerics == "fp32" else 2, fused)
            for numerics, fused in variants
        }
    dropouts = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "dropout_rate")
    return ModelShape(
        **counted,
        hidden_size=hidden,
        active_parameters=active,
        activations=activations,
        key_value_width=2 * (_setting(config, "num_key_value_heads") or heads) * head_width,
        encoder_decoder=bool(base.config.is_encoder_decoder),
        max_positions=_setting(config, "max_position_embeddings", "n_positions"),
        supports_sdpa=bool(getattr(base, "_supports_sdpa", False)),
        supports_flash=bool(getattr(base, "_supports_attention_backend", False)),
        supports_checkpointing=bool(getattr(base, "supports_gradient_checkpointing", False)),
        attention_dropout=bool(_setting(config, *dropouts)),
        soft_capped_attention=bool(_setting(config, "attn_logit_softcapping")),
        trace_failure=failure,
    )
