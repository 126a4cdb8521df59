"""What checkpoints and the export take: bytes on the disk, and host memory while they are written."""

import math

from shardrun.trainer.config.job import Job
from shardrun.trainer.planning.memory.shape import ModelShape, ParameterCounts

EXPORT_FILE_BYTES = 2**31
_SMALLEST_EXPORT_FILE_BYTES = 2**26
# A process with the libraries loaded and no model.
_EXPORT_PROCESS_BYTES = 2**29


def checkpoint_bytes(job: Job, trainable: int) -> int:
    """The size of one checkpoint: the trained weights in fp32, and their optimizer state."""
    return round(trainable * (4 + job.optimizer_traits.state_bytes))


def export_file_bytes(host_memory_limit: int | None) -> int:
    """The size up to which whole layers are put into one file of an exported model."""
    share = max(host_memory_limit // 8, _SMALLEST_EXPORT_FILE_BYTES) if host_memory_limit else math.inf
    return int(min(EXPORT_FILE_BYTES, share))


def export_host_bytes(job: Job, shape: ModelShape, precision: str, host_memory_limit: int | None) -> int:
    """The host memory of the one process that writes and checks `final/`, without the files that it maps."""
    size = 4 if precision == "fp32" else 2

    def held(weights: ParameterCounts) -> int:
        return (weights.trainable + weights.frozen) * size

    whole, file = held(shape.weights), export_file_bytes(host_memory_limit)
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
