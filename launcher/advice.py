"""For a job that does not fit: the least change that does. Each piece of advice is itself planned first."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardrun.launcher.hardware.catalogue import catalogue
from shardrun.launcher.hardware.profile import Hardware
from shardrun.launcher.planner import Workload, fits_on, make_plan, pinned_memory_keys
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.units import format_size
from shardrun.trainer.fit.fitting import example_lengths
from shardrun.trainer.fit.shape import ModelShape

Changes = dict[str, Any]

_SHORTEST = 128
_EFFECTS = {
    "lora": "trains adapters instead of all weights",
    "model.quantization": "holds the frozen weights in 4 bits",
    "train.optimizer": "changes the optimizer",
    "data.max_length": "cuts longer examples",
}


def _changed(work: Workload, changes: Changes, with_adapters: Callable[[], ModelShape]) -> Workload:
    facts, length = work.facts, changes.get("data.max_length")
    if facts and length:
        longest = min(facts.longest, length + facts.longest_target)
        facts = replace(
            facts,
            longest=longest,
            mean_length=min(facts.mean_length, longest),
            shared_prefix=min(facts.shared_prefix, longest - 1),
        )
    return Workload(work.job.updated(changes), with_adapters() if "lora" in changes else work.shape, facts)


def _execution_changes(job: Job) -> Iterator[Changes]:
    """They keep what is learned, so they come first."""
    pins: Changes = {f"execution.{key}": "auto" for key in pinned_memory_keys(job)}
    limits = {
        f"execution.{key}": None
        for key in ("memory_limit", "host_memory_limit")
        if getattr(job.execution, key)
    }
    if job.execution.deepspeed_config:
        # The file pins keys that were never typed, so they go together.
        pins["execution.deepspeed_config"] = None
    else:
        yield from ({key: value} for key, value in pins.items())
    yield from filter(None, (pins, limits, pins | limits))


def _learning_changes(work: Workload, hardware: Hardware) -> Iterator[list[Changes]]:
    """Families of changes, each from the mildest on."""
    job, lengths = work.job, example_lengths(work.job, work.shape, work.facts)
    source = lengths.longest - lengths.longest_target
    shorter = [{"data.max_length": 2**power} for power in range((source - 1).bit_length() - 1, 0, -1)]
    shorter = [change for change in shorter if change["data.max_length"] >= _SHORTEST]
    lighter: list[Changes] = [] if job.lora else [{"lora": True}]
    if job.model.quantization != "4bit" and hardware.kind != "mps":
        lighter.append({**(lighter[0] if lighter else {}), "model.quantization": "4bit"})
    yield lighter + [lighter[-1] | change for change in shorter if lighter]
    yield shorter
    if not job.lora and job.train.optimizer == "adamw":
        yield [{"train.optimizer": "adamw-8bit"}, {"train.optimizer": "adafactor"}]
    if job.train.optimizer in ("adamw-8bit", "adafactor"):
        yield [{"train.optimizer": "adamw"}]


def _typed(changes: Changes) -> str:
    words = {True: "true", None: "null"}
    return " ".join(f"{key}={words.get(value, value)}" for key, value in changes.items())


def advise(work: Workload, hardware: Hardware, with_adapters: Callable[[], ModelShape]) -> list[str]:
    """Each line begins with the words to add to the command. `with_adapters` measures the model under LoRA."""
    advice = []
    for family in [list(_execution_changes(work.job)), *_learning_changes(work, hardware)]:
        for changes in family:
            try:
                changed = _changed(work, changes, with_adapters)
            except UserError:
                continue  # Such as a model that has no layer for an adapter.
            if fits_on(changed, hardware):
                effect = ", ".join(_EFFECTS[key] for key in changes if key in _EFFECTS) or "learns the same"
                peak = format_size(make_plan(changed, hardware).memory.peak)
                advice.append(f"{_typed(changes)}  ({effect}; peak {peak})")
                break
    for other in catalogue():
        if (other.kind != "cpu" or hardware.kind == "cpu") and fits_on(work, other):
            advice.append(
                f"--hardware {other.name}  (the smallest in the catalogue that fits the job as it is)"
            )
            break
    return advice
