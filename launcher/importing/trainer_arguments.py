"""Translates the keys that all three tools share. Most come from Transformers' TrainingArguments."""

import re
from dataclasses import replace

from shardrun.launcher.importing.translation import Translation, listed
from shardrun.trainer.util.yaml_text import parse_yaml

ASSUMED_EXAMPLE_TOKENS = 512

_SCHEDULES = {
    "cosine": "cosine",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
    "warmup_stable_decay": "wsd",
}
_SCHEDULE_OPTIONS = ("min_lr", "min_lr_rate", "min_lr_ratio", "num_decay_steps")
_AS_HERE = (("decay_type", "cosine"), ("warmup_type", "linear"), ("num_cycles", 0.5))
_SCORES = {"loss": "loss", "rewards/accuracies": "reward_accuracy", "rewards/margins": "reward_margin"}
_TRACKERS = ("tensorboard", "wandb", "mlflow")
_NEEDLESS = {
    "the planner picks the precision": "bf16 fp16 tf32 pure_bf16 bfloat16 float16 torch_dtype dtype bf16_full_eval "
    "bnb_4bit_quant_storage bnb_4bit_compute_dtype",
    "the planner picks the kernels": "attn_implementation flash_attention flash_attn use_flash_attention_2 "
    "sdp_attention xformers_attention flex_attention eager_attention use_liger_kernel enable_liger_kernel liger_rope "
    "liger_rms_norm liger_glu_activation liger_layer_norm liger_fused_linear_cross_entropy cut_cross_entropy "
    "use_unsloth lora_mlp_kernel lora_qkv_kernel lora_o_kernel",
    "the planner saves memory where it must": "gradient_checkpointing gradient_checkpointing_kwargs "
    "disable_gradient_checkpointing activation_offloading use_reentrant_gc low_cpu_mem_usage",
    "the planner picks how to spread the model": "deepspeed fsdp fsdp_config fsdp_version ddp_timeout ddp_backend "
    "ddp_find_unused_parameters local_rank device_map",
    "micro-batches are filled to a token budget": "per_device_eval_batch_size eval_batch_size eval_sample_packing "
    "eval_packing pad_to_sequence_len group_by_length padding_free neat_packing auto_find_batch_size "
    "packing_strategy eval_accumulation_steps pad_to_multiple_of",
    "data is prepared and cached by itself": "preprocessing_num_workers dataloader_num_workers dataset_num_proc "
    "dataset_processes dataset_prepared_path overwrite_cache remove_unused_columns dataloader_pin_memory "
    "dataloader_prefetch_factor preprocessing_batch_size",
    "every step is recorded, and plotted in the report": "logging_steps logging_strategy logging_first_step "
    "log_level plot_loss logging_dir disable_tqdm include_num_input_tokens_seen",
    "the same command resumes, and --restart begins again": "overwrite_output_dir auto_resume_from_checkpoints",
    "a checkpoint always holds what a resume needs": "save_only_model save_safetensors",
    "the model's own files say so": "model_type tokenizer_type tokenizer_use_fast use_fast_tokenizer",
    "`shardrun train` trains, and scores what is held out": "do_train do_eval",
}


def batch(t: Translation, size_key: str, default_size: int, packing_key: str, packed: bool) -> None:
    """Set `train.global_batch_size` from the per-device size, the accumulation steps and the GPU count.

    If the source packs examples, its tokens per step are converted to examples, so set `data.max_length` first.
    """
    keys = (size_key, "gradient_accumulation_steps")
    size, steps, gpus = t.number(size_key, default_size), t.number(keys[1], 1), t.gpus or 1
    rows = size * steps * gpus
    note = f"The batch is {size} on each GPU x {steps} accumulated x {gpus} GPU{'s' if gpus > 1 else ''} = {rows}."
    t.notes.append(note if t.gpus else f"{note} The file does not say how many GPUs it is for: give --gpus.")
    if packed:
        length, each = t.job["data"]["max_length"], t.example_tokens or ASSUMED_EXAMPLE_TOKENS
        tokens = rows * length
        rows = max(rows, round(tokens / each))
        note = f"Packed to {length:,} tokens, a step holds {tokens:,}: {rows:,} examples of {min(each, length):,}."
        advice = " That length is a guess: see the mean in `shardrun data`, and give --example-tokens."
        t.notes.append(note if t.example_tokens else note + advice)
    t.put("train.global_batch_size", rows, *keys, packing_key)


def _lose_rate(t: Translation, optimizer_name: str) -> None:
    t.lose(
        f"it was chosen for {optimizer_name}, and AdamW needs another; the default is used", "learning_rate"
    )


def optimizer(t: Translation, key: str) -> None:
    name = str(t.get(key, "adamw")).lower()
    if name in ("sgd", "adafactor"):
        t.put("train.optimizer", name, key)
    elif not re.fullmatch(r"(paged_)?adamw(_(torch|hf|bnb|apex|fused|8bit|32bit))*", name):
        t.lose(f"{name} is not supported; AdamW is used", key)
        if "adam" not in name:
            _lose_rate(t, name)
    elif "8bit" not in name:
        t.put("train.optimizer", "adamw", key)
    elif any(map(t.get, ("fsdp", "fsdp_config", "deepspeed"))) or (not t.job["lora"] and (t.gpus or 1) > 1):
        t.lose("8-bit AdamW cannot be sharded, so plain AdamW is used", key)
    else:
        t.put("train.optimizer", "adamw-8bit", key)
    if t.flag("use_muon"):
        t.lose("Muon is not supported; AdamW is used", "use_muon")
        _lose_rate(t, "Muon")
    if name in ("sgd", "adafactor"):
        t.needless(f"{name} has no use for it", "adam_beta1", "adam_beta2")
    elif t.get("adam_beta1") is not None or t.get("adam_beta2") is not None:
        betas = [t.number("adam_beta1", 0.9), t.number("adam_beta2", 0.999)]
        t.put("train.betas", betas, "adam_beta1", "adam_beta2")


def schedule(t: Translation, key: str, default: str, warmup_ratio: float) -> None:
    """Translate the learning rate schedule and its warm-up. `default` and `warmup_ratio` are the tool's defaults."""
    name = str(t.get(key, default)).lower()
    if name in _SCHEDULES:
        t.put("train.schedule", _SCHEDULES[name], key)
    else:
        t.lose(f"{name} is not supported; cosine is used", key)
    steps = t.number("warmup_steps")
    if name == "constant":  # Transformers' plain `constant` has no warm-up, whatever the other keys say.
        t.put("train.warmup_ratio", 0)
        t.needless("the schedule `constant` has no warm-up", "warmup_steps", "warmup_ratio")
    elif steps >= 1:
        t.put("train.warmup_steps", steps, t.first("warmup_steps", "warmup_ratio"))
    elif steps:
        t.put("train.warmup_ratio", steps, t.first("warmup_steps", "warmup_ratio"))
    else:
        default_ratio = warmup_ratio if t.get("warmup_steps") is None else 0
        t.put("train.warmup_ratio", t.number("warmup_ratio", default_ratio), "warmup_steps", "warmup_ratio")


def quantization(t: Translation) -> None:
    """Translate `load_in_4bit` and `load_in_8bit`. `lora` must be set first."""
    if t.flag("load_in_4bit") and t.flag("load_in_8bit"):
        raise t.refusal("load_in_4bit and load_in_8bit are both true. Keep one.")
    bits = "4bit" if t.flag("load_in_4bit") else "8bit" if t.flag("load_in_8bit") else None
    if bits and t.job["lora"]:
        t.put("model.quantization", bits)
    if bits and not t.job["lora"]:
        t.lose("quantized weights cannot be trained without an adapter", "load_in_4bit", "load_in_8bit")
    else:
        t.credit("model.quantization", "load_in_4bit", "load_in_8bit")


def template_text(t: Translation, key: str) -> None:
    """Carry a chat template's file over, or move an inline one to a file beside the job, which needs --out."""
    if not re.search(r"{[{%]", str(t.get(key))):
        t.put("model.chat_template", t.path(t.get(key), local=True), key)
        return
    if t.out is None:
        t.lose("a job names its template as a file; give --out, and that is written too", key)
        return
    file = t.out.with_suffix(".jinja")
    t.side_files[file] = str(t.get(key))
    t.put("model.chat_template", file.name, key)


def _interval(t: Translation, target: str, strategy_keys: tuple[str, ...], steps_key: str) -> None:
    key = t.first(*strategy_keys)
    strategy = str(t.get(key, "steps")).lower()
    if strategy == "epoch":
        t.put(target, "epoch", t.first(key, steps_key))
    elif strategy == "steps" and t.number(steps_key) >= 1:
        t.put(target, t.number(steps_key), key, steps_key)
    else:
        t.lose(f"{target} takes steps or `epoch`, and keeps its default", *strategy_keys, steps_key)


def _trackers(t: Translation) -> None:
    asked = [str(name).lower() for name in listed(t.get("report_to"))]
    if known := [name for name in _TRACKERS if name in asked]:
        t.put("report_to", known)
    others = [name for name in asked if name not in (*_TRACKERS, "none")]
    advice = f"name one of {', '.join(_TRACKERS)}"
    if others and not known:
        t.lose(advice, "report_to")
    else:
        t.credit("report_to", "report_to")
        t.lose_inner("report_to", others, advice)


def _schedule_options(t: Translation) -> None:
    """Translate the minimum learning rate and the length of a `wsd` decay. Set the learning rate first."""
    key, train = "lr_scheduler_kwargs", t.job["train"]
    given = t.get(key, {})
    options = t.mapping(key, parse_yaml(given, key) if isinstance(given, str) else given)
    values = {name: options.pop(name) for name in _SCHEDULE_OPTIONS if name in options}
    inner = replace(t, source=values | {"peak": train.get("learning_rate")})
    given_ratio = inner.number("min_lr_rate") or inner.number("min_lr_ratio")
    ratio = given_ratio or t.number("cosine_min_lr_ratio")
    lowest = inner.number("min_lr") or ratio * inner.number("peak")
    if train.get("schedule") == "constant":
        t.needless("the rate does not decay", "cosine_min_lr_ratio", key)
    elif lowest:
        in_options = given_ratio or inner.number("min_lr")
        origin = t.first(key, "cosine_min_lr_ratio") if in_options else "cosine_min_lr_ratio"
        t.put("train.min_learning_rate", float(f"{lowest:.12g}"), origin)
    elif ratio:
        t.lose(
            "the file gives no rate to take a share of; set train.min_learning_rate",
            "cosine_min_lr_ratio",
            key,
        )
    if (steps := inner.number("num_decay_steps")) and train.get("schedule") == "wsd":
        t.put("train.decay_steps", steps, key)
    t.lose_inner(key, [name for name in options if (name, options[name]) not in _AS_HERE])
    t.needless("the schedule is so already", key)


def scores_rows(t: Translation) -> bool:
    """Return whether the job evaluates at all. `data` must be set first."""
    return bool(t.job["data"].get("eval") or t.job["data"].get("eval_size"))


def _patience(t: Translation) -> None:
    key = t.first("early_stopping_patience", "early_stopping_steps")
    if patience := t.number(key):
        if scores_rows(t):
            t.put("eval.patience", patience, key)
        t.lose("no rows are held out to score", key)


def _best(t: Translation) -> None:
    keys = ("load_best_model_at_end", "metric_for_best_model")
    if t.flag(keys[0]) and scores_rows(t):
        if best := _SCORES.get(str(t.get(keys[1], "loss")).removeprefix("eval_")):
            t.put("eval.best", best, *keys)
            if t.get("greater_is_better") is not None:
                t.put("eval.greater_is_better", t.flag("greater_is_better"), "greater_is_better")
        t.lose("set eval.best to one of shardrun's scores", *keys, "greater_is_better")


def shared_keys(t: Translation) -> None:
    """Translate the remaining keys that the tools share. Call it after the tool's own keys."""
    t.copy({"run_name": "name", "save_total_limit": "checkpoint.keep", "seed": "train.seed"})
    same_name = ("learning_rate", "weight_decay", "max_grad_norm")
    t.copy({key: f"train.{key}" for key in same_name if key not in t.not_carried})
    _schedule_options(t)
    _patience(t)
    if t.get("output_dir"):
        t.put("output", t.path(t.get("output_dir"), local=True), "output_dir")
    if t.number("max_steps") > 0:
        t.put("train.max_steps", t.number("max_steps"))
    if t.flag("trust_remote_code"):
        t.put("model.trust_remote_code", True)
        t.notes.append(
            "model.trust_remote_code lets the model's repository run code. Most models do not need it."
        )
    if t.flag("torch_compile"):
        t.put("execution.compile", True)
    t.credit("train.max_steps", "max_steps")
    t.credit("model.trust_remote_code", "trust_remote_code")
    t.credit("execution.compile", "torch_compile")
    _best(t)
    if scores_rows(t):
        _interval(t, "eval.every", ("eval_strategy", "evaluation_strategy"), "eval_steps")
    t.needless("no rows are held out to score", "eval_strategy", "evaluation_strategy", "eval_steps")
    _interval(t, "checkpoint.every", ("save_strategy",), "save_steps")
    _trackers(t)
    hub_keys = ("push_to_hub", "hub_model_id", "hub_strategy", "hub_private_repo", "export_hub_model_id")
    t.lose("nothing is pushed unless you set export.hub", *hub_keys)
    t.lose("a token does not belong in a job; use `hf auth login`", "hub_token", "hf_hub_token", "token")
    t.lose(
        "another tool's checkpoint cannot be resumed; give its folder as model.name", "resume_from_checkpoint"
    )
    for reason, keys in _NEEDLESS.items():
        t.needless(reason, *keys.split())
