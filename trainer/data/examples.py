"""What the loop, the planner and the scorers see of prepared data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

IGNORED = -100


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray
    """causal-lm and tagging: one for each token, unshifted, `IGNORED` where untrained.
    seq2seq: the target's ids. Classification: the class. QA: the answer's first and last position."""
    token_type_ids: np.ndarray | None = None


class Split(Protocol):
    """Examples on disk, mapped into memory. Each array has one entry for each example."""

    @property
    def lengths(self) -> np.ndarray:
        """The example's own tokens; for seq2seq, source and target together."""

    @property
    def label_counts(self) -> np.ndarray:
        """What the example adds to the loss's divisor. Never 0 in training data."""

    @property
    def sources(self) -> np.ndarray:
        """Its index into `source_names` and `source_weights`."""

    @property
    def rows(self) -> np.ndarray:
        """A number that the windows of one row share. They are consecutive, and no other row has it."""

    @property
    def source_names(self) -> Sequence[str]: ...

    @property
    def source_weights(self) -> Sequence[float]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...

    def origin(self, index: int) -> str:
        """The file and row, for messages."""

    def details(self, index: int) -> dict[str, Any]:
        """What scoring needs besides the tokens: references, offsets, the row's other columns."""


@dataclass(frozen=True)
class DataFacts:
    """What the planner needs to know of the training data."""

    examples_per_epoch: int
    mean_length: float
    longest: int
    """Over the train, eval and test splits."""
    label_share: float
    """Labels for each token."""
    shared_prefix: float = 0.0
    """The mean number of an example's tokens that sharing prefixes saves computing."""
    longest_target: int = 0
    longest_prefix: int = 0


@dataclass(frozen=True)
class PreparedData:
    train: Split
    eval: Split | None
    test: Split | None
    fingerprint: str
    """Of the examples themselves: the same wherever the files and the cache are."""
    label_names: Sequence[str] = ()
    notices: Sequence[str] = field(default_factory=tuple)
    """Rows cut or set aside, and anything else that the user should hear before training."""
