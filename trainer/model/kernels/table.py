"""The table of fused kernels. Each is checked before it is installed, and left out if it fails on any rank.

RoPE is not fused, because Transformers applies it in a function that only a patch could replace.
"""

from collections.abc import Collection
from typing import Any

from shardrun.trainer.config.plan import Plan
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.model.kernels import cross_entropy, experts, gated_activation, lora, rms_norm
from shardrun.trainer.model.kernels.base import Checker, Kernel
from shardrun.trainer.model.kernels.flash_check import check_flash_attention
from shardrun.trainer.model.loading.placement import DTYPES
from shardrun.trainer.model.spec import ModelSpec

KERNELS: dict[str, Kernel] = {
    "lora": lora.KERNEL,
    "experts": experts.KERNEL,
    "rms_norm": rms_norm.KERNEL,
    "gated_activation": gated_activation.KERNEL,
    "cross_entropy": cross_entropy.KERNEL,
}


def check_kernels(model: Any, spec: ModelSpec, plan: Plan, ranks: Ranks) -> dict[str, str]:
    """Checks the plan's fused kernels and flash attention. Returns why each that failed did so. A collective."""
    checker = Checker(ranks.device, DTYPES[plan.precision], plan.tf32, spec.settings.quantization)
    checks = {name: KERNELS[name].check for name in plan.fused_kernels}
    if plan.attention == "flash":
        checks["flash_attention"] = check_flash_attention
    failed = {name: failure for name, check in checks.items() for failure in check(model, checker) if failure}
    return {name: failure for on_rank in ranks.all_gather(failed) for name, failure in on_rank.items()}


def install_kernels(model: Any, names: Collection[str]) -> None:
    """Makes the model use these kernels, and no others."""
    for name, kernel in KERNELS.items():
        if name in names:
            kernel.install(model)
        elif kernel.remove:
            kernel.remove(model)
