"""Checks that a job can continue training the adapter that it names.

That adapter keeps its own settings, so a `lora` key that asks for others is refused. A resumed run is not checked.
"""

from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists

from shardrun.trainer.config.job import Lora
from shardrun.trainer.config.patterns import matches
from shardrun.trainer.model.adapters.targets import ALL_LINEAR, named_targets, target_options
from shardrun.trainer.model.projections import linear_layers
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.util.errors import UserError

_REMEDY = "or set lora.fresh=true to merge that adapter and train a new one"
# These change the base's weights when they start, in a way that cannot be repeated from the adapter's files.
_UNREPEATABLE_STARTS = ("pissa_niter", "corda", "loftq", "lora_ga")


def _adapted_by(config: LoraConfig, model: Any) -> set[str]:
    """The paths of the modules and of the stacks of experts that a config adapts."""
    stacks = config.target_parameters or ()
    paths = {name for name, _ in model.named_parameters() if any(matches(name, stack) for stack in stacks)}
    if config.target_modules == ALL_LINEAR:
        return paths | set(linear_layers(model))
    modules = (path for path, _ in model.named_modules() if path and config.target_modules)
    return paths | {path for path in modules if check_target_module_exists(config, path)}


def _differing_key(model: Any, settings: Lora, saved: LoraConfig) -> str | None:
    """Returns a `lora` key that the job sets to another value than the saved adapter has, if there is one."""
    saved_modules = saved.modules_to_save or []
    expert_ranks = {rank for pattern, rank in saved.rank_pattern.items() if "expert" in pattern}
    agrees = {
        "r": settings.r == saved.r,
        "alpha": settings.alpha == saved.lora_alpha,
        "dropout": settings.dropout == saved.lora_dropout,
        "variant": getattr(saved, f"use_{settings.variant}", False),
        "bias": settings.bias == saved.bias,
        "modules_to_save": set(settings.modules_to_save) <= set(saved_modules),
        "expert_rank": expert_ranks == {settings.expert_rank} - {0},
    }
    if named_targets(settings):
        asked = LoraConfig(**target_options(model, settings, saved_modules))
        agrees["targets"] = _adapted_by(asked, model) == _adapted_by(saved, model)
    differing = (key for key, same in agrees.items() if not same)
    return next((key for key in differing if getattr(settings, key) != getattr(Lora(), key)), None)


def continued_config(model: Any, spec: ModelSpec) -> LoraConfig:
    """Returns the config of the adapter that is continued, to be put on `model`, or raises `UserError`."""
    name = spec.settings.name
    if spec.files.adapter_config().get("peft_type") != "LORA":
        raise UserError(f"{name} is not a LoRA adapter. Merge it into its model, and give that.")
    if spec.lora is None:
        raise UserError(
            f"{name} is an adapter, but lora is off. Set lora=true to continue it, "
            "or merge it first with `shardrun export RUN --merge`."
        )
    config = LoraConfig.from_pretrained(str(spec.files.adapter))
    config.inference_mode = False
    if spec.files.begun:
        return config
    if str(start := config.init_lora_weights).startswith(_UNREPEATABLE_STARTS):
        raise UserError(
            f"{name} was made with init_lora_weights={start}, which changed its base's weights in a way that cannot "
            "be repeated. Convert it to a plain LoRA adapter, with `path_initial_model_for_weight_conversion` in "
            "PEFT's `save_pretrained`."
        )
    if key := _differing_key(model, spec.lora, config):
        raise UserError(
            f"lora.{key} differs from that of the adapter in model.name, which keeps its own settings. "
            f"Remove lora.{key}, {_REMEDY}."
        )
    return config


def check_new_tokens(spec: ModelSpec) -> None:
    """Raises `UserError` if a new run adds tokens whose embeddings the adapter that it continues does not train."""
    saved, tokenizer = spec.files.adapter_config(), spec.tokenizer
    if spec.files.begun or not saved:
        return
    rows = saved.get("trainable_token_indices") or []
    trained = {token for ids in rows.values() for token in ids} if isinstance(rows, dict) else set(rows)
    if not (missing := [token for token in tokenizer.added_ids if token not in trained]):
        return
    token = tokenizer.hf.convert_ids_to_tokens(missing[0])
    asked = token in spec.settings.add_tokens
    raise UserError(
        f"{'model.add_tokens' if asked else 'The chat template'} adds the token {token!r}, and the adapter in "
        f"model.name has no embedding for it to train. {'Remove it' if asked else 'Use rows that are not chats'}, "
        f"{_REMEDY}."
    )
