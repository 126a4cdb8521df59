"""Writes a full model's weights as Transformers stores them, one file at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from shardrun.trainer.run.files import write_json

_NEVER_SPLIT = 2**62


def write_weights(model: Any, parts: Iterable[dict[str, Tensor]], folder: Path) -> None:
    """Saves the model with one file for each part of its state dict, and an index if there are several.

    `save_pretrained` is called for each part, since it restores the published names and drops tied copies.
    """
    drafts, total = list[Path](), 0
    for part in parts:
        model.save_pretrained(folder, state_dict=part, max_shard_size=_NEVER_SPLIT)
        # Under its final name, the next call would delete it as a leftover.
        drafts.append((folder / SAFE_WEIGHTS_NAME).rename(folder / f"part-{len(drafts)}"))
    if len(drafts) == 1:
        drafts[0].rename(folder / SAFE_WEIGHTS_NAME)
        return
    file_of: dict[str, str] = {}
    for number, draft in enumerate(drafts, start=1):
        file = draft.rename(folder / f"model-{number:05d}-of-{len(drafts):05d}.safetensors")
        with safe_open(file, "pt") as tensors:
            file_of |= dict.fromkeys(tensors.keys(), file.name)
            total += sum(tensors.get_tensor(name).nbytes for name in tensors.keys())  # noqa: SIM118
    metadata = {"total_parameters": model.num_parameters(), "total_size": total}
    write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": metadata, "weight_map": file_of})
