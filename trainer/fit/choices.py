"""The choices that follow from the device and the data alone, each with its reason."""

from typing import Generic, NamedTuple, TypeVar

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Attention, Job, Precision
from shardrun.trainer.config.plan import Layout
from shardrun.trainer.data.examples import DataFacts
from shardrun.trainer.fit.device import Device, Host
from shardrun.trainer.fit.shape import ModelShape

T = TypeVar("T")

PINNED = "Set in the job."
_OFFLOADS = {
    "none": ("single", "ddp", "zero1", "zero2", "zero3", "fsdp"),
    "optimizer": ("zero1", "zero2", "zero3"),
    "all": ("zero3", "fsdp"),
}


class Choice(NamedTuple, Generic[T]):
    value: T
    reason: str
    warning: str | None = None


def layout_problem(job: Job, layout: Layout, device: Device) -> str | None:
    """Why the job cannot run in this layout, whatever the memory."""
    backend, optimizer = layout.backend, job.train.optimizer
    if backend == "single" and layout.world_size > 1:
        return (
            f"execution.backend=single is one process, not {layout.world_size}. Set execution.backend=auto."
        )
    if device.kind == "mps" and backend != "single":
        return "Apple's GPU takes one process. Set execution.backend=single execution.processes_per_node=1."
    if backend not in _OFFLOADS[layout.offload]:
        able = " or ".join(_OFFLOADS[layout.offload])
        return f"execution.offload={layout.offload} runs on {able}, not on {backend}. Change one of them."
    if optimizer in ("adafactor", "adamw-8bit") and backend not in ("single", "ddp"):
        return (
            f"train.optimizer={optimizer} runs on single and ddp only: under {backend} its result would "
            "depend on the shards. Set train.optimizer=adamw, or execution.backend=ddp."
        )
    if job.model.quantization == "8bit" and backend in ("zero3", "fsdp"):
        return (
            f"8-bit weights cannot be sharded by {backend}. Set model.quantization=4bit, or use zero2 or ddp."
        )
    return None


def choose_precision(job: Job, device: Device) -> Choice[Precision]:
    pinned = job.execution.precision
    if pinned == "bf16" and not device.bf16 and device.kind != "cpu":
        raise UserError(f"{device.name} has no bf16. Set execution.precision=auto.")
    if pinned != "auto":
        slow = device.kind == "cpu" and pinned != "fp32" and not (pinned == "bf16" and device.bf16)
        return Choice(pinned, PINNED, f"This CPU emulates {pinned}, so fp32 is faster." if slow else None)
    if device.bf16:
        return Choice("bf16", f"{device.name} computes in bf16, which needs no loss scaling.")
    if device.kind == "cuda":
        return Choice("fp16", f"{device.name} has no bf16, so it computes in fp16 with loss scaling.")
    return Choice("fp32", "This processor has no bf16 instructions, so fp32 is fastest.")


def choose_tf32(job: Job, device: Device, precision: Precision) -> Choice[bool]:
    pinned = job.execution.tf32
    if not device.ampere_or_later:
        warning = f"execution.tf32=true has no effect on {device.name}." if pinned is True else None
        return Choice(False, "TF32 needs an NVIDIA GPU of compute capability 8.0 or later.", warning)
    if pinned != "auto":
        return Choice(pinned, PINNED)
    if precision == "fp32":
        return Choice(False, "The job asks for fp32, and TF32 would round its products.")
    return Choice(True, "The products that stay in fp32 run on tensor cores.")


def _against_flash(
    shape: ModelShape, device: Device, precision: Precision, flat: bool, flash_attn: bool
) -> str | None:
    obstacles = (
        (not device.ampere_or_later, "an NVIDIA GPU of compute capability 8.0 or later"),
        (precision == "fp32", "bf16 or fp16"),
        (not flat, "the unpadded batches of causal-lm"),
        (not shape.supports_flash, "a model that lets its attention be replaced"),
        (shape.attention_dropout and not flash_attn, "the flash-attn package for attention dropout"),
        (shape.soft_capped_attention and not flash_attn, "the flash-attn package for soft-capping"),
    )
    return next((f"Flash attention needs {need}" for stands, need in obstacles if stands), None)


def choose_attention(
    job: Job, shape: ModelShape, device: Device, precision: Precision, flat: bool, flash_attn: bool
) -> Choice[Attention]:
    pinned, obstacle = job.execution.attention, _against_flash(shape, device, precision, flat, flash_attn)
    if pinned == "flash" and obstacle:
        raise UserError(f"{obstacle}. Set execution.attention=auto.")
    if pinned == "sdpa" and not shape.supports_sdpa:
        raise UserError("This model has no SDPA attention. Set execution.attention=auto.")
    if pinned != "auto":
        return Choice(pinned, PINNED)
    if not obstacle:
        return Choice("flash", "One variable-length kernel attends within each example, with no mask.")
    if shape.soft_capped_attention:
        return Choice("eager", f"{obstacle}, and SDPA cannot soft-cap the scores as this model does.")
    if shape.supports_sdpa:
        return Choice("sdpa", f"{obstacle}, so torch's SDPA is used.")
    return Choice("eager", "The model has no fused attention.")


def choose_share_prefix(job: Job, facts: DataFacts | None, flat: bool) -> Choice[bool]:
    pinned = job.execution.share_prefix
    if not flat:
        warning = "execution.share_prefix=true has no effect on padded batches." if pinned is True else None
        return Choice(False, "Padded batches cannot share a prefix.", warning)
    if pinned != "auto":
        return Choice(pinned, PINNED)
    if facts is None:
        return Choice(False, "Decided once the data is read.")
    share = facts.shared_prefix / max(facts.mean_length, 1)
    if share < 0.05:
        return Choice(False, "The examples have too little of their beginning in common.")
    return Choice(True, f"{share:.0%} of the tokens are a beginning that examples share, computed once.")


def choose_data_workers(job: Job, device: Device, host: Host, layout: Layout) -> Choice[int]:
    if job.execution.data_workers != "auto":
        return Choice(job.execution.data_workers, PINNED)
    if device.kind == "cpu" or host.cores < 2 * layout.processes_per_node:
        return Choice(0, "No core is spare, and tokenized examples take little time to collate.")
    return Choice(1, "One worker collates the next steps while the device computes.")
