"""The stages that time LoRA on one device: shardrun, TRL with Liger and plain Transformers, on the same rows."""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .stage import SCRIPTS, Failed, Stage, first_gpu_only, require
from .training import ONE_DEVICE, Inputs, describe_plan, inputs_for, train

_LOSS_TOLERANCE = 1e-2


class Timing(NamedTuple):
    """One library's run."""

    step_seconds: list[float]
    """The time of every step, including the warm-up."""
    first_loss: float
    peak_bytes: int
    settings: str


def _inputs(stage: Stage, quantization: str) -> Inputs:
    if quantization != "none":
        require("bitsandbytes")
    return inputs_for(stage, stage.size.lora_model, stage.size.length)


def _time_shardrun(stage: Stage, quantization: str, kernels: str) -> Timing:
    keys = ONE_DEVICE | {"model.quantization": quantization, "execution.kernels": kernels}
    if not stage.on_gpu:
        keys["execution.precision"] = "fp32"  # The rivals use fp32 on a CPU.
    run = train(stage, _inputs(stage, quantization), keys)
    stage.failed |= bool(run.plan["failed_checks"])
    seconds = [step["seconds"] for step in run.steps]
    return Timing(seconds, run.steps[0]["loss"], run.memory["measured"], describe_plan(run.plan))


def _time_rival(stage: Stage, quantization: str, library: str) -> Timing:
    """Time a rival at its fastest: one unpadded row per micro-batch, and no checkpointing if that fits."""
    liger = library == "trl" and stage.on_gpu
    if library == "trl":
        require("trl", "datasets", *(["liger_kernel"] if liger else []))
    inputs = _inputs(stage, quantization)
    spec = {
        "library": library,
        "model": str(inputs.model),
        "ids": str(inputs.rows),
        "labels": 0,
        "lora": True,
    }
    spec |= {
        "quantization": quantization,
        "batch": stage.size.batch_size,
        "output": str(stage.work / "rival"),
    }

    def run(checkpointing: bool) -> dict[str, Any]:
        settings = {"per_device_train_batch_size": 1, "gradient_checkpointing": checkpointing}
        settings |= {"use_liger_kernel": liger, "learning_rate": 2e-4}
        command = [sys.executable, SCRIPTS / "benchmarks/rival.py", json.dumps(spec | {"settings": settings})]
        return json.loads(stage.run(command, first_gpu_only())[-1])

    notes = ["without Liger, which needs a GPU"] if library == "trl" and not liger else []
    try:
        result = run(checkpointing=False)
    except Failed as failure:
        if "out of memory" not in str(failure):
            raise
        result = run(checkpointing=True)
        notes.append("all layers checkpointed, since it ran out of memory without")
    settings = ", ".join([result["precision"], "sdpa attention", "one row per micro-batch", *notes])
    return Timing(result["step_seconds"], result["first_loss"], result["peak_bytes"], settings)


def compare_speed(stage: Stage, quantization: str) -> None:
    """Write one row for each library. `quantization` is a value of `model.quantization`."""
    size = stage.size
    stage.write(
        f"`{size.lora_model.name}` with random weights, LoRA of rank 16 on all linear layers, quantization "
        f"{quantization}, {size.batch_size} rows of {size.length:,} tokens a step, on one device. Tokens/s is the "
        f"median of {size.timed_steps} steps after {size.warmup_steps} of warm-up, with the slowest and the fastest. "
        "The ratio is shardrun's tokens/s over the row's.\n"
    )
    stage.header("library", "tokens/s", "ratio", "peak GiB", "first loss", "settings")
    contenders: dict[str, Callable[[Stage, str], Timing]] = {
        "shardrun": partial(_time_shardrun, kernels="auto"),
        "TRL with Liger" if stage.on_gpu else "TRL": partial(_time_rival, library="trl"),
        "Transformers and PEFT": partial(_time_rival, library="trainer"),
        "shardrun, `execution.kernels=plain`": partial(_time_shardrun, kernels="plain"),
    }
    our_rate = our_loss = None
    for name, measure in contenders.items():
        with stage.attempt(name):
            timing = measure(stage, quantization)
            rates = [
                size.batch_size * size.length / time for time in timing.step_seconds[size.warmup_steps :]
            ]
            rate = statistics.median(rates)
            if name == "shardrun":
                our_rate, our_loss = rate, timing.first_loss
            # New adapters change nothing, so the first loss shows that all ran one model on the same rows.
            differs = our_loss is not None and not abs(timing.first_loss / our_loss - 1) <= _LOSS_TOLERANCE
            stage.failed |= differs
            stage.row(
                name,
                f"{rate:,.0f} ({min(rates):,.0f} to {max(rates):,.0f})",
                f"{our_rate / rate:.2f}" if our_rate else "",
                f"{timing.peak_bytes / 2**30:.1f}",
                f"{timing.first_loss:.4f}" + (" **differs**" if differs else ""),
                timing.settings,
            )
