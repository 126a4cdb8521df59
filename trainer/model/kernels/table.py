"""Installs a plan's fused kernels in a model. Each is checked first, and left out if it fails on any rank."""

from collections.abc import Iterator
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.model.config_values import layer_values, setting
from shardrun.trainer.model.kernels import liger
from shardrun.trainer.model.kernels.attention import FLASH_HEAD_SIZE
from shardrun.trainer.model.kernels.checks import KernelChecks
from shardrun.trainer.model.kernels.fused_modules import FusedMlp, FusedNorm, replacements
from shardrun.trainer.model.kernels.head import LogitRule
from shardrun.trainer.model.loading.placement import DTYPES
from shardrun.trainer.model.moe.experts import Experts
from shardrun.trainer.model.skeleton import base_of

Swaps = list[tuple[str, FusedNorm | FusedMlp]]
"""The path of each module that can be replaced, with its replacement."""


def _verdicts(
    model: Any, swaps: Swaps, job: Job, plan: Plan, checks: KernelChecks
) -> Iterator[tuple[str, str | None]]:
    """Checks each planned kernel at every size and variant in the model.

    Yields its name and why it failed, or None.
    """
    base, modules = base_of(model), [module for _, module in swaps]
    text = base.config.get_text_config()
    if "lora" in plan.fused_kernels:
        dropout = model.active_peft_config.lora_dropout
        yield "lora", checks.lora(job.model.quantization == "4bit", dropout)
    if "rms_norm" in plan.fused_kernels:
        for variant in {(len(m.weight), m.eps, m.offset) for m in modules if isinstance(m, FusedNorm)}:
            yield "rms_norm", checks.rms_norm(liger.rms_norm, *variant)
    if "gated_activation" in plan.fused_kernels:
        for kind in {(len(m.up_proj.weight), m.activation) for m in modules if isinstance(m, FusedMlp)}:
            yield "gated_activation", checks.gated_activation(liger.gated_activation, *kind)
    if "cross_entropy" in plan.fused_kernels:
        vocabulary, rule = len(base.get_output_embeddings().weight), LogitRule.of(base.config)
        yield "cross_entropy", checks.cross_entropy(liger.cross_entropy, vocabulary, rule)
    if "experts" in plan.fused_kernels:
        yield "experts", checks.grouped_product()
    if plan.attention == "flash":
        sizes = layer_values(text, "qk_head_dim") or layer_values(text, "head_dim")
        softcap, sinks = (
            setting(text, "attn_logit_softcapping"),
            any(hasattr(m, "sinks") for m in base.modules()),
        )
        for size in sizes or [setting(text, "hidden_size") // setting(text, "num_attention_heads")]:
            for windowed in {False, bool(setting(text, "sliding_window"))} if size <= FLASH_HEAD_SIZE else ():
                yield "flash_attention", checks.flash_attention(size, windowed, softcap, sinks)


def without_kernels(plan: Plan, failed: dict[str, str]) -> Plan:
    """The plan without the kernels that `failed` names, each with what its check found."""
    kept = [name for name in plan.fused_kernels if name not in failed]
    changes: dict[str, Any] = {"fused_kernels": kept, "failed_checks": plan.failed_checks | failed}
    reasons = dict(plan.reasons)
    if "flash_attention" in failed:
        changes["attention"] = "sdpa"
        reasons["attention"] = f"The flash kernel failed its check: {failed['flash_attention']}."
    if lost := [name for name in plan.fused_kernels if name in failed]:
        changes["kernels"] = "fused" if kept else "plain"
        failures = " ".join(f"The {name} kernel failed its check: {failed[name]}." for name in lost)
        reasons["kernels"] = failures + f" Still fused: {', '.join(kept)}." * bool(kept)
    return plan.model_copy(update={**changes, "reasons": reasons})


def install_kernels(model: Any, job: Job, plan: Plan, ranks: Ranks) -> Plan:
    """Checks and installs the kernels, and returns the plan without those that failed.

    A collective, to be called before the model is moved to the device.
    """
    swapping = plan.selective_checkpointing or {"rms_norm", "gated_activation"} & set(plan.fused_kernels)
    swaps = list(replacements(model)) if swapping else []
    checks = KernelChecks(ranks.device, DTYPES[plan.precision], plan.tf32)
    mine = {name: objection for name, objection in _verdicts(model, swaps, job, plan, checks) if objection}
    plan = without_kernels(
        plan, {name: why for found in ranks.all_gather(mine) for name, why in found.items()}
    )
    for path, module in swaps:
        name = "rms_norm" if isinstance(module, FusedNorm) else "gated_activation"
        if name in plan.fused_kernels:
            module.kernel = getattr(liger, name)
        if name in plan.fused_kernels or plan.selective_checkpointing:
            model.set_submodule(path, module)
    for experts in model.modules():
        if isinstance(experts, Experts):
            experts.grouped = "experts" in plan.fused_kernels
    if job.lora:
        from shardrun.trainer.model.kernels.fused_lora import set_fused

        set_fused(model, "lora" in plan.fused_kernels)
    return plan
