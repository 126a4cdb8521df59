"""Adds a new LoRA adapter to a model, or loads an existing one to train further."""

import warnings
from collections.abc import Sequence
from typing import Any

from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.tuners_utils import check_target_module_exists
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardrun.trainer.config.job import Lora
from shardrun.trainer.config.model_files import ADAPTER_WEIGHTS
from shardrun.trainer.model.adapters.continued import continued_config
from shardrun.trainer.model.adapters.new_head import config_for_head, weights_for_head
from shardrun.trainer.model.adapters.targets import ALL_LINEAR, check_names, named_targets, target_options
from shardrun.trainer.model.kernels.fused_lora import FusedLinear
from shardrun.trainer.model.kernels.lora import set_fused
from shardrun.trainer.model.moe.layout import listed_expert_paths, stacked_experts
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.util.errors import UserError, one_line


def _embedding_names(model: Any) -> list[str]:
    """The input embedding, and the output head where it is a matrix of its own."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    wanted = [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
    return [name for name, module in model.named_modules() if any(module is other for other in wanted)]


def _check_keys_apply(model: Any, settings: Lora) -> None:
    """Refuses the keys that this model leaves without effect."""
    if settings.expert_rank not in ("auto", 0) and not (stacked_experts(model) or listed_expert_paths(model)):
        raise UserError(
            "lora.expert_rank would have no effect. This model has no experts. Remove lora.expert_rank."
        )
    if settings.bias != "none" and not any("bias" in name for name, _ in model.named_parameters()):
        raise UserError("lora.bias would have no effect. This model has no biases. Remove lora.bias.")


def _new_config(model: Any, spec: ModelSpec, settings: Lora, new_modules: Sequence[str]) -> LoraConfig:
    if not spec.files.begun:
        _check_keys_apply(model, settings)
    check_names(model, "lora.modules_to_save", settings.modules_to_save)
    heads = []
    if not spec.generates:  # A task's head is small, and is trained in full.
        heads = [
            name
            for name, part in model.named_children()
            if part is not model.base_model and list(part.parameters())
        ]
    others = [name for name in new_modules if name.split(".")[0] not in heads]
    saved = [*settings.modules_to_save, *heads, *others]
    embeddings_saved = any(name.rpartition(".")[2] in saved for name in _embedding_names(model))
    if not spec.rules.only_projections:
        check_names(model, "lora.targets", named_targets(settings))
        targets: dict[str, Any] = {"target_modules": named_targets(settings) or ALL_LINEAR}
    else:
        targets = target_options(model, settings, saved, spec.adapted_layers)
    return LoraConfig(
        task_type=spec.peft_type,
        r=settings.r,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        use_rslora=settings.variant == "rslora",
        use_dora=settings.variant == "dora",
        bias=settings.bias,
        modules_to_save=list(dict.fromkeys(saved)) or None,
        ensure_weight_tying=embeddings_saved and len(_embedding_names(model)) == 1,
        **targets,
    )


def _check_trains_rows(
    config: LoraConfig, embeddings: Sequence[str], spec: ModelSpec, token_ids: Sequence[int]
) -> None:
    """PEFT cannot train some rows of an embedding that also has an adapter."""
    if config.target_modules == ALL_LINEAR or not config.target_modules:
        return
    if adapted := [name for name in embeddings if check_target_module_exists(config, name)]:
        name, token = adapted[0].rpartition(".")[2], spec.tokenizer.hf.convert_ids_to_tokens(token_ids[0])
        raise UserError(
            f"The new token {token!r} needs its own row of {name} trained, which cannot go with an adapter on {name}. "
            f"Move {name} from lora.targets to lora.modules_to_save, or leave it out."
        )


def add_adapter(model: Any, spec: ModelSpec, token_ids: Sequence[int], new_modules: Sequence[str]) -> Any:
    """Wraps the model in PEFT, with a new adapter or the config of the one that is continued.

    A new adapter also trains the embedding rows `token_ids`, and the whole of `new_modules`, which have no
    pretrained weights.
    """
    if spec.files.adapter:
        config = config_for_head(continued_config(model, spec), spec)
    else:
        assert spec.lora is not None
        config = _new_config(model, spec, spec.lora, new_modules)
        saved = config.modules_to_save or []
        rest = [name for name in _embedding_names(model) if name.rpartition(".")[2] not in saved]
        if token_ids and rest:
            _check_trains_rows(config, rest, spec, token_ids)
            config.trainable_token_indices = {name: list(token_ids) for name in rest}
    if config.use_dora and spec.settings.quantization != "none" and Conv1D in map(type, model.modules()):
        raise UserError(
            f"DoRA cannot adapt the Conv1D layers of {spec.files.name} once they are quantized. "
            "Remove lora.variant or model.quantization."
        )
    config._register_custom_module({nn.Linear: FusedLinear, Conv1D: FusedLinear})
    targets = config.target_modules
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # PEFT announces each default that it corrects.
        try:
            adapted = get_peft_model(model, config)
        except ValueError as error:
            remedy = "Give the model that it was made for." if spec.files.adapter else "Change lora.targets."
            raise UserError(
                f"PEFT cannot put the adapter on {spec.files.name}: {one_line(error)}. {remedy}"
            ) from None
    if not isinstance(targets, str) and not spec.files.adapter and spec.rules.only_projections:
        # PEFT shortens a long list to names that match other modules when the adapter is loaded.
        config.target_modules = targets
    set_fused(adapted, spec.fused_lora)
    config.base_model_name_or_path, config.revision = spec.files.name, spec.files.revision
    return adapted


def load_adapter_weights(model: Any, spec: ModelSpec) -> None:
    """Loads the weights of the adapter that is continued into the model that `add_adapter` returned."""
    assert spec.files.adapter is not None
    file = spec.files.adapter / ADAPTER_WEIGHTS
    if not file.exists():
        raise UserError(f"{file} is missing. Save the adapter as safetensors.")
    weights = weights_for_head(load_file(file), model, spec)
    if unused := set_peft_model_state_dict(model, weights).unexpected_keys:
        raise UserError(
            f"{spec.files.name} has no place for {unused[0]} of {file}. Give the model that the adapter was made for."
        )
