"""Translates the keys of preference, reward and distillation jobs that the three tools have in common."""

from collections.abc import Mapping
from typing import Any

from shardrun.launcher.importing.translation import Translation, listed
from shardrun.trainer.config.traits import OBJECTIVES, TASKS, ObjectiveTraits

REWARD_TASK = "reward-model"
_DPO_LOSSES = ("sigmoid", "ipo", "hinge")
_NEEDLESS = {
    "the reference's log-probabilities are computed once, and cached": "precompute_ref_log_probs "
    "precompute_ref_batch_size rl_adapter_ref_model",
    "replies are packed, and no full logits are held": "dpo_padding_free dpo_use_logits_to_keep use_logits_to_keep "
    "dpo_use_liger_kernel",
    "it follows from the task": "num_labels",
}


def traits(t: Translation) -> ObjectiveTraits:
    """Return the traits of the job's objective. Call it after the objective has been translated."""
    named = t.job.get("objective", {}).get("name")
    return OBJECTIVES[named or TASKS[t.job.get("task", "causal-lm")].objective]


def scores_replies(t: Translation) -> bool:
    """Return whether the job trains on preference data, paired or unpaired."""
    return traits(t).rows != "supervised"


def put(t: Translation, name: str, options: Mapping[str, str], *keys: str) -> None:
    """Set the objective's name, and credit it to the source `keys`. `options` maps source keys to its options."""
    t.put("objective.name", name, *keys)
    for key, option in options.items():
        if t.get(key) is not None:
            t.put(f"objective.{option}", t.number(key), key)


def dpo_loss(t: Translation, key: str, weights_key: str = "") -> None:
    """Translate DPO's loss type: one name, or one name and `sft` with their weights in `weights_key`."""
    names = [str(name).lower() for name in listed(t.get(key, "sigmoid"))]
    own = [name for name in names if name != "sft"]
    if len(own) != 1 or own[0] not in _DPO_LOSSES:
        raise t.refusal(f"{key}: {', '.join(names)} is not supported. Use {', '.join(_DPO_LOSSES)}.")
    t.put("objective.loss", own[0], key)
    if "sft" in names:
        try:
            weights = dict(zip(names, map(float, listed(t.get(weights_key, [1, 1]))), strict=True))
            t.put("objective.sft_weight", weights["sft"] / weights[own[0]], weights_key)
        except (TypeError, ValueError, ZeroDivisionError):
            raise t.refusal(f"{weights_key} should be a number above zero for each of {key}.") from None


def simpo(t: Translation, beta_key: str, *keys: str) -> None:
    """Translate SimPO as TRL's CPO trainer runs it, which has a `beta` of 0.1 and adds a cross-entropy."""
    put(t, "simpo", {"simpo_gamma": "gamma"}, *keys)
    t.put("objective.beta", t.number(beta_key, 0.1), beta_key)
    if t.number("cpo_alpha", 1):
        t.not_carried["cpo_alpha"] = "simpo adds no cross-entropy, as with cpo_alpha: 0"
    else:
        t.credit("objective.name", "cpo_alpha")


def finish(t: Translation) -> None:
    """Account for the keys that do not apply to this objective. Call it after the tool's own keys."""
    lora: Any = t.job["lora"]
    if not traits(t).dropout:
        if isinstance(lora, dict) and lora.pop("dropout", None) is not None:
            t.carried.pop("lora_dropout", None)
        if t.flag("disable_dropout", True):
            t.needless("dropout is off for this objective", "disable_dropout", "lora_dropout")
        t.lose("dropout is always off for this objective", "disable_dropout", "lora_dropout")
    if scores_replies(t):
        lengths = ("max_prompt_length", "max_prompt_len", "max_completion_length", "truncation_mode")
        t.lose("a row beyond data.max_length is set aside whole", *lengths)
        t.notes.append(
            "A row that does not fit data.max_length is set aside, not cut. `shardrun data` counts them."
        )
        for reason, keys in _NEEDLESS.items():
            t.needless(reason, *keys.split())
