"""A model's sizes: all that the memory arithmetic knows of it."""

from dataclasses import dataclass
from operator import add
from typing import Literal

Numerics = Literal["fp32", "autocast", "half"]
"""`autocast` has fp32 trained weights and 16-bit products; `half` has 16-bit weights throughout."""


@dataclass(frozen=True)
class Load:
    """The largest micro-batch."""

    tokens: int
    length: int
    """Of its longest example, without any target."""
    target_tokens: int = 0
    """In the decoder of an encoder-decoder; `tokens` are then the encoder's."""
    copied_keys: int = 0
    """Tokens whose keys and values are copied, to stand before each example that shares them."""


@dataclass(frozen=True)
class Cost:
    """Bytes, by how they grow with the micro-batch."""

    per_token: float = 0.0
    per_target_token: float = 0.0
    per_pair: float = 0.0
    """For each token and each token of its example: the scores of unfused attention."""
    fixed: float = 0.0
    """Copies of weights, such as a mixture's experts with their adapters added."""
    per_cross_pair: float = 0.0
    per_target_pair: float = 0.0
    """The scores in an encoder-decoder's decoder: of a target token with a source token, and with another."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(add, vars(self).values(), vars(other).values()))

    def __mul__(self, factor: float) -> "Cost":
        return Cost(*(part * factor for part in vars(self).values()))

    def at(self, load: Load) -> float:
        linear = self.fixed + self.per_token * load.tokens + self.per_target_token * load.target_tokens
        target_length = load.length * load.target_tokens / load.tokens
        in_decoder = self.per_cross_pair * load.length + self.per_target_pair * target_length
        return linear + self.per_pair * load.tokens * load.length + in_decoder * load.target_tokens


@dataclass(frozen=True)
class Activations:
    saved: tuple[Cost, ...]
    """What each layer keeps for the backward pass."""
    inputs: tuple[Cost, ...]
    """What each layer keeps when it is checkpointed."""
    outside: Cost
    """What the embeddings and the last norm keep."""
    working: Cost
    """The most that is alive besides, while one layer runs forward or backward."""


@dataclass(frozen=True)
class Weights:
    """Counts of parameters."""

    trainable: int
    frozen: int
    quantizable: int = 0
    """Those of the frozen ones that 4-bit and 8-bit loading replace."""


@dataclass(frozen=True)
class ModelShape:
    layers: tuple[Weights, ...]
    outer: Weights
    """Embeddings, head and all else outside the layers."""
    hidden_size: int
    vocabulary: int
    """Rows of the output head; 0 for a classifier."""
    head_trains: bool
    active_parameters: float
    """Those that one token is multiplied with: no embeddings, no head, only its own experts."""
    largest_trainable: int
    largest_quantizable: int
    factored_moments: int
    """Elements of Adafactor's state."""
    activations: dict[tuple[Numerics, bool], Activations]
    """By numerics, and by whether attention is fused."""
    key_value_width: int = 0
    """Elements of one token's keys and values in one layer."""
    encoder_decoder: bool = False
    max_positions: int | None = None
    supports_sdpa: bool = True
    supports_flash: bool = True
    supports_checkpointing: bool = True
    attention_dropout: bool = False
    soft_capped_attention: bool = False
    frozen_experts: int = 0
    """Parameters of a mixture's experts, which bitsandbytes leaves as they are."""
    trace_failure: str | None = None
    """Why the activations are estimated from the weights' shapes instead of traced."""

    @property
    def weights(self) -> Weights:
        parts = (*self.layers, self.outer)
        return Weights(
            sum(part.trainable for part in parts),
            sum(part.frozen for part in parts),
            sum(part.quantizable for part in parts),
        )
