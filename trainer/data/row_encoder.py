"""The interface between data preparation and a task: its row formats, and how a row becomes examples."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, NamedTuple, Protocol

from shardrun.trainer.config.data import Source
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.columns import Columns, source_reading
from shardrun.trainer.data.examples import Example, Group, Split
from shardrun.trainer.data.fields import Assumption, RowFields, column_uses
from shardrun.trainer.data.readers.rows import PlainText, Reading
from shardrun.trainer.data.row_sizes import characters, check_sizes
from shardrun.trainer.data.tokenizer import Tokenizer
from shardrun.trainer.util.errors import UserError

ENCODER_VERSION = 4
"""Part of every cache key. Raise it, and add to `migrations.CORRECTIONS`, if a file's examples change."""
FIRST_ROWS = 100
"""How many rows of a file decide its row format."""
TOO_LONG = "no label is left within data.max_length"
_LONGEST_AUTO = 8192
_OFFSET_POSITIONS = ("roberta", "camembert", "mpnet", "longformer")


class RowFormat(Protocol):
    """How the rows of one file are laid out. It is pickled for the workers, so it holds plain values only."""

    @property
    def kind(self) -> str:
        """The format's name, as the user is shown it."""

    @property
    def columns(self) -> Mapping[str, tuple[str, ...]]:
        """The columns of each role."""

    @property
    def notice(self) -> str | None:
        """A message for the user about how the file is read, if one is needed."""

    def read(self, row: dict[str, Any]) -> Any:
        """Reads a row into the record that `RowEncoder.encode` takes. Raises `RowError` or `SetAside`."""

    def fields(self, row: dict[str, Any], record: Any) -> RowFields:
        """Tells which of the row's fields `read` used for its record. The user is told of the others."""


Roles = Mapping[str, tuple[str, ...]]
"""The column names of each role, such as `text` or `label`."""


@dataclass(frozen=True)
class ColumnFormat:
    """The `RowFormat` of a task whose rows differ only in the names of their columns."""

    kind: str
    columns: Roles
    reader: Callable[[dict[str, Any], Roles], Any]
    notice: str | None = None
    optional_columns: tuple[str, ...] = ()
    """The columns without a role that `reader` uses where a row has them."""
    assumption: Assumption | None = None
    """What `reader` assumes about every row."""

    def read(self, row: dict[str, Any]) -> Any:
        return self.reader(row, self.columns)

    def fields(self, row: dict[str, Any], record: Any) -> RowFields:
        used = {*chain(*self.columns.values()), *self.optional_columns}
        return RowFields(column_uses(row, used), assumption=self.assumption)


@dataclass(frozen=True)
class Encoded:
    """One example before it is stored. Its token fields are as in `examples.Example`."""

    input_ids: Sequence[int]
    labels: Sequence[int]
    label_count: int
    """How many of its labels count in the loss."""
    token_type_ids: Sequence[int] | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """What scoring needs besides the tokens, such as references. It is stored for eval and test examples only."""
    prompt_length: int | None = None
    """The prompt's length in tokens, for finding duplicate prompts. None means the whole example."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """For a group's first example: the JSON values that the loss needs, such as a verdict. They are always stored."""


@dataclass(frozen=True)
class EncodedRow:
    """The examples that one row gives."""

    examples: Sequence[Encoded]
    cut: bool = False
    """Whether some of the row was lost to a length limit."""
    notes: Sequence[str] = ()
    """Any other changes made to the row. Each is reported to the user with a count of rows."""
    one_group: bool = False
    """Whether the examples form one group, as a preference pair's do. Otherwise each is sampled on its own."""


class Piece(NamedTuple):
    """A part of an example's text, as `shardrun data` shows it."""

    text: str
    trained: bool = False


class RowEncoder(ABC):
    """Turns a task's rows into groups of examples, and examples back into text.

    A file's first rows decide its `row_format`. That reads each row into a record, of any type that the
    encoder likes, and `encode` tokenizes the record. Both run in forked workers, so they must keep no state.
    An encoder needs only the tokenizer and the model's config: no weights, device or collective.
    """

    known_columns: ClassVar[frozenset[str]]
    """Every column name that `row_format` looks for. The readers find a table's header by them."""
    plain_text: ClassVar[PlainText] = "table"
    """How a `.txt` file is read for this task."""
    own_keys: ClassVar[tuple[str, ...]] = ()
    """The task-specific `data` keys that this encoder reads. A job that sets any other such key is refused."""
    keeps_rows: ClassVar[bool] = False
    """Whether each group's `columns` hold its whole `row`, as it is written."""
    run_has_begun: bool = False
    """Whether a run has already trained on the job's rows, so that the `doubts` about them do not stop it."""

    def __init__(self, job: Job, tokenizer: Tokenizer, config: Any) -> None:
        self.job = job
        self.tokenizer = tokenizer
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
        stated = self.tokenizer.hf.model_max_length
        limit = positions or stated if self.job.traits.causal else min(positions or stated, stated)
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
        if asked < (2 if self.job.traits.causal else self.tokenizer.hf.num_special_tokens_to_add(True) + 2):
            raise UserError(f"data.max_length is {asked}, which leaves no room for text. Raise it.")
        return asked

    def settings(self) -> dict[str, Any]:
        """Everything that the examples depend on besides the job's `data` section. It is part of the cache key."""
        return {
            "task": self.job.task,
            "vocabulary": self.tokenizer.fingerprint,
            "max_length": self.max_length,
        }

    def reading(self, source: Source) -> Reading:
        return source_reading(self.job, source, self.known_columns, self.plain_text)

    @abstractmethod
    def row_format(self, columns: Columns) -> RowFormat:
        """Detects a file's row format from its first rows. Raises `RowError` if its columns do not suit the task."""

    def check_columns(self, columns: Columns) -> None:  # noqa: B027 (most tasks have nothing to check)
        """Raises `RowError` if `row_format` could read a file with these first rows, but would misread it."""

    def check_row(self, row: dict[str, Any], row_format: RowFormat) -> None:  # noqa: B027
        """Raises `RowError` for a row that is too costly to read, such as one with thousands of replies."""

    def check_size(self, record: Any) -> None:
        """Raises `RowError` for a record that would take too much time or memory to tokenize."""
        check_sizes([characters(record)], self.max_length)

    def labels_of(self, record: Any) -> Iterable[str]:
        """The classes or tags in a record, for tasks that have a set of them."""
        return ()

    def label_names(self, seen: Counter[str]) -> list[str]:
        """The model's classes in the order of their ids, from the counts of `labels_of` over the training rows."""
        return []

    def label_notices(self, names: Sequence[str]) -> list[str]:
        """Returns any warnings for the user about the classes."""
        return []

    def label_name(self, written: str, label_ids: Mapping[str, int]) -> str:
        """The class that a row's label means. A row may give it by its number, or in another letter case."""
        return written

    def length_limits(self) -> str:
        """Names the length limits that rows are cut to, for messages."""
        return f"data.max_length ({self.max_length:,} tokens)"

    @abstractmethod
    def encode(self, record: Any, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        """Tokenizes a record. `scored` rows are for evaluation and need `details`. Raises `RowError` or `SetAside`."""

    @abstractmethod
    def encode_typed(self, text: Any, second: str | None) -> list[Encoded]:
        """Encodes the text given to `shardrun predict`, and its `--context` as `second`, as unlabelled examples."""

    @abstractmethod
    def input_reader(self, columns: Columns) -> Callable[[dict[str, Any]], list[Encoded]]:
        """Returns a function that encodes a row as unlabelled examples. The row need not hold the answer."""

    @abstractmethod
    def pieces(self, example: Example, label_names: Sequence[str]) -> list[Piece]:
        """Decodes the example into pieces of text, with those that are trained marked."""

    def example_names(self, group: Group) -> Sequence[str]:
        """What `shardrun data` calls each of a group's examples, such as `chosen`."""
        return [""] * len(group.examples)

    def split_notices(self, train: Split) -> list[str]:
        """Returns any warnings for the user about the training examples as a whole."""
        return []

    def shown_labels(self, example: Example) -> list[Any]:
        """The example's labels, as `shardrun data --json` prints them."""
        return example.labels.tolist()

    def decode(self, ids: Iterable[int]) -> str:
        return self.tokenizer.hf.decode(list(map(int, ids)), clean_up_tokenization_spaces=False)
