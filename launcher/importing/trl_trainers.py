"""Guesses which of TRL's trainers a file is for, since the file does not say, and translates that trainer's keys."""

import re

from shardrun.launcher.importing import objectives
from shardrun.launcher.importing.translation import Translation, listed

LEARNING_RATES = {
    "sft": 2e-5,
    "dpo": 1e-6,
    "kto": 1e-6,
    "orpo": 1e-6,
    "cpo": 1e-6,
    "reward": 1e-4,
    "gkd": 2e-5,
}
"""The trainers that can be imported, each with its default learning rate."""

_ONLINE_KEYS = (
    "num_generations",
    "reward_funcs",
    "reward_model_path",
    "reward_model_name_or_path",
    "num_ppo_epochs",
)
_OWN_KEYS = {
    "gkd": ("teacher_model_name_or_path",),
    "kto": ("desirable_weight", "undesirable_weight"),
    "cpo": ("simpo_gamma", "cpo_alpha"),
    "reward": ("center_rewards_coefficient",),
    "dpo": ("loss_weights", "rpo_alpha", "f_divergence_type", "ld_alpha"),
    "sft": ("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss"),
}
_OWN_LOSSES = {
    **dict.fromkeys(("nll", "chunked_nll", "dft"), "sft"),
    **dict.fromkeys(("kto", "apo_zero_unpaired"), "kto"),
    **dict.fromkeys(("simpo", "alphapo"), "cpo"),
}
_PREFERENCE_KEYS = (
    "beta",
    "max_prompt_length",
    "max_completion_length",
    "ref_model_init_kwargs",
    "precompute_ref_log_probs",
)
_WORDS = {"sft": "sft", "dpo": "dpo", "kto": "kto", "orpo": "orpo", "simpo": "cpo", "reward": "reward"}


def _guess(t: Translation) -> tuple[str, str]:
    """Return the likeliest trainer, and the evidence for it."""
    if t.get("gamma_beta_ratio"):
        return "cpo", "gamma_beta_ratio"
    if loss := t.get("loss_type"):
        default = "cpo" if t.get("cpo_alpha") is not None else "dpo"
        return _OWN_LOSSES.get(str(listed(loss)[0]), default), "loss_type"
    for trainer, keys in _OWN_KEYS.items():
        if key := next((key for key in keys if t.get(key) is not None), None):
            return trainer, key
    if t.get("lora_task_type") == "SEQ_CLS":
        return "reward", "lora_task_type"
    words = re.findall(
        "[a-z]+", f"{t.file.stem} {t.get('output_dir', '')} {t.get('hub_model_id', '')}".lower()
    )
    named = {_WORDS[word] for word in words if word in _WORDS}
    if key := next(filter(t.get, _PREFERENCE_KEYS), None):
        named -= {"sft", "reward"}
    if len(named) == 1:
        return named.pop(), "the names of the file and its output"
    return ("dpo", key) if key else ("sft", "")


def trainer_of(t: Translation) -> str:
    """Return the trainer that `--trainer` names, or else guess it from the file's keys and name."""
    if key := next(filter(t.get, _ONLINE_KEYS), None):
        raise t.refuse_reinforcement(f"The key {key}")
    if t.trainer:
        if t.trainer not in LEARNING_RATES:
            raise t.refusal(f"--trainer should be one of {', '.join(LEARNING_RATES)}, not {t.trainer!r}.")
        return t.trainer
    trainer, sign = _guess(t)
    if trainer != "sft":
        t.notes.append(
            f"A TRL file does not name its trainer. This is taken for {trainer}, by {sign}; --trainer names another."
        )
    return trainer


def _distillation(t: Translation) -> None:
    key = "teacher_model_name_or_path"
    if not t.get(key):
        raise t.refusal(f"it names no teacher. Add {key}.")
    objectives.put(t, "distill", {})
    t.put("objective.teacher", t.path(t.get(key)), key)
    beta = t.number("beta", 0.5)
    t.put("objective.divergence", "reverse" if beta > 0.5 else "forward")
    if beta in (0, 1):
        t.credit("objective.divergence", "beta")
    else:
        t.not_carried["beta"] = "the divergence is the forward or the reverse KL, and the nearer one is used"
    if t.number("lmbda", 0.5):
        t.not_carried["lmbda"] = "only the data's own replies are trained on, as with lmbda: 0"
    else:
        t.credit("objective.name", "lmbda")
    t.needless("it is for sampling, and nothing is generated", "temperature", "max_new_tokens")


def translate_objective(t: Translation, trainer: str) -> None:
    if trainer == "dpo":
        objectives.put(
            t, "dpo", {"beta": "beta", "label_smoothing": "label_smoothing", "rpo_alpha": "sft_weight"}
        )
        objectives.dpo_loss(t, "loss_type", "loss_weights")
    elif trainer == "kto":
        if t.get("loss_type", "kto") != "kto":
            raise t.refusal(f"loss_type: {t.get('loss_type')} is not supported. Use kto.")
        objectives.put(t, "kto", {key: key for key in ("beta", *_OWN_KEYS["kto"])}, "loss_type")
    elif trainer == "orpo":
        objectives.put(t, "orpo", {"beta": "beta"})
    elif trainer == "cpo" and (ratio := t.number("gamma_beta_ratio")):  # The SimPO authors' own files.
        objectives.put(t, "simpo", {"beta": "beta"}, "loss_type")
        t.put("objective.gamma", ratio * t.number("beta", 2), "gamma_beta_ratio")
    elif trainer == "cpo":
        if t.get("loss_type") != "simpo":
            raise t.refusal("of the CPO trainer's losses only SimPO is supported. Set loss_type: simpo.")
        objectives.simpo(t, "beta", "loss_type")
    elif trainer == "reward":
        t.put("task", objectives.REWARD_TASK)
    elif trainer == "gkd":
        _distillation(t)
    elif t.get("loss_type") in ("nll", "chunked_nll"):
        t.needless("the loss is cross-entropy", "loss_type")
