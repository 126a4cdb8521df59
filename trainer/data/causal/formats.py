"""The row format of a causal-lm file, which reads each row into a record. Nothing here needs a tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from shardrun.trainer.data.causal.chats import ChatReader, lift_request
from shardrun.trainer.data.causal.preferences import PAIRED, rejected_column, verdict_columns
from shardrun.trainer.data.causal.records import Chat, Continuation, Document, Record, Tokens
from shardrun.trainer.data.chat.findings import Findings
from shardrun.trainer.data.chat.messages import Message, read_messages
from shardrun.trainer.data.fields import Assumption, RowFields, column_uses
from shardrun.trainer.data.masks import Mask
from shardrun.trainer.data.readers.rows import RowError, SetAside, as_text, cell, joined_text, structured
from shardrun.trainer.data.readers.text_files import LAST_PASSAGE

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def is_lone_reply(messages: list[Message]) -> bool:
    """Whether a chat is only a text from the assistant, which is how ms-swift writes a document."""
    return (
        len(messages) == 1 and messages[0]["role"] == "assistant" and set(messages[0]) == {"role", "content"}
    )


def whole_numbers(row: Mapping[str, Any], column: str, length: int | None = None) -> list[int]:
    """Reads a cell that holds a list such as token ids, with `length` entries if given. Raises `RowError`."""
    values = structured(cell(row, column)) or []
    if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
        raise RowError(f"{column} should be a list of whole numbers. Fix it")
    if length is not None and len(values) != length:
        raise RowError(
            f"{column} has {len(values)} entries and input_ids {length}. Give one for each token, unshifted"
        )
    return values


def _all_replies(chat: Chat) -> Assumption | None:
    """Returns the assumption that every reply should be trained, or None if the chat is the chosen side of a pair."""
    if chat.findings.paired:
        return None
    assumption = chat.findings.assumption()
    if chat.findings.marked or chat.findings.untrained:
        return replace(assumption, stated=True, weighted=True)
    texts = tuple(message["content"] for message in chat.messages)
    return replace(assumption, stated=chat.has_verdict, texts=texts)


def _all_tokens(count: int) -> Assumption:
    return Assumption("tokens", count, range(count), [range(count)])


@dataclass(frozen=True)
class CausalFormat:
    """The `RowFormat` of a causal-lm file: which kind of rows it holds, and in which columns."""

    kind: Literal["chat", "continuation", "text", "token ids"]
    columns: Mapping[str, tuple[str, ...]]
    """The columns of each role. The `context` columns are appended to the prompt, in the rows that have them."""
    unseen_context: tuple[str, ...] = ()
    """Context columns that the file's first rows lack, but that later rows may have."""
    notice: str | None = None
    mask: Mask | None = None

    @cached_property
    def _taken(self) -> frozenset[str]:
        return frozenset(name for names in self.columns.values() for name in names)

    def read(self, row: dict[str, Any]) -> Record:
        if self.kind == "chat":
            return self._chat(lift_request(row))
        if self.kind == "continuation":
            return self._continuation(row)
        return self._document(row) if self.kind == "text" else self._tokens(row)

    def fields(self, row: dict[str, Any], record: Record) -> RowFields:
        if isinstance(record, Chat):
            columns = column_uses(lift_request(row), record.used_columns)
            return RowFields(columns, record.findings.keys, _all_replies(record))
        used, findings, assumption = set(self._taken), Findings(), None
        if isinstance(record, Tokens):
            used.update(("labels", "attention_mask", *_MASKS))
            if not any(row.get(name) for name in ("labels", *_MASKS)):
                assumption = _all_tokens(len(whole_numbers(row, "input_ids")))
        elif isinstance(record, Continuation):
            verdicts, rejected = verdict_columns(row, self._taken), rejected_column(row, self._taken)
            used.update((*verdicts, rejected or ""))
            if not rejected:
                assumption = Assumption(
                    "turns", stated=bool(verdicts), texts=(record.prompt, record.completion)
                )
        elif "messages" in self.columns:
            read_messages(row[self.columns["messages"][0]], findings)
        columns = column_uses(row, used)
        columns.pop(LAST_PASSAGE, None)
        return RowFields(columns, findings.keys, assumption)

    def _chat(self, row: dict[str, Any]) -> Chat:
        chat = ChatReader(row, self.columns, self.unseen_context).read()
        if self.mask and (untrained := self.mask.untrained(row, chat.findings.assumption())):
            return ChatReader(row, self.columns, self.unseen_context, untrained).read()
        return chat

    def _document(self, row: dict[str, Any]) -> Document:
        if "messages" in self.columns:
            messages = read_messages(cell(row, self.columns["messages"][0]))
            if not is_lone_reply(messages):
                raise RowError(
                    "the file's first rows are documents, each a lone assistant's message, and this one is not. "
                    "Put chats in a file of their own"
                )
            text = messages[0]["content"]
        else:
            text = joined_text(row, self.columns["text"])
        if not text.strip():
            raise SetAside("the text is empty")
        return Document(text, row.get(LAST_PASSAGE, True))

    def _tokens(self, row: dict[str, Any]) -> Tokens:
        ids = whole_numbers(row, "input_ids")
        labels = ids if row.get("labels") in (None, "") else whole_numbers(row, "labels", len(ids))
        for name in _MASKS:
            if row.get(name):
                mask = whole_numbers(row, name, len(ids))
                labels = [label if trained else -100 for label, trained in zip(labels, mask, strict=True)]
        if self.mask and (untrained := self.mask.untrained(row, _all_tokens(len(ids)))):
            labels = [-100 if at in untrained else label for at, label in enumerate(labels)]
        if row.get("attention_mask"):
            kept = [at for at, real in enumerate(whole_numbers(row, "attention_mask", len(ids))) if real]
            ids, labels = [ids[at] for at in kept], [labels[at] for at in kept]
        if all(label == -100 for label in labels[1:]):
            raise SetAside("no token has a label")
        return Tokens(ids, labels)

    def _continuation(self, row: dict[str, Any]) -> Continuation:
        verdict_columns(row, self._taken)
        completion = "".join(as_text(cell(row, name), repr(name)) for name in self.columns["response"])
        if "prompt" in self.columns:
            prompt = "".join(as_text(cell(row, name), repr(name)) for name in self.columns["prompt"])
        else:
            before, marker, completion = completion.rpartition("\n\nAssistant:")
            prompt = before + marker
        if not completion.strip():
            raise SetAside("there is no reply to train on")
        return Continuation(prompt, completion, (PAIRED,) if rejected_column(row, self._taken) else ())
