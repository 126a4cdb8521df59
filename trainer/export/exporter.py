"""Exports a checkpoint as a folder that plain Transformers and PEFT load. It needs one process and no GPU.

Files are 2 GiB, or an eighth of `host_memory_limit`. A larger model is written a file at a time, and checked a layer at
a time. `train` calls `rehearse_export` before step 1, so that a job whose result cannot be exported fails early.
"""

import copy
import gc
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from shardrun.trainer.backends.shards import FullTensor
from shardrun.trainer.checkpoint.folder import CheckpointState
from shardrun.trainer.checkpoint.rounding import Rounding
from shardrun.trainer.checkpoint.tensors import SavedTensors
from shardrun.trainer.config.job import Job
from shardrun.trainer.export import check, logits
from shardrun.trainer.export.layer_stream import LayerStream
from shardrun.trainer.export.merging import as_trained, merged
from shardrun.trainer.export.model_card import model_card
from shardrun.trainer.export.older_readers import suit_older_readers
from shardrun.trainer.export.published import copy_processor_files, keep_stored_layout, unloaded_tensors
from shardrun.trainer.export.sharing import Ancestor, lineage, shareable, write_lineage
from shardrun.trainer.export.weight_files import write_weights
from shardrun.trainer.model.loading.host import load_on_host, own_attention
from shardrun.trainer.model.loading.placement import DTYPES
from shardrun.trainer.model.loading.stored_formats import Deferred
from shardrun.trainer.model.skeleton import base_of, build_skeleton, empty_model
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.planning.host import local_host
from shardrun.trainer.planning.memory.saving import export_file_bytes
from shardrun.trainer.run.disk import free_bytes, writing_to
from shardrun.trainer.run.files import write_json, write_text
from shardrun.trainer.run.ownership import Notify, print_note
from shardrun.trainer.util.errors import UserError, one_line
from shardrun.trainer.util.file_names import TRAINING_CONFIG
from shardrun.trainer.util.units import format_size, limit_bytes

Scores = dict[str, dict[str, float]]
"""The scores of each split, by split name and then by score name."""
Loader = Callable[[torch.dtype, Rounding, bool], Any]
"""Loads the trained model, given the dtype of its frozen weights, their rounding, and whether to load lazily."""

# If the standard deviation from `Rounding.kept` is above this, 16 bits cannot hold the update reliably.
_MOST_CHANCE = 0.05


def _rounded(
    name: str, saved: FullTensor, base: torch.Tensor | None, rounding: Rounding, dtype: torch.dtype
) -> torch.Tensor:
    """Reads a saved weight with the export's precision, without ever holding all of it in fp32."""
    return rounding.read(name, saved.read, math.prod(saved.shape), base).view(saved.shape).to(dtype)


def _trained_model(
    spec: ModelSpec, saved: SavedTensors, dtype: torch.dtype, rounding: Rounding, lazily: bool
) -> Any:
    """Loads the model with a checkpoint's adapter. A full fine-tune's weights are instead frozen and `Deferred`."""
    model = load_on_host(spec, own_attention(spec, "sdpa"), dtype, lazily).model
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    saved.check_fits({name: parameter.shape for name, parameter in trained.items()})
    for name, values in saved.weights().items():
        if spec.lora:
            trained[name].data = values.whole()
        else:
            path, _, own_name = name.rpartition(".")
            deferred = vars(model.get_submodule(path)).setdefault("deferred", {})
            base = None if own_name in deferred else trained[name].data
            deferred[own_name] = Deferred(values.shape, partial(_rounded, name, values, base, rounding))
            trained[name].requires_grad_(False)
    return model


class _Written(NamedTuple):
    """The tensors and logits that a full export is checked against. The logits are None if they are not compared."""

    facts: dict[str, check.TensorFacts]
    trained: torch.Tensor | None
    base: torch.Tensor | None


@dataclass(frozen=True)
class Export:
    """Writes one export into `folder`, an empty draft. Its methods raise `UserError` if the export fails its check."""

    spec: ModelSpec
    job: Job
    folder: Path
    step: int
    scores: Scores
    notify: Notify = print_note
    compares_logits: bool = True
    """False for a temporary export, whose logits the caller is about to compute anyway."""
    precision: str | None = None
    """The dtype of a full model's weights. None is the one that the run computed in."""
    ancestors: list[Ancestor] | None = None
    """The earlier runs to list in `lineage.json`. With None, they are read from the model of `spec`."""

    def from_checkpoint(self, checkpoint: Path, state: CheckpointState, merge: bool) -> None:
        """Writes the adapter or model of a verified checkpoint, with its tokenizer, job, scores and card."""
        load = partial(_trained_model, self.spec, SavedTensors(checkpoint, state))
        if self.spec.lora and not merge:
            self._adapter(load, DTYPES[state.precision])
        else:
            self._full_model(load, DTYPES[state.precision])

    def from_export(self, precision: str) -> None:
        """Writes the model of `spec` as a full model, with any adapter merged. It was trained in `precision`."""

        def load(dtype: torch.dtype, _: Rounding, lazily: bool) -> Any:
            model = load_on_host(self.spec, own_attention(self.spec, "sdpa"), dtype, lazily).model
            return model if self.spec.files.adapter else model.requires_grad_(False)

        self._full_model(load, DTYPES[precision])

    def _file_bytes(self, dtype: torch.dtype) -> int | None:
        """Returns the size limit of each weight file, or None if the model fits in one file and can be loaded whole."""
        limit = self.job.execution.host_memory_limit
        size = export_file_bytes(limit_bytes(limit, local_host().memory) if limit else None)
        return size if empty_model(self.spec).num_parameters() * dtype.itemsize > size else None

    def _adapter(self, load: Loader, dtype: torch.dtype) -> None:
        file_bytes = self._file_bytes(dtype)
        wanted = self._write_adapter(load(dtype, Rounding(dtype, self.spec.seed), True), dtype, file_bytes)
        gc.collect()
        if wanted is not None:
            loaded = check.load_adapter(self.folder, self.spec, dtype, bool(file_bytes))
            stream = LayerStream(loaded, dtype, file_bytes)
            found = logits.example_logits(loaded, stream, self.spec)
            logits.check_logits(wanted, found, dtype)
            if logits.logit_error(wanted, found) > logits.FP32_NOISE:
                logits.check_change(logits.base_logits(loaded, stream, self.spec), wanted, found)

    def _write_adapter(self, model: Any, dtype: torch.dtype, file_bytes: int | None) -> torch.Tensor | None:
        """Writes the adapter and checks its tensors. Returns the trained model's logits, if they are to be compared."""
        self._check_room(sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad))
        wanted, in_bf16 = None, logits.Bf16Share()
        if self.compares_logits:
            with in_bf16.watching(model):
                wanted = self._trained_logits(model, LayerStream(model, dtype, file_bytes))
        save = partial(model.save_pretrained, self.folder, save_embedding_layers=False)
        self.write(model, save, in_bf16.share)
        check.check_adapter(self.folder, model)
        return wanted

    def _full_model(self, load: Loader, trained_in: torch.dtype) -> None:
        dtype = DTYPES[self.precision] if self.precision else trained_in
        # The weights keep all their bits until they are rounded, once.
        held, rounding = torch.promote_types(trained_in, dtype), Rounding(dtype, self.spec.seed)
        file_bytes = self._file_bytes(held)
        written = self._write_full_model(
            load(held, rounding, bool(file_bytes)), trained_in, held, rounding, file_bytes
        )
        gc.collect()
        check.check_update_is_kept(rounding)
        loaded = check.load_model(self.folder, self.spec, dtype, bool(file_bytes))
        stream = LayerStream(loaded, dtype, file_bytes)
        found = None if written.trained is None else logits.example_logits(loaded, stream, self.spec)
        check.check_model(loaded, stream, written.facts)
        if not (holds_update := rounding.kept()[1] <= _MOST_CHANCE):
            self.notify(
                "warning: Training changed the weights too little for 16 bits to hold the change reliably. "
                "`shardrun export RUN --dtype fp32` keeps all of it."
            )
        if written.trained is not None and found is not None:
            logits.check_logits(written.trained, found, dtype)
            if written.base is not None and holds_update:
                logits.check_change(written.base, written.trained, found)

    def _write_full_model(
        self,
        model: Any,
        trained_in: torch.dtype,
        held: torch.dtype,
        rounding: Rounding,
        file_bytes: int | None,
    ) -> _Written:
        self._check_room(sum(parameter.numel() for parameter in model.parameters()) * rounding.dtype.itemsize)
        facts = dict[str, check.TensorFacts]()
        stream, base = LayerStream(model, held, file_bytes), None
        if has_adapter := base_of(model) is not model:
            as_trained(model, stream, self.spec, trained_in)
        wanted = self._trained_logits(model, stream) if self.compares_logits else None
        if has_adapter:
            base = None if wanted is None else logits.base_logits(model, stream, self.spec)
            model = merged(model, rounding, stream)
        rounding.round_parameters(model)
        for path, layer in model.named_modules():
            if layer in stream.after_loading:
                stream.after_loading[layer].append(partial(rounding.round_parameters, layer, path))
        if file_bytes:
            keep_stored_layout(model, self.spec)

        def parts() -> Iterator[dict[str, torch.Tensor]]:
            for number, part in enumerate(stream.by_file(model)):
                facts.update(check.parameter_facts(model, part))
                if number == 0:
                    part |= unloaded_tensors(model, self.spec)
                yield part

        self.write(model, partial(write_weights, model, parts(), self.folder))
        return _Written(facts, wanted, base)

    def _check_room(self, needed: int) -> None:
        if needed > (free := free_bytes(self.folder)):
            raise UserError(
                f"The export takes {format_size(needed)}, and the disk of {self.folder.parent} is too full for it, "
                f"with {format_size(free)} free. Free some space, or give `shardrun export` another --out."
            )

    def _trained_logits(self, model: Any, stream: LayerStream) -> torch.Tensor | None:
        """Returns the trained model's logits on the example. If they cannot be computed, says why and returns None."""
        if (obstacle := check.why_no_room_for(stream.running_bytes(model), self.job)) is None:
            try:
                found = logits.example_logits(model, stream, self.spec)
            except Exception as error:  # A model's own kernels may need a GPU.
                obstacle = f"the trained model does not run on a CPU ({one_line(error)})"
            else:
                if found.isfinite().all():
                    return found
                obstacle = "the trained model's are not finite on a CPU"
        self.notify(f"note: The export's tensors are checked, but its logits are not compared: {obstacle}.")
        return None

    def write(self, model: Any, save_weights: Callable[[], object] | None, bf16_share: float = 1.0) -> None:
        """Writes a PEFT or Transformers model's files, unchecked. `save_weights` writes the weights and the config.

        `bf16_share` is how much of an adapter's output PEFT keeps in bf16.
        """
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
        if base is not model:  # PEFT writes a set in an order that differs between processes.
            for key, value in vars(model.active_peft_config).items():
                if isinstance(value, set):
                    setattr(model.active_peft_config, key, sorted(value))
        if save_weights:
            save_weights()
        else:
            (base.config if base is model else model.active_peft_config).save_pretrained(folder)
        if own is not None:
            own.to_json_file(folder / "generation_config.json")
        spec.tokenizer.hf.save_pretrained(folder)
        copy_processor_files(spec, folder)
        suit_older_readers(spec, folder)
        values = job.to_dict()
        values["model"]["config"] = spec.overrides
        write_json(folder / TRAINING_CONFIG, shareable(values))
        write_lineage(
            folder, lineage(spec.files, job.model.name) if self.ancestors is None else self.ancestors
        )
        flat = {
            f"{split}_{name}": value for split, found in self.scores.items() for name, value in found.items()
        }
        write_json(folder / "metrics.json", {"step": self.step, **flat})
        write_text(
            folder / "README.md", model_card(job, spec, folder, self.step, self.scores, bf16_share=bf16_share)
        )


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
                model = merged(model, Rounding(torch.float32, spec.seed))
            Export(spec, job, Path(scratch.name), 0, {}).write(model, None)
    except UserError:
        raise
    except Exception as error:  # Transformers validates a config as it saves it, with errors of many types.
        raise UserError(
            f"This job's result could not be exported after training: {one_line(error)}. Correct model.config, "
            f"export.merge, or config.json or generation_config.json in {spec.files.folder}."
        ) from None
