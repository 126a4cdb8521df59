"""Carries over into an export what the published checkpoint holds besides the weights that are trained."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardrun.trainer.model.loading.stored_formats import take_quantized
from shardrun.trainer.model.loading.stored_weights import mapped, stored_tensors
from shardrun.trainer.model.skeleton import empty_model
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.model.towers import is_multimodal


def copy_processor_files(spec: ModelSpec, folder: Path) -> None:
    """Copies the files that say how a multimodal model's images, sounds and videos are prepared."""
    if is_multimodal(spec.config):
        for file in spec.files.folder.glob("*processor_config.json"):
            shutil.copyfile(file, folder / file.name)


def keep_stored_layout(model: Any, spec: ModelSpec) -> None:
    """Makes `save_pretrained` store experts one by one, if they were published so and were loaded lazily.

    Transformers undoes the conversions that it has applied itself, and lazy loading stacks the experts without it.
    So it loads the published names once more, on the meta device.
    """
    tensors = stored_tensors(spec.files.folder)
    quantized = take_quantized(tensors, spec.stored_quantization) if spec.stored_quantization else {}
    shapes = {name: stored[name].shape for stored in (tensors, quantized) for name in stored}
    if any(".experts.0." in name for name in shapes):
        empty = empty_model(spec)
        model._weight_conversions = type(empty).from_pretrained(
            None,
            state_dict={name: torch.empty(shape, device="meta") for name, shape in shapes.items()},
            config=empty.config,
            device_map="meta",
            use_kernels=False,
            ignore_mismatched_sizes=True,
        )._weight_conversions  # fmt: skip


def unloaded_tensors(model: Any, spec: ModelSpec) -> dict[str, Tensor]:
    """Returns the published tensors that Transformers skips but servers read, such as multi-token prediction heads."""
    patterns = model._keys_to_ignore_on_load_unexpected
    if not patterns or not spec.generates or spec.config.is_encoder_decoder:
        return {}
    tensors, own = stored_tensors(spec.files.folder), model.state_dict()
    quantized = take_quantized(tensors, spec.stored_quantization) if spec.stored_quantization else {}
    names, unused = [name for name in (*tensors, *quantized) if name not in own], set()
    for pattern in patterns:
        matching = [name for name in names if re.search(pattern, name)]
        if any(name.endswith(".weight") for name in matching):  # Else they are buffers of an earlier version.
            unused.update(matching)
    extra = mapped({name: tensors[name] for name in unused & tensors.keys()})
    return extra | {name: quantized[name].load(model.dtype) for name in unused & quantized.keys()}
