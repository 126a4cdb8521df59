"""The interface by which data preparation knows a task: its shapes of rows, and their examples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.columns import Columns

if TYPE_CHECKING:
    from shardrun.trainer.model.vocabulary import Vocabulary

ENCODER_VERSION = 1
"""Part of every cache key. Raise it with any change to the examples that a file gives."""
FIRST_ROWS = 100
"""How many rows of a file decide its shape."""
TOO_LONG = "no label is left within data.max_length"
_LONGEST_AUTO = 8192
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer")


class Shape(Protocol):
    """How the rows of one file are laid out. It travels to the workers, so it holds plain values only."""

    @property
    def kind(self) -> str: ...

    @property
    def columns(self) -> Mapping[str, tuple[str, ...]]:
        """The columns of each role."""

    @property
    def notice(self) -> str | None: ...

    def read(self, row: dict[str, Any]) -> Any:
        """The record that `Encoding.encode` takes. Raises `RowError` or `SetAside`."""


Roles = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class ColumnShape:
    """The `Shape` of a task whose rows differ only in the names of their columns."""

    kind: str
    columns: Roles
    reader: Callable[[dict[str, Any], Roles], Any]
    notice: str | None = None

    def read(self, row: dict[str, Any]) -> Any:
        return self.reader(row, self.columns)


@dataclass(frozen=True)
class Encoded:
    """One example, before it is stored."""

    input_ids: Sequence[int]
    labels: Sequence[int]
    label_count: int
    token_type_ids: Sequence[int] | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """Stored for eval and test examples only."""
    prompt_length: int | None = None
    """The tokens that pose the problem, by which repeated prompts are found. Absent: all."""


@dataclass(frozen=True)
class EncodedRow:
    examples: Sequence[Encoded]
    cut: bool = False
    """Whether some of the row was lost to a length limit."""
    notes: Sequence[str] = ()
    """What else was done to it. The user hears of each, with a count of rows."""


class Encoding(ABC):
    known_columns: ClassVar[frozenset[str]]
    """Every name that `shape` looks for, by which a table's header is found."""
    plain_text: ClassVar[Literal["passages", "table", "conll"]] = "table"
    labels_are_tokens: ClassVar[bool] = False
    """Whether the labels are a sequence of their own, which counts towards the example's length."""

    def __init__(self, job: Job, vocabulary: Vocabulary, config: Any) -> None:
        self.job = job
        self.vocabulary = vocabulary
        self.tokenizer = vocabulary.tokenizer
        self.config = config
        self.notices: list[str] = []
        self.max_length = self._max_length()
        self.window_length = self.max_length

    def _max_length(self) -> int:
        config = self.config.get_text_config() if not self.config.is_encoder_decoder else self.config
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        learned = bool(positions) and not getattr(config, "rope_parameters", None)
        if positions and any(family in config.model_type for family in _OFFSET_POSITIONS):
            positions -= config.pad_token_id + 1  # Their positions are numbered from after the padding's.
        stated = self.tokenizer.model_max_length
        limit = min(positions or stated, stated) if self.job.task != "causal-lm" else positions or stated
        asked = self.job.data.max_length
        if asked == "auto":
            return min(limit, _LONGEST_AUTO)
        if learned and positions and asked > positions:
            raise UserError(
                f"data.max_length is {asked}, but {self.job.model.name} has only {positions} positions. "
                f"Set it to {positions} or less."
            )
        if asked > limit:
            self.notices.append(
                f"data.max_length ({asked}) is beyond the {limit} tokens that the model knows."
            )
        if asked < (
            2 if self.job.task == "causal-lm" else self.tokenizer.num_special_tokens_to_add(True) + 2
        ):
            raise UserError(f"data.max_length is {asked}, which leaves no room for text. Raise it.")
        return asked

    def settings(self) -> dict[str, Any]:
        """All that the examples depend on besides the job's `data` section. It is part of the cache's key."""
        return {
            "task": self.job.task,
            "vocabulary": self.vocabulary.fingerprint,
            "max_length": self.max_length,
        }

    @abstractmethod
    def shape(self, columns: Columns) -> Shape:
        """Raises `RowError` if the columns are not this task's."""

    def labels_of(self, record: Any) -> Iterable[str]:
        """The classes or tags in a record, for tasks that have a set of them."""
        return ()

    def label_names(self, seen: Counter[str]) -> list[str]:
        """The model's classes, from those of all the training rows."""
        return []

    def label_name(self, written: str, label_ids: Mapping[str, int]) -> str:
        """The name of a class that a row may give by its number."""
        return written

    def length_limits(self) -> str:
        return f"data.max_length ({self.max_length:,} tokens)"

    @abstractmethod
    def encode(self, record: Any, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        """`scored` rows are for evaluation, and need `details`. Raises `RowError` or `SetAside`."""
