"""From a checkpoint to a folder that plain transformers and peft load. It needs one process and no GPU."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shardrun.trainer.checkpoint.folder import State, read_state
from shardrun.trainer.checkpoint.model_card import model_card
from shardrun.trainer.checkpoint.tensors import check_fits, stored_tensors
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.run_folder import write_json, write_text
from shardrun.trainer.model.host import load_on_host
from shardrun.trainer.model.placement import DTYPES
from shardrun.trainer.model.quantization import round_trip
from shardrun.trainer.model.skeleton import base_of, quantizable

if TYPE_CHECKING:
    from shardrun.trainer.tasks.base import Task

Scores = dict[str, dict[str, float]]
"""By split."""


def trained_model(task: Task, checkpoint: Path, state: State) -> Any:
    """The model on the host, with the checkpoint's weights mapped in."""
    model = load_on_host(task).model
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    check_fits(checkpoint, state, set(trained))
    for name, _, values in stored_tensors(checkpoint, state, weights=True):
        trained[name].data = values if task.job.lora else values.to(DTYPES[state.precision])
    return model


def _merged(model: Any, task: Task, dtype: torch.dtype) -> Any:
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


def _write(model: Any, task: Task, job: Job, folder: Path, step: int, scores: Scores) -> None:
    base = base_of(model)
    if task.generates:
        base.generation_config.eos_token_id = task.stop_ids(base) or None
        base.generation_config.pad_token_id = task.vocabulary.pad_id
    if base is model:
        model.save_pretrained(folder)
    else:
        model.save_pretrained(folder, save_embedding_layers=False)
        if task.generates:
            base.generation_config.save_pretrained(folder)
        elif job.task.endswith("classification"):
            base.config.save_pretrained(folder)  # An adapter's own config has no place for the labels' names.
    task.vocabulary.tokenizer.save_pretrained(folder)
    write_json(folder / "training_config.json", job.to_dict())
    flat = {f"{split}_{name}": value for split, found in scores.items() for name, value in found.items()}
    write_json(folder / "metrics.json", {"step": step, **flat})
    write_text(folder / "README.md", model_card(job, task.files, task.auto_class, folder, step, scores))


def export_checkpoint(task: Task, checkpoint: Path, folder: Path, merge: bool, scores: Scores) -> None:
    """Writes the adapter or model into `folder`, with its tokenizer, job, scores and card."""
    state = read_state(checkpoint)
    model = trained_model(task, checkpoint, state)
    if task.job.lora and merge:
        model = _merged(model, task, DTYPES[state.precision])
    _write(model, task, task.job, folder, state.step, scores)


def export_adapter_merged(
    task: Task, job: Job, folder: Path, precision: str, step: int, scores: Scores
) -> None:
    """`task` has the exported adapter as its model, and `job` is the one that trained it."""
    _write(_merged(load_on_host(task).model, task, DTYPES[precision]), task, job, folder, step, scores)
