"""Exports a checkpoint as a folder that plain Transformers and PEFT load. It needs one process and no GPU.

A model of more than one file streams: it is written a file at a time, and checked a layer at a time.
"""

import copy
import gc
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from shardrun.trainer.backends.shards import FullTensor
from shardrun.trainer.checkpoint import export_check
from shardrun.trainer.checkpoint.base_model import check_same_model, fingerprint
from shardrun.trainer.checkpoint.folder import CheckpointState
from shardrun.trainer.checkpoint.layer_stream import LayerStream
from shardrun.trainer.checkpoint.merging import as_trained, merged
from shardrun.trainer.checkpoint.model_card import model_card
from shardrun.trainer.checkpoint.older_readers import suit_older_readers
from shardrun.trainer.checkpoint.published import copy_processor_files, keep_stored_layout, unloaded_tensors
from shardrun.trainer.checkpoint.tensors import SavedTensors
from shardrun.trainer.checkpoint.weight_files import write_weights
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.units import format_size, limit_bytes
from shardrun.trainer.memory.host import local_host
from shardrun.trainer.memory.saving import export_file_bytes
from shardrun.trainer.model.loading import load_on_host, own_attention
from shardrun.trainer.model.placement import DTYPES
from shardrun.trainer.model.skeleton import base_of, build_skeleton, empty_model
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.model.stored_formats import Deferred
from shardrun.trainer.run.disk import free_bytes, writing_to
from shardrun.trainer.run.files import write_json, write_text
from shardrun.trainer.run.ownership import Notify, print_note

Scores = dict[str, dict[str, float]]
"""The scores of each split, by split name and then by score name."""

_CAST_AT_ONCE = 2**24


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def _cast(saved: FullTensor, dtype: torch.dtype) -> torch.Tensor:
    """Reads a saved weight in `dtype`, without ever holding all of it in fp32."""
    elements = range(math.prod(saved.shape))
    values = torch.empty(len(elements), dtype=dtype)
    for start in elements[::_CAST_AT_ONCE]:
        values[start : start + _CAST_AT_ONCE] = saved.read(elements[start : start + _CAST_AT_ONCE])
    return values.view(saved.shape)


def _trained_model(spec: ModelSpec, checkpoint: Path, state: CheckpointState, lazily: bool) -> Any:
    """Loads the model with a verified checkpoint's adapter or, frozen and `Deferred`, its full weights."""
    check_same_model(checkpoint, state.base_model, fingerprint(spec.files), spec.files)
    model = load_on_host(spec, own_attention(spec, "sdpa"), DTYPES[state.precision], lazily).model
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    saved = SavedTensors(checkpoint, state)
    saved.check_fits({name: parameter.shape for name, parameter in trained.items()})
    for name, values in saved.weights().items():
        if spec.lora:
            trained[name].data = values.whole()
        else:
            path, _, own_name = name.rpartition(".")
            deferred = vars(model.get_submodule(path)).setdefault("deferred", {})
            deferred[own_name] = Deferred(values.shape, partial(_cast, values))
            trained[name].requires_grad_(False)
    return model


@dataclass(frozen=True)
class Export:
    """One export: what goes into `folder`, an empty draft. Its methods raise `UserError` if it fails its check."""

    spec: ModelSpec
    job: Job
    folder: Path
    step: int
    scores: Scores
    notify: Notify = print_note
    compares_logits: bool = True
    """False for a temporary export, whose logits the caller is about to compute anyway."""

    def from_checkpoint(self, checkpoint: Path, state: CheckpointState, merge: bool) -> None:
        """Writes the adapter or model of a verified checkpoint, with its tokenizer, job, scores and card."""
        dtype = DTYPES[state.precision]
        file_bytes = self._file_bytes(dtype)
        if self.spec.lora and not merge:
            self._adapter([_trained_model(self.spec, checkpoint, state, lazily=True)], dtype, file_bytes)
        else:
            self._full_model(
                [_trained_model(self.spec, checkpoint, state, bool(file_bytes))], dtype, file_bytes
            )

    def from_adapter(self, precision: str) -> None:
        """Merges an exported adapter into its base model. `spec` has that adapter as its model."""
        dtype, attention = DTYPES[precision], own_attention(self.spec, "sdpa")
        file_bytes = self._file_bytes(dtype)
        self._full_model(
            [load_on_host(self.spec, attention, dtype, bool(file_bytes)).model], dtype, file_bytes
        )

    def _file_bytes(self, dtype: torch.dtype) -> int | None:
        """The size of the model's files, or None if it fits in one and so is held whole."""
        limit = self.job.execution.host_memory_limit
        size = export_file_bytes(limit_bytes(limit, local_host().memory) if limit else None)
        return size if empty_model(self.spec).num_parameters() * dtype.itemsize > size else None

    def _adapter(self, holder: list[Any], dtype: torch.dtype, file_bytes: int | None) -> None:
        """`holder` has the only reference to the model, so that it can be freed before the export is loaded."""
        model = holder.pop()
        self._check_room(sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad))
        self.write(model, partial(model.save_pretrained, self.folder, save_embedding_layers=False))
        export_check.check_adapter(self.folder, model)
        if not self.compares_logits:
            return
        wanted = self._trained_logits(model, LayerStream(model, dtype, file_bytes), dtype)
        del model
        gc.collect()
        if wanted is not None:
            loaded = export_check.load_adapter(self.folder, self.spec, dtype, bool(file_bytes))
            found = export_check.example_logits(
                loaded, LayerStream(loaded, dtype, file_bytes), self.spec, dtype
            )
            export_check.check_logits(wanted, found, dtype)

    def _full_model(self, holder: list[Any], dtype: torch.dtype, file_bytes: int | None) -> None:
        """`holder` is as for `_adapter`."""
        wanted, facts = self._write_full_model(holder.pop(), dtype, file_bytes)
        gc.collect()
        loaded = export_check.load_model(self.folder, self.spec, dtype, bool(file_bytes))
        stream = LayerStream(loaded, dtype, file_bytes)
        found = None if wanted is None else export_check.example_logits(loaded, stream, self.spec, dtype)
        export_check.check_model(loaded, stream, facts)
        if wanted is not None and found is not None:
            export_check.check_logits(wanted, found, dtype)

    def _write_full_model(
        self, model: Any, dtype: torch.dtype, file_bytes: int | None
    ) -> tuple[torch.Tensor | None, dict[str, export_check.TensorFacts]]:
        """Returns the trained model's logits, and the facts of the parameters that were written."""
        self._check_room(sum(parameter.numel() for parameter in model.parameters()) * dtype.itemsize)
        stream, facts = LayerStream(model, dtype, file_bytes), dict[str, export_check.TensorFacts]()
        if has_adapter := base_of(model) is not model:
            as_trained(model, stream, self.spec, dtype)
        wanted = self._trained_logits(model, stream, dtype) if self.compares_logits else None
        model = merged(model, dtype, stream) if has_adapter else model
        if file_bytes:
            keep_stored_layout(model, self.spec)

        def parts() -> Iterator[dict[str, torch.Tensor]]:
            for number, part in enumerate(stream.by_file(model)):
                facts.update(export_check.parameter_facts(model, part))
                part |= {} if number else unloaded_tensors(model, self.spec)
                yield part

        self.write(model, partial(write_weights, model, parts(), self.folder))
        return wanted, facts

    def _check_room(self, needed: int) -> None:
        if needed > (free := free_bytes(self.folder)):
            raise UserError(
                f"The export takes {format_size(needed)}, and the disk of {self.folder.parent} is too full for it, "
                f"with {format_size(free)} free. Free some space, or give `shardrun export` another --out."
            )

    def _trained_logits(self, model: Any, stream: LayerStream, dtype: torch.dtype) -> torch.Tensor | None:
        """Returns the trained model's logits on the example or, after saying why they cannot be had, None."""
        if (obstacle := export_check.why_no_room_for(stream.running_bytes(model), self.job)) is None:
            try:
                logits = export_check.example_logits(model, stream, self.spec, dtype)
            except Exception as error:  # A model's own kernels may need a GPU.
                obstacle = f"the trained model does not run on a CPU ({_first_line(error)})"
            else:
                if logits.isfinite().all():
                    return logits
                obstacle = "the trained model's are not finite on a CPU"
        self.notify(f"note: The export's tensors are checked, but its logits are not compared: {obstacle}.")
        return None

    def write(self, model: Any, save_weights: Callable[[], object] | None) -> None:
        """Writes a PEFT or Transformers model's files, unchecked. `save_weights` writes those and the config."""
        spec, job, folder, base = self.spec, self.job, self.folder, base_of(model)
        own = copy.deepcopy(base.generation_config) if spec.generates else None
        if own is not None:
            own.eos_token_id, own.pad_token_id = spec.stop_ids(base) or None, spec.tokenizer.pad_id
            for name, value in spec.tokenizer.generation_options.items():
                setattr(own, name, value)
        if base.can_generate():
            # `save_pretrained` refuses settings that loading accepts, such as a temperature without sampling.
            base.generation_config = GenerationConfig()
        if base is not model and (job.traits.has_classes or job.traits.has_own_head):
            base.config.save_pretrained(folder)  # An adapter's own config has no place for the labels' names.
        if save_weights:
            save_weights()
        else:
            (base.config if base is model else model.active_peft_config).save_pretrained(folder)
        if own is not None:
            own.to_json_file(folder / "generation_config.json")
        spec.tokenizer.hf.save_pretrained(folder)
        copy_processor_files(spec, folder)
        suit_older_readers(spec, folder)
        write_json(folder / "training_config.json", job.to_dict())
        flat = {
            f"{split}_{name}": value for split, found in self.scores.items() for name, value in found.items()
        }
        write_json(folder / "metrics.json", {"step": self.step, **flat})
        write_text(folder / "README.md", model_card(job, spec, folder, self.step, self.scores))


def rehearse_export(spec: ModelSpec, job: Job) -> None:
    """Tries all of the run's export but the weights, on the meta device. Raises `UserError` if any of it fails."""
    model = build_skeleton(spec)
    with writing_to(Path(tempfile.gettempdir()), "Set TMPDIR to a folder that has room."):
        scratch = tempfile.TemporaryDirectory(prefix="shardrun-")
    try:
        with scratch, writing_to(Path(scratch.name), "Set TMPDIR to a folder that has room."):
            if spec.generates and (spec.files.folder / "generation_config.json").exists():
                base_of(model).generation_config = GenerationConfig.from_pretrained(spec.files.folder)
            if spec.lora and job.export.merge:
                model = merged(model, torch.float32)
            Export(spec, job, Path(scratch.name), 0, {}).write(model, None)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"This job's result could not be exported after training: {_first_line(error)}. Correct model.config, "
            f"export.merge, or config.json or generation_config.json in {spec.files.folder}."
        ) from None
