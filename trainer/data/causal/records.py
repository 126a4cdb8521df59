"""The records that causal-lm rows are read into, one type for each kind of row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardrun.trainer.data.chat.findings import Findings
from shardrun.trainer.data.chat.messages import Message
from shardrun.trainer.data.chat.tools import Tool
from shardrun.trainer.data.row_sizes import characters


@dataclass(frozen=True)
class Chat:
    """A row that is a conversation."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    template_args: Mapping[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template."""
    findings: Findings = field(default_factory=Findings)
    used_columns: frozenset[str] = frozenset()
    """The columns whose values the chat holds."""
    has_verdict: bool = False
    """Whether a column such as `label` marks the row's reply as good."""


@dataclass(frozen=True)
class Continuation:
    """A row whose completion directly continues its prompt, with no chat template."""

    prompt: str
    completion: str
    notes: tuple[str, ...] = ()
    """Messages for the user about how the row was changed."""


@dataclass(frozen=True)
class Document:
    """A row of plain text, all of which is trained."""

    text: str
    ends: bool
    """Whether the document ends here, and so gets an EOS token. False for a file's earlier passages."""


@dataclass(frozen=True)
class Tokens:
    """A row that is already tokenized, with one unshifted label for each token."""

    input_ids: list[int]
    labels: list[int]


Record = Chat | Continuation | Document | Tokens


def record_size(record: Record) -> int:
    """Returns how many characters must be tokenized at once. That is 0 for a document, which is tokenized in pieces."""
    if isinstance(record, Chat):
        return characters([record.messages, record.tools])
    return len(record.prompt) + len(record.completion) if isinstance(record, Continuation) else 0
