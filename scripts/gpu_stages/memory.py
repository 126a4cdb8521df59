"""The stage that compares the planner's predicted peak memory with the measured one."""

from typing import Any, NamedTuple

from shardrun.trainer.config.plan import Layout
from shardrun.trainer.planning.memory.estimate import outside_allocator_bytes

from .stage import Stage, require
from .training import LONG, ONE_DEVICE, describe_plan, inputs_for, train

_ERROR_AIMED_AT = 0.05


class Case(NamedTuple):
    """A run of two steps. Only the second holds both the optimizer's state and the activations."""

    name: str
    keys: dict[str, Any]
    long_rows: bool = False


_CASES = (
    Case("LoRA", ONE_DEVICE),
    Case("QLoRA", ONE_DEVICE | {"model.quantization": "4bit"}),
    Case("full", ONE_DEVICE | {"lora": False}),
    Case("LoRA, checkpointed", ONE_DEVICE | {"execution.gradient_checkpointing": True}),
    Case("LoRA, long rows", ONE_DEVICE, long_rows=True),
    Case("LoRA, FSDP on all devices", {"execution.backend": "fsdp", "train.global_batch_size": 8}),
)


def compare_memory(stage: Stage) -> None:
    """Write one row for each case, then the number of predictions that are within 5%."""
    size, errors = stage.size, []
    what = "what torch's allocator reserved; the CUDA context is in neither figure"
    stage.write(f"The peak is that of the fullest rank: {what if stage.on_gpu else 'its resident memory'}.\n")
    stage.header("case", "model", "tokens", "predicted GiB", "measured GiB", "error", "settings")
    for case in _CASES:
        model = size.lora_model if case.keys.get("lora", True) else size.full_model
        length = size.length * (LONG if case.long_rows else 1)
        cells = (case.name, f"`{model.name}`", f"{length:,}")
        with stage.attempt(*cells):
            if "model.quantization" in case.keys:
                require("bitsandbytes")
            keys = {"train.max_steps": 2, "train.global_batch_size": 2} | case.keys
            run = train(stage, inputs_for(stage, model, length), keys)
            outside = outside_allocator_bytes(run.plan["device"], Layout.model_validate(run.plan))
            predicted, measured = run.memory["predicted"] - outside, run.memory["measured"]
            errors.append(predicted / measured - 1)
            figures = f"{predicted / 2**30:.2f}", f"{measured / 2**30:.2f}", f"{errors[-1]:+.1%}"
            stage.row(*cells, *figures, describe_plan(run.plan))
    close = sum(abs(error) <= _ERROR_AIMED_AT for error in errors)
    stage.write(f"\n{close} of {len(errors)} predictions are within {_ERROR_AIMED_AT:.0%}.")
