"""The model in host memory, ready to be placed on devices.

Its pretrained weights stay mapped from their files, in the type that they are stored in, so they
take no memory of the process's own until they are cast or moved.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors import safe_open
from torch import nn

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.model.files import fetch_weights
from shardrun.trainer.model.seeding import generator_for
from shardrun.trainer.model.skeleton import empty_model, layers_of

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task

_STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


@dataclass
class HostModel:
    model: Any
    new_weights: list[str] = field(default_factory=list)
    """The parameters that the pretrained files do not have, such as a classifier."""


def own_attention(task: Task, planned: str) -> str | None:
    """The transformers kernel for padded inputs. None is its best: SDPA where the model has it."""
    soft_capped = getattr(task.config.get_text_config(), "attn_logit_softcapping", None)
    return "eager" if planned == "eager" or soft_capped else None  # Its SDPA would ignore the cap.


def _stored_dtype(task: Task) -> torch.dtype:
    for file in sorted(task.files.folder.glob("model*.safetensors"))[:1]:
        with safe_open(file, "pt") as tensors:
            slices = [tensors.get_slice(name) for name in tensors.keys()]  # noqa: SIM118
            largest = max(slices, key=lambda part: math.prod(part.get_shape()))
            return _STORED_TYPES.get(largest.get_dtype(), torch.float32)
    return getattr(task.config, "dtype", None) or torch.float32


def _spread(task: Task) -> float:
    return getattr(task.config.get_text_config(), "initializer_range", None) or 0.02


def _pretrained(task: Task, attention: str | None) -> HostModel:
    fetch_weights(task.files)
    model, report = getattr(transformers, task.auto_class).from_pretrained(
        task.files.folder,
        config=copy.deepcopy(task.config),
        dtype=_stored_dtype(task),
        attn_implementation=attention,
        trust_remote_code=task.job.model.trust_remote_code,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    absent = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    new = {name: parameter for name, parameter in model.named_parameters() if name in absent}
    body = {id(p) for part in (*layers_of(model), model.get_input_embeddings()) for p in part.parameters()}
    for name, parameter in new.items():
        if id(parameter) in body:
            raise UserError(
                f"The weights of {task.files.name} have no {name} of the shape that its config asks for. "
                "Check model.config, and that the model's files are complete."
            )
        values = parameter.data.float()
        if parameter.dim() > 1:
            values.normal_(0, _spread(task), generator=generator_for(task.job.train.seed, name))
        parameter.data = values.zero_() if name.endswith("bias") else values
    return HostModel(model, list(new))


def _grow_embeddings(model: Any, task: Task) -> None:
    """Never shrinks: many models have more rows than their tokenizer has tokens."""
    old, wanted = model.get_input_embeddings().num_embeddings, len(task.vocabulary.tokenizer)
    if wanted <= old:
        return
    model.resize_token_embeddings(wanted, mean_resizing=False)
    for name, module in (("output", model.get_output_embeddings()), ("input", model.get_input_embeddings())):
        if module is not None and not module.weight.is_meta:
            # Near the mean, a new token starts out unlikely; the noise tells the new tokens apart.
            weight = module.weight.data
            noise = torch.randn(weight[old:].shape, generator=generator_for(task.job.train.seed, name))
            weight[old:] = weight[:old].mean(dim=0, dtype=torch.float32) + noise * _spread(task) / 10


def _seed_adapter(model: nn.Module, seed: int) -> None:
    for name, parameter in model.named_parameters():
        if ".lora_A." in name:
            bound = parameter[0].numel() ** -0.5  # PEFT's own distribution.
            parameter.data = torch.empty(parameter.shape).uniform_(
                -bound, bound, generator=generator_for(seed, name)
            )
        elif ".lora_embedding_B." in name:
            parameter.data = torch.randn(parameter.shape, generator=generator_for(seed, name))


def _adapted(host: HostModel, task: Task, with_weights: bool) -> Any:
    from shardrun.trainer.model.adapters import add_adapter, load_adapter_weights

    new_modules = sorted({name.rpartition(".")[0] for name in host.new_weights})
    with torch.device("cpu" if with_weights else "meta"):
        model = add_adapter(host.model, task, task.vocabulary.trained_token_ids, new_modules)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    if with_weights and task.files.adapter:
        load_adapter_weights(model, task)
    elif with_weights:
        _seed_adapter(model, task.job.train.seed)
    return model


def _finish(host: HostModel, task: Task, with_weights: bool) -> HostModel:
    _grow_embeddings(host.model, task)
    if task.job.lora or task.files.adapter:
        host.model = _adapted(host, task, with_weights)
    return host


def load_on_host(task: Task, attention: str | None = None) -> HostModel:
    return _finish(_pretrained(task, attention), task, with_weights=True)


def mirror_on_meta(task: Task, attention: str | None, new_weights: list[str]) -> HostModel:
    """The same tree as `load_on_host` gives, for a rank that will be sent its weights."""
    return _finish(HostModel(empty_model(task, attention), new_weights), task, with_weights=False)
