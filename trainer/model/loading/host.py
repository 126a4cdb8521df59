"""Loads the model on the CPU, ready to be placed on devices.

Its pretrained weights stay memory-mapped from their files, in the dtype that they are stored in, so they take
no private memory until they are cast or moved. `stored_weights` says what happens to those that cannot be mapped.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from shardrun.trainer.config.model_files import fetch_weights
from shardrun.trainer.config.patterns import matches
from shardrun.trainer.distributed.seeding import generator_for
from shardrun.trainer.model.adapters.new_tokens import tokens_to_train
from shardrun.trainer.model.config_values import setting
from shardrun.trainer.model.freezing import freeze
from shardrun.trainer.model.loading import stored_weights
from shardrun.trainer.model.loading.stored_formats import StoredTensor, take_quantized
from shardrun.trainer.model.moe.layout import stacked_experts, stacks_of
from shardrun.trainer.model.skeleton import base_of, empty_model, layers_of
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.model.towers import freeze_towers
from shardrun.trainer.util.errors import UserError


@dataclass
class HostModel:
    """A model with its adapters, before it is placed on a device."""

    model: Any
    new_weights: list[str] = field(default_factory=list)
    """The parameters that the pretrained files do not have, such as a classifier."""


def own_attention(spec: ModelSpec, planned: str) -> str | None:
    """The `attn_implementation` to load the model with. None lets Transformers pick, which is SDPA if it can."""
    soft_capped = setting(spec.config.get_text_config(), "attn_logit_softcapping")
    return "eager" if planned == "eager" or soft_capped else None  # SDPA would ignore the soft cap.


def _stored_dtype(spec: ModelSpec, tensors: dict[str, StoredTensor]) -> torch.dtype:
    """The dtype of the largest tensor that is not quantized."""
    floats = [tensor for tensor in tensors.values() if tensor.dtype in stored_weights.DTYPES]
    if floats:
        return stored_weights.DTYPES[max(floats, key=lambda tensor: math.prod(tensor.shape)).dtype]
    return getattr(spec.config, "dtype", None) or torch.float32


def _init_std(spec: ModelSpec) -> float:
    return getattr(spec.config.get_text_config(), "initializer_range", None) or 0.02


def _restore_computed_buffers(model: Any, spec: ModelSpec) -> None:
    """Computes in fp32 the buffers that no file holds, such as Gemma's embedding scale. A 16-bit load rounds them."""
    saved = model.state_dict()
    narrow = (torch.bfloat16, torch.float16)
    rounded = {name: b for name, b in model.named_buffers() if name not in saved and b.dtype in narrow}
    if rounded:
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            exact = getattr(transformers, spec.auto_class).from_config(
                copy.deepcopy(spec.config),
                dtype=torch.float32,
                trust_remote_code=spec.settings.trust_remote_code,
            )
        for name, buffer in rounded.items():
            buffer.data = exact.get_buffer(name)


def _from_pretrained(spec: ModelSpec, attention: str | None, dtype: torch.dtype | None, lazily: bool) -> Any:
    """Returns the model and Transformers' report on it."""
    tensors = stored_weights.stored_tensors(spec.files.folder)
    if spec.stored_quantization and not tensors:
        raise UserError(f"{spec.files.name} is quantized, and not stored as safetensors. Save it as those.")
    deferred = take_quantized(tensors, spec.stored_quantization) if spec.stored_quantization else {}
    load_as = dtype if deferred and dtype and not lazily else _stored_dtype(spec, tensors)
    if lazily and any(".experts.0." in name for name in (*tensors, *deferred)):
        modules = stacked_experts(empty_model(spec)).values()
        stored_weights.defer_stacks(
            tensors, deferred, {p.shape for m in modules for p in stacks_of(m).values()}
        )
    options = {
        "config": copy.deepcopy(spec.config),
        "dtype": load_as,
        "attn_implementation": attention,
        "ignore_mismatched_sizes": True,
        "output_loading_info": True,
    }
    if not deferred:
        model, report = getattr(transformers, spec.auto_class).from_pretrained(
            spec.files.folder, trust_remote_code=spec.settings.trust_remote_code, **options
        )
    else:
        given = stored_weights.placeholders(deferred, load_as) if lazily else {}
        given = given or {name: weight.load(load_as) for name, weight in deferred.items()}
        empty = empty_model(spec)
        model, report = type(empty).from_pretrained(
            None, state_dict=stored_weights.mapped(tensors) | given, **options | {"config": empty.config}
        )
        if lazily and not stored_weights.attach_deferred(model, deferred, given):
            del model
            return _from_pretrained(spec, attention, dtype, lazily=False)
        if model.can_generate() and (spec.files.folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(spec.files.folder)
    if spec.rules.keeps_wide_tensors:
        stored_weights.restore_wide_tensors(model, tensors if load_as != torch.float32 else {})
        _restore_computed_buffers(model, spec)
    return model, report


def _check_has_head(model: Any, spec: ModelSpec, new: Mapping[str, nn.Parameter]) -> None:
    """Refuses a language model whose output head would be random. An adapter may bring one."""
    head = getattr(model.get_output_embeddings(), "weight", None) if spec.generates else None
    name = next((name for name, parameter in new.items() if parameter is head), None)
    if name is None or spec.files.begun or head is model.get_input_embeddings().weight:
        return
    saved = spec.files.adapter_config().get("modules_to_save") or ()
    if not any(matches(name.rpartition(".")[0], module) for module in saved):
        raise UserError(
            f"The weights of {spec.files.name} have no {name}, so it cannot predict tokens. It may be a classifier or "
            "a reward model. Give the language model that it was made from."
        )


def _pretrained(spec: ModelSpec, attention: str | None, dtype: torch.dtype | None, lazily: bool) -> HostModel:
    fetch_weights(spec.files)
    model, report = _from_pretrained(spec, attention, dtype, lazily)
    absent = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    new = {name: parameter for name, parameter in model.named_parameters() if name in absent}
    body = {id(p) for part in (*layers_of(model), model.get_input_embeddings()) for p in part.parameters()}
    _check_has_head(model, spec, new)
    for name, parameter in new.items():
        if id(parameter) in body:
            raise UserError(
                f"The weights of {spec.files.name} have no {name} of the shape that its config asks for. "
                "Check model.config, and that the model's files are complete."
            )
        values = parameter.data.float()
        if parameter.dim() > 1:
            values.normal_(0, _init_std(spec), generator=generator_for(spec.seed, name))
        parameter.data = values.zero_() if name.endswith("bias") else values
    return HostModel(model, list(new))


def _grow_embeddings(model: Any, spec: ModelSpec) -> None:
    """Adds rows for new tokens. It never shrinks: many models have more rows than their tokenizer has tokens."""
    old, wanted = model.get_input_embeddings().num_embeddings, len(spec.tokenizer.hf)
    if wanted <= old:
        return
    model.resize_token_embeddings(wanted, mean_resizing=False)
    for name, module in (("output", model.get_output_embeddings()), ("input", model.get_input_embeddings())):
        if module is not None and not module.weight.is_meta:
            # Near the mean, a new token starts out unlikely; the noise tells the new tokens apart.
            weight = module.weight.data
            noise = torch.randn(weight[old:].shape, generator=generator_for(spec.seed, name))
            weight[old:] = weight[:old].mean(dim=0, dtype=torch.float32) + noise * _init_std(spec) / 10


def _seed_adapter(model: nn.Module, seed: int) -> None:
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:
            bound = parameter[0].numel() ** -0.5  # PEFT's own distribution.
            parameter.data = torch.empty(parameter.shape).uniform_(
                -bound, bound, generator=generator_for(seed, name)
            )
        elif ".lora_embedding_B." in name:
            parameter.data = torch.randn(parameter.shape, generator=generator_for(seed, name))


def _adapted(host: HostModel, spec: ModelSpec, with_weights: bool) -> Any:
    from shardrun.trainer.model.adapters.lora import add_adapter, load_adapter_weights

    new_modules = sorted({name.rpartition(".")[0] for name in host.new_weights})
    with torch.device("cpu" if with_weights else "meta"):
        model = add_adapter(host.model, spec, tokens_to_train(spec), new_modules)
    for module in model.modules():
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            stored_weights.load_deferred(module, torch.float32)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    if with_weights and spec.files.adapter:
        load_adapter_weights(model, spec)
    elif with_weights:
        _seed_adapter(model, spec.seed)
    return model


def _finish(host: HostModel, spec: ModelSpec, with_weights: bool) -> HostModel:
    _grow_embeddings(host.model, spec)
    if spec.lora or spec.files.adapter:
        host.model = _adapted(host, spec, with_weights)
    if spec.rules.removes_towers:
        freeze_towers(base_of(host.model))
    freeze(host.model, spec, host.new_weights)
    return host


def load_on_host(
    spec: ModelSpec, attention: str | None = None, dtype: torch.dtype | None = None, lazily: bool = False
) -> HostModel:
    """Loads the pretrained weights, and gives new weights values that depend only on the seed and their name.

    Weights that are stored quantized are dequantized to `dtype`. With `lazily`, those and the experts that must be
    stacked are left as placeholders, for `Placement` or `stored_weights.load_deferred` to fill.
    """
    return _finish(_pretrained(spec, attention, dtype, lazily), spec, with_weights=True)


def mirror_on_meta(spec: ModelSpec, attention: str | None, new_weights: list[str]) -> HostModel:
    """Builds the module tree of `load_on_host` on the meta device, for a rank that is sent its weights."""
    return _finish(HostModel(empty_model(spec, attention), new_weights), spec, with_weights=False)
