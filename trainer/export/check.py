"""Checks an export against the trained model before the draft is renamed.

The export is loaded by Transformers and PEFT, and each tensor's name, shape, dtype and checksum are compared. Rounded
weights must keep at least 90% of the exact change from the base model. `logits` compares the outputs.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from shardrun.trainer.checkpoint.rounding import Rounding
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.model_files import ModelFiles
from shardrun.trainer.export.layer_stream import LayerStream
from shardrun.trainer.model.loading.host import load_on_host, own_attention
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.planning.host import local_host
from shardrun.trainer.run.checksums import checksum
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.units import format_size, limit_bytes

_LEAST_KEPT = 0.9


class ExportError(UserError):
    """An export is not the model that was trained."""

    def __init__(self, finding: str) -> None:
        super().__init__(
            f"The export failed its check, and was discarded: {finding}. The checkpoints are untouched. "
            "Try again on another disk or, if it was a merge, export the adapter alone."
        )


class TensorFacts(NamedTuple):
    """What identifies a tensor, besides its name."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: str

    @classmethod
    def of(cls, values: Tensor) -> "TensorFacts":
        raw = values.detach().contiguous().view(-1).view(torch.uint8).numpy()
        return cls(tuple(values.shape), values.dtype, checksum(raw))


def parameter_facts(model: Any, part: Mapping[str, Tensor]) -> dict[str, TensorFacts]:
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    return {name: TensorFacts.of(part[name]) for name in names if name in part}


def _compare_tensors(wanted: Mapping[str, TensorFacts], found: Mapping[str, TensorFacts]) -> None:
    for name in sorted({*wanted, *found}):
        if name not in found or name not in wanted:
            raise ExportError(f"it {'lacks' if name in wanted else 'has an unknown tensor'} {name}")
        for fact, ours, theirs in zip(TensorFacts._fields, wanted[name], found[name], strict=True):
            if ours != theirs:
                raise ExportError(f"the {fact} of {name} is {theirs}, not {ours}")


def check_adapter(folder: Path, model: Any) -> None:
    """Raises `ExportError` unless the folder holds this PEFT model's adapter, with all that was trained."""
    from peft import get_peft_model_state_dict

    with safe_open(folder / "adapter_model.safetensors", "pt") as tensors:
        found = {name: TensorFacts.of(tensors.get_tensor(name)) for name in tensors.keys()}  # noqa: SIM118
    wanted = get_peft_model_state_dict(model, save_embedding_layers=False)
    _compare_tensors({name: TensorFacts.of(values) for name, values in wanted.items()}, found)
    stored = set(found.values())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and TensorFacts.of(parameter) not in stored:
            raise ExportError(f"it lacks the trained {name}")


def load_model(folder: Path, spec: ModelSpec, dtype: torch.dtype, lazily: bool) -> Any:
    """Loads a full export frozen and memory-mapped. With `lazily`, its experts are stacked only when needed."""
    options = {"trust_remote_code": spec.settings.trust_remote_code}
    attention = own_attention(spec, "sdpa")
    if lazily:
        config = transformers.AutoConfig.from_pretrained(folder, **options)
        files = ModelFiles(str(folder), None, folder)
        own = replace(spec, files=files, config=config, lora=None, stored_quantization={})
        return load_on_host(own, attention, dtype, lazily=True).model.requires_grad_(False)
    model = getattr(transformers, spec.auto_class).from_pretrained(
        folder, dtype=dtype, attn_implementation=attention, ignore_mismatched_sizes=True, **options
    )
    return model.requires_grad_(False)


def check_model(model: Any, stream: LayerStream, wanted: Mapping[str, TensorFacts]) -> None:
    """Raises `ExportError` if any parameter of a loaded export differs. The model is unusable afterwards.

    Transformers renames and splits some tensors as it saves, so only loading them shows whether they are right.
    """
    found: dict[str, TensorFacts] = {}
    for part in stream.by_file(model):
        found |= parameter_facts(model, part)
    _compare_tensors(wanted, found)


def load_adapter(folder: Path, spec: ModelSpec, dtype: torch.dtype, lazily: bool) -> Any:
    """Loads an exported adapter onto its base model, frozen, with PEFT's own layers."""
    from peft import PeftModel

    plain = replace(spec, lora=None, files=replace(spec.files, adapter=None))
    base = load_on_host(plain, own_attention(spec, "sdpa"), dtype, lazily)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # PEFT announces each default that it corrects.
        model = PeftModel.from_pretrained(base.model, folder, torch_device="cpu")
    for path, module in model.named_modules():
        # PEFT copied `deferred` along with the module, but the copy's weights come from the adapter.
        if ".modules_to_save." in path:
            vars(module).pop("deferred", None)
    return model.requires_grad_(False)


def why_no_room(model: Any, dtype: torch.dtype, job: Job) -> str | None:
    """Returns why the whole model cannot be run in this machine's memory, or None if it can."""
    return why_no_room_for(sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize, job)


def why_no_room_for(weight_bytes: int, job: Job) -> str | None:
    """Returns why `weight_bytes` of weights cannot be run in this machine's memory, or None if they can."""
    needed = weight_bytes * 5 // 4
    limit = limit_bytes(job.execution.host_memory_limit, local_host().memory)
    memory = psutil.Process().memory_info()
    room = min(psutil.virtual_memory().available, limit - memory.rss + getattr(memory, "shared", 0))
    if needed <= room:
        return None
    return f"running it takes {format_size(needed)} of host memory, and {format_size(max(room, 0))} is free"


def check_update_is_kept(rounding: Rounding) -> None:
    """Raises `ExportError` if the rounded weights have lost more of their change from the base than chance explains."""
    share, deviation = rounding.kept()
    if share < _LEAST_KEPT - 6 * deviation:
        raise ExportError(f"its weights have {share:.0%} of the change from the base model")
