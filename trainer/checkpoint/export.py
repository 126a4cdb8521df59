"""From a checkpoint to a folder that plain transformers and peft load. It needs one process and no GPU."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardrun.trainer.checkpoint.folder import State, read_state
from shardrun.trainer.checkpoint.tensors import check_fits, stored_tensors
from shardrun.trainer.config.run_folder import write_json
from shardrun.trainer.model.host import load_on_host
from shardrun.trainer.model.placement import DTYPES
from shardrun.trainer.model.quantization import round_trip
from shardrun.trainer.model.skeleton import base_of, quantizable

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task


def trained_model(task: Task, checkpoint: Path, state: State) -> Any:
    """The model on the host, with the checkpoint's weights mapped in."""
    model = load_on_host(task).model
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    check_fits(checkpoint, state, set(trained))
    for name, _, values in stored_tensors(checkpoint, state, weights=True):
        trained[name].data = values if task.job.lora else values.to(DTYPES[state.precision])
    base = base_of(model)
    if base.can_generate() and task.vocabulary.stop_ids:
        generation = base.generation_config
        known = generation.eos_token_id
        known = known if isinstance(known, list) else [] if known is None else [known]
        generation.eos_token_id = list(dict.fromkeys([*task.vocabulary.stop_ids, *known]))
        generation.pad_token_id = task.vocabulary.pad_id
    return model


def _merged(model: Any, task: Task, state: State) -> Any:
    dtype = DTYPES[state.precision]
    if task.job.model.quantization != "none":
        # The adapter learned to suit the quantized weights, not the ones they were made from.
        for name in quantizable(model):
            round_trip(model.get_submodule(name), task.job.model.quantization, dtype)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    merged = model.merge_and_unload()
    for parameter in merged.parameters():
        parameter.data = parameter.data.to(dtype)
    return merged


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A scratch folder that takes the place of `folder` once it is complete."""
    partial, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old"))
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)


def export_checkpoint(task: Task, checkpoint: Path, folder: Path, merge: bool) -> None:
    """Writes the adapter or model, the tokenizer and the job into `folder`."""
    state = read_state(checkpoint)
    model = trained_model(task, checkpoint, state)
    if task.job.lora and not merge:
        model.save_pretrained(folder, save_embedding_layers=False)
        if base_of(model).can_generate():
            base_of(model).generation_config.save_pretrained(folder)
    else:
        (_merged(model, task, state) if task.job.lora else model).save_pretrained(folder)
    task.vocabulary.tokenizer.save_pretrained(folder)
    write_json(folder / "training_config.json", task.job.to_dict())
