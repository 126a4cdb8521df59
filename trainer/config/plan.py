"""The plan: how a job runs. It is what `plan --json` prints and `plan.json` holds."""

from pydantic import BaseModel, ConfigDict

from shardrun.trainer.config.job import Attention, BackendName, Offload, Precision


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Layout(_Frozen):
    """How the model is spread over ranks. The launcher picks it; ranks read it from how they were started."""

    backend: BackendName
    processes_per_node: int = 1
    nodes: int = 1
    offload: Offload = "none"

    @property
    def world_size(self) -> int:
        return self.nodes * self.processes_per_node

    @property
    def shards_weights(self) -> bool:
        return self.backend in ("zero3", "fsdp")


class Parameters(_Frozen):
    total: int
    trainable: int


class Memory(_Frozen):
    """Bytes on one device, except `host` and `host_capacity`, which are for one node."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    overhead: int
    peak: int
    capacity: int
    host: int = 0
    host_capacity: int = 0


class Plan(Layout):
    fits: bool
    precision: Precision
    tf32: bool
    attention: Attention
    gradient_checkpointing: bool
    checkpointed_layers: int
    """How many layers, from the first on, recompute their activations."""
    layers: int = 0
    longest_example: int = 0
    """The length that memory was judged at."""
    micro_batch_tokens: int
    share_prefix: bool
    compile: bool = False
    data_workers: int
    memory_limit: int | None = None
    """Bytes, when the job sets a limit."""
    host_memory_limit: int | None = None
    deepspeed_config: str | None = None
    hang_timeout: str = "10m"
    fast_path: bool | None = None
    """Whether the model's layers run without padding. Known once a run has checked the model."""
    hardware: str
    parameters: Parameters
    memory: Memory
    hidden_size: int
    """DeepSpeed's `auto` bucket sizes follow from it."""
    flops_per_token: float
    """Of one training pass."""
    peak_flops: float | None = None
    """Of one device at this precision, each second, where it is known."""
    total_steps: int | None = None
    rough_step_seconds: float | None = None
    rough_seconds: float | None = None
    reasons: dict[str, str] = {}
    warnings: list[str] = []
    advice: list[str] = []
    """When the job does not fit: what would."""
