"""What checkpoints and the export take: bytes on the disk, and host memory while they are written."""

import math

from shardrun.trainer.config.job import Job
from shardrun.trainer.config.plan import Plan
from shardrun.trainer.planning.memory.shape import ModelShape, ParameterCounts
from shardrun.trainer.util.units import format_size

EXPORT_FILE_BYTES = 2**31
_SMALLEST_EXPORT_FILE_BYTES = 2**26
# A process with the libraries loaded and no model.
_EXPORT_PROCESS_BYTES = 2**29


def checkpoint_bytes(job: Job, plan: Plan) -> int:
    """The size of one checkpoint: the trained weights in fp32, and their optimizer state."""
    return round(plan.parameters.trainable * (4 + job.optimizer_traits.state_bytes))


def export_file_bytes(host_memory_limit: int | None) -> int:
    """The size up to which whole layers are put into one file of an exported model."""
    share = max(host_memory_limit // 8, _SMALLEST_EXPORT_FILE_BYTES) if host_memory_limit else math.inf
    return int(min(EXPORT_FILE_BYTES, share))


def export_host_bytes(job: Job, shape: ModelShape, plan: Plan) -> int:
    """The host memory of the one process that writes and checks `final/`, without the files that it maps."""
    size = 4 if plan.precision == "fp32" else 2

    def held(weights: ParameterCounts) -> int:
        return (weights.trainable + weights.frozen) * size

    whole, file = held(shape.weights), export_file_bytes(plan.host_memory_limit)
    layer = max(map(held, shape.layers), default=0)
    # The check computes in fp32, one layer at a time beside the embeddings.
    widened = 0 if size == 4 else 2 * (held(shape.outer) + layer)
    if whole > file:
        # Converting a layer may hold it twice.
        running = held(shape.outer) + 2 * layer + widened
        whole = running if job.lora and not job.export.merge else max(running, max(file, layer) + layer)
    else:
        whole += widened
    adapter = 4 * shape.weights.trainable if job.lora else 0
    return _EXPORT_PROCESS_BYTES + whole + adapter


def with_saving(plan: Plan, job: Job, shape: ModelShape) -> Plan:
    """Adds the checkpoint's and the export's sizes to a plan, and background saves if their copy has room.

    The copy only takes what training leaves over, so it never makes a plan slower or too large.
    """
    from shardrun.trainer.planning.search import has_room  # It would bring torch into the Slurm steps.

    size, memory = checkpoint_bytes(job, plan), plan.memory
    # Ranks that hold the same shards share out the writing, so every rank copies an equal part.
    copy = math.ceil(size / plan.nodes)
    # Without a GPU, the device's memory is the host's.
    on_device = 0 if plan.device == "cuda" else copy // plan.processes_per_node
    fits = has_room(memory.model_copy(update={"host": memory.host + copy, "peak": memory.peak + on_device}))
    reason = (
        f"Checkpoints are written from a copy that takes {format_size(copy)} of each node's host memory."
        if fits
        else f"Training waits for each checkpoint: a copy of {format_size(copy)} does not fit in a node's host memory."
    )
    export, warnings = export_host_bytes(job, shape, plan), list(plan.warnings)
    if plan.fits and export > memory.host_capacity:
        warnings.append(
            f"Exporting final/ may take {format_size(export)} of host memory, and there is "
            f"{format_size(memory.host_capacity)}. If it fails, run `shardrun export` on a larger machine."
        )
    changes = {
        "checkpoint_bytes": size,
        "background_saves": fits,
        "export_host_bytes": export,
        "memory": memory.model_copy(update={"host": memory.host + copy * fits, "save_copy": copy * fits}),
        "reasons": plan.reasons | {"background_saves": reason},
        "warnings": warnings,
    }
    return plan.model_copy(update=changes)
