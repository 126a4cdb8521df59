"""The memory model: bytes on one device and on its host, for one way of running a job."""

from dataclasses import dataclass
from typing import NamedTuple

from shardrun.trainer.config.job import Job, Precision
from shardrun.trainer.config.plan import Layout, Memory
from shardrun.trainer.fit.device import Device
from shardrun.trainer.fit.shape import Load, ModelShape, Numerics, Weights

MIB = 2**20

# Bytes for each weight. NF4 adds an 8-bit scale for every 64 weights, and an fp32 one for every 256 scales.
_QUANTIZED_BYTES = {"4bit": 0.5 + 1 / 64 + 4 / (64 * 256), "8bit": 1.001}
_MOMENT_BYTES = {"adamw": 8.0, "adamw-8bit": 2 + 8 / 256, "sgd": 0.0}

# Resident memory of a rank with its libraries loaded and no model.
_PROCESS_BYTES = {"cpu": 487 * MIB, "mps": 800 * MIB, "cuda": 2048 * MIB}
_DEEPSPEED_PROCESS_BYTES = 120 * MIB
_CPU_BF16_KERNEL_BYTES = 25 * MIB
_CUDA_CONTEXT_BYTES = 900 * MIB
_NCCL_BYTES = 600 * MIB
_SLACK = {"cpu": 0.10, "mps": 0.15, "cuda": 0.10}
# glibc keeps freed blocks below this size in its heap, and cannot always use them again.
HEAP_BLOCK_BYTES = 32 * MIB
_ZERO3_GROUP_ELEMENTS = 10**8  # The preset's sub_group_size.


@dataclass(frozen=True)
class Setup:
    """What is fixed while the token budget and the checkpointing are chosen."""

    job: Job
    shape: ModelShape
    device: Device
    layout: Layout
    precision: Precision
    fused_attention: bool
    chunked_loss: bool

    @property
    def element_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @property
    def zero(self) -> bool:
        return self.layout.backend.startswith("zero")

    @property
    def numerics(self) -> Numerics:
        if self.precision == "fp32":
            return "fp32"
        return "autocast" if self.layout.backend in ("single", "ddp") else "half"

    def frozen_bytes(self, weights: Weights) -> float:
        each = _QUANTIZED_BYTES.get(self.job.model.quantization, self.element_bytes)
        return weights.quantizable * each + (weights.frozen - weights.quantizable) * self.element_bytes

    def gathered_bytes(self, weights: Weights) -> float:
        return self.frozen_bytes(weights) + weights.trainable * self.element_bytes


class State(NamedTuple):
    """One rank's bytes that do not depend on the micro-batch."""

    weights: float
    gradients: float
    optimizer: float
    buffers: float
    """Gathered weights, gradient buckets, and casts of weights, alive during a pass."""
    update: float
    """Alive only during the optimizer's step, when the activations are gone."""
    offloaded: float


def model_state(setup: Setup) -> State:
    shape, layout, size = setup.shape, setup.layout, setup.element_bytes
    total, ranks, name = shape.weights, layout.world_size, setup.job.train.optimizer
    trained = total.trainable
    moments = 4.0 * shape.factored_moments if name == "adafactor" else _MOMENT_BYTES[name] * trained
    layer = max(shape.layers, key=setup.gathered_bytes, default=shape.outer)
    # A gradient exists by itself before it is added to the sum.
    buffers: float = shape.largest_trainable * (4 if size == 4 else 6)
    if setup.job.model.quantization != "none":
        buffers += shape.largest_quantizable * (size + 4 * (setup.device.kind == "cpu"))
    update = 8.0 * shape.largest_trainable if name == "adafactor" else 0.0
    weights, gradients = setup.frozen_bytes(total) + 4 * trained, 4.0 * trained

    if layout.backend in ("single", "ddp"):
        buffers += size * trained if setup.numerics == "autocast" else 0
    elif layout.backend == "fsdp":
        weights, gradients, moments = weights / ranks, gradients / ranks, moments / ranks
        # The root stays gathered. A layer is in use, the next is fetched, and each is copied out of a buffer.
        buffers += setup.gathered_bytes(shape.outer) + 3 * setup.gathered_bytes(layer)
        # Adapters' gradients stay whole until the step's last micro-batch.
        buffers += 4 * trained if setup.job.lora else (size + 4) * layer.trainable
        update = setup.gathered_bytes(shape.outer) + (size + 4) * shape.outer.trainable
    else:
        # In fp32, stage 3 steps its shard of the weights itself, and keeps no second copy.
        own_copy = size < 4 or layout.backend != "zero3" or layout.offload != "none"
        weights, moments = setup.gathered_bytes(total), (moments + 4 * trained * own_copy) / ranks
        gradients = gradients if layout.backend == "zero1" else gradients / ranks
        buffers += 2 * 4 * min(shape.hidden_size**2, trained)
        update = 4 * trained / ranks
        if layout.backend == "zero3":
            weights, update = weights / ranks, min(update, 4 * _ZERO3_GROUP_ELEMENTS)
            buffers += setup.gathered_bytes(shape.outer) + 2 * setup.gathered_bytes(layer)

    offloaded = 0.0
    if layout.offload != "none":
        if setup.zero:
            # The host also holds the fp32 gradients that its optimizer steps with.
            offloaded, update = update, 0.0
        offloaded, moments = offloaded + moments, 0.0
        if layout.backend != "zero1":
            offloaded, gradients = offloaded + gradients, 0.0
    if layout.offload == "all":
        offloaded, weights = offloaded + weights, 0.0
    return State(weights, gradients, moments, buffers, update, offloaded)


def loss_chunk_labels(vocabulary: int, device_kind: str) -> int:
    """Enough rows for an efficient matrix product, and no more."""
    return max(64, 2**24 // vocabulary) if device_kind == "cpu" else max(256, 2**27 // vocabulary)


def _head_bytes(setup: Setup, load: Load) -> float:
    shape = setup.shape
    if not shape.vocabulary:
        return 0.0
    labels = load.target_tokens if shape.encoder_decoder else load.tokens
    if not setup.chunked_loss:
        # The logits, their log-softmax, and the gradients of both.
        return labels * shape.vocabulary * (setup.element_bytes + 12)
    chunk = min(labels, loss_chunk_labels(shape.vocabulary, setup.device.kind))
    hidden = 2 * labels * shape.hidden_size * setup.element_bytes
    return (
        chunk * shape.vocabulary * (4 if setup.element_bytes == 4 else 8)
        + hidden
        + 4 * shape.vocabulary * shape.hidden_size * shape.head_trains
    )


def activation_bytes(setup: Setup, load: Load, checkpointed: int) -> float:
    traced = setup.shape.activations[setup.numerics, setup.fused_attention]
    inputs = sum(cost.at(load) for cost in traced.inputs[:checkpointed])
    saved = sum(cost.at(load) for cost in traced.saved[checkpointed:])
    recomputed = max((cost.at(load) for cost in traced.saved[:checkpointed]), default=0.0)
    copies = load.copied_keys * setup.shape.key_value_width * setup.element_bytes
    saved += copies * (len(traced.saved) - checkpointed)
    working = traced.working.at(load) + copies
    # The peak is at the head, in the last layer's backward pass, or when the first recomputation is.
    busiest = max(saved + _head_bytes(setup, load), saved + working, recomputed + working)
    return traced.outside.at(load) + inputs + busiest


def returns_freed_memory(layout: Layout, limited: bool, checkpointing: bool) -> bool:
    """Whether CPU ranks have glibc return freed tensors at once, because the plan is there to save memory."""
    return limited or checkpointing or layout.backend not in ("single", "ddp")


def _allocator_slack(setup: Setup, load: Load, checkpointed: int, passing: float) -> float:
    """What the allocator holds beyond the live tensors. `passing` is the most of those that come and go."""
    shape, size, slack = setup.shape, setup.element_bytes, passing * _SLACK[setup.device.kind]
    if setup.device.kind != "cpu":
        return slack
    if returns_freed_memory(setup.layout, bool(setup.job.execution.memory_limit), checkpointed > 0):
        return 0.0
    # The factors are fitted to `scripts/benchmark_memory.py --calibration`.
    if setup.job.lora and load.tokens * shape.hidden_size * size < HEAP_BLOCK_BYTES:
        slack += 0.25 * sum(
            cost.at(load) for cost in shape.activations[setup.numerics, setup.fused_attention].saved
        )
    if setup.job.model.quantization != "none" and 4 * shape.largest_quantizable < HEAP_BLOCK_BYTES:
        slack += 1.15 * size * shape.weights.quantizable
    return slack


def outside_allocator_bytes(device_kind: str, layout: Layout) -> int:
    """What a GPU holds that torch does not count."""
    return _CUDA_CONTEXT_BYTES + _NCCL_BYTES * (layout.backend != "single") if device_kind == "cuda" else 0


def predict_memory(
    setup: Setup, state: State, load: Load, checkpointed: int, capacity: int, host_capacity: int
) -> Memory:
    kind, layout = setup.device.kind, setup.layout
    activations = activation_bytes(setup, load, checkpointed)
    passing = max(activations + state.buffers, state.update)
    process = _PROCESS_BYTES[kind] + _DEEPSPEED_PROCESS_BYTES * setup.zero
    process += _CPU_BF16_KERNEL_BYTES * (kind == "cpu" and setup.precision == "bf16")
    overhead = passing - activations
    optimizer = state.optimizer
    overhead += outside_allocator_bytes(kind, layout) + _allocator_slack(setup, load, checkpointed, passing)
    if kind != "cuda":
        # There is one memory, so offloading moves nothing out of it.
        overhead, optimizer = overhead + process, optimizer + state.offloaded
    parts = [round(part) for part in (state.weights, state.gradients, optimizer, activations, overhead)]
    on_host = process + state.offloaded if kind == "cuda" else sum(parts)
    return Memory(
        weights=parts[0],
        gradients=parts[1],
        optimizer=parts[2],
        activations=parts[3],
        overhead=parts[4],
        peak=sum(parts),
        capacity=capacity,
        host=round(on_host * layout.processes_per_node),
        host_capacity=host_capacity,
    )
