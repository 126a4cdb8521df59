"""Chats, continuations, plain text and token ids as examples for a causal language model."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, Any

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.causal_shapes import (
    KNOWN_COLUMNS,
    CausalShape,
    Chat,
    Continuation,
    Document,
    Tokens,
    detect_shape,
    is_trained_reply,
)
from shardrun.trainer.data.chat_template import Turn, reasoning_of
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.encoding import TOO_LONG, Encoded, EncodedRow, Encoding
from shardrun.trainer.data.examples import IGNORED
from shardrun.trainer.data.messages import Message, read_messages, read_tools
from shardrun.trainer.data.rows import RowError, SetAside

if TYPE_CHECKING:
    from shardrun.trainer.model.vocabulary import Vocabulary

_TEXT_WINDOW = 2048
_SPLIT = "the template rewrites earlier turns, so the chat is split to train each reply in its own context"
_NO_SYSTEM = "the template has no system role, so the system prompt starts the first message"

Span = tuple[int, int]


@dataclass
class _Thread:
    """A text, and the replies that are generated in exactly that context."""

    text: str
    replies: list[tuple[Turn, Message]] = field(default_factory=list)


class CausalEncoding(Encoding):
    known_columns = KNOWN_COLUMNS
    plain_text = "passages"

    def __init__(self, job: Job, vocabulary: Vocabulary, config: Any) -> None:
        super().__init__(job, vocabulary, config)
        if job.data.max_length == "auto":
            self.window_length = min(self.max_length, _TEXT_WINDOW)
        eos = self.tokenizer.eos_token_id
        self._eos = [] if eos is None else [eos]
        self._bos = list(vocabulary.leading_ids)
        self._vocabulary_size = max(len(self.tokenizer), config.get_text_config().vocab_size)

    def settings(self) -> dict[str, Any]:
        return {
            **super().settings(),
            "template_args": self.job.model.template_args,
            "ids": self._vocabulary_size,
        }

    def shape(self, columns: Columns) -> CausalShape:
        return detect_shape(columns)

    def encode(self, record: Any, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        if isinstance(record, Chat):
            return self._chat(record)
        if isinstance(record, Continuation):
            return self._continuation(record)
        return self._document(record) if isinstance(record, Document) else self._token_ids(record, scored)

    def encode_prompt(
        self, prompt: str | Sequence[Any], tools: Any = None, *, raw: bool = False
    ) -> list[int]:
        """The tokens to generate from, as in training. Text is a user's message, unless `raw` or there is no
        chat template: then the model continues it."""
        if isinstance(prompt, str) and (raw or self.vocabulary.template is None):
            return self._with_bos(self._ids(prompt)) or self._eos
        try:
            messages = read_messages(
                [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
            )
            chat = Chat(messages, read_tools(tools))
            return self._ids(self._template.prompt(self._adapted(chat), chat.tools))
        except RowError as error:
            raise UserError(f"The prompt cannot be used: {error}.") from None

    @property
    def _template(self) -> Any:
        if self.vocabulary.template is None:
            raise RowError(
                "this is a chat, and the model has no chat template. Set model.chat_template=chatml"
            )
        return self.vocabulary.template

    @cached_property
    def _backend(self) -> Any:
        """The Rust tokenizer itself, which is several times faster on one text. None if there is none."""
        return self.tokenizer.backend_tokenizer if self.tokenizer.is_fast else None

    @cached_property
    def _added_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.added_tokens_decoder)

    def _tokenize(self, text: str) -> Any:
        # Any call of the tokenizer may leave its truncation or padding switched on.
        self._backend.no_truncation()
        self._backend.no_padding()
        return self._backend.encode(text, add_special_tokens=False)

    def _ids(self, text: str) -> list[int]:
        return (
            self._tokenize(text).ids
            if self._backend
            else self.tokenizer.encode(text, add_special_tokens=False)
        )

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def _located(self, text: str, spans: Sequence[Span], cut: bool = False) -> tuple[list[int], list[Span]]:
        """The text's tokens, and the spans as ranges of them. With `cut`, each span is tokenized afresh."""
        if self._backend is None:
            ids = self._ids(text)

            def shared(at: int) -> int:
                pairs = zip(self._ids(text[:at]), ids, strict=False)
                return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

            return ids, [(shared(start), shared(end)) for start, end in spans]
        tokens = self._tokenize(text)
        ids, ends = tokens.ids, [end for _, end in tokens.offsets]

        def is_straddled(start: int) -> bool:
            first = bisect_right(ends, start)
            between = first == len(ids) or (first > 0 and ends[first - 1] == start)
            return not between and ids[first] not in self._added_ids

        straddled = [start for start, _ in spans if start and (cut or is_straddled(start))]
        if straddled:
            # A prompt is tokenized alone when the model generates, so no token may reach across its end.
            cuts = [0, *straddled, len(text)]
            pieces = [(at, self._tokenize(text[at:stop])) for at, stop in pairwise(cuts)]
            apart = [token for _, piece in pieces for token in piece.ids]
            if self._backend.decode(apart, False) == self._backend.decode(ids, False):
                ids, ends = apart, [at + end for at, piece in pieces for _, end in piece.offsets]

        def after(end: int) -> int:
            return bisect_right(ends, ends[min(bisect_left(ends, end), len(ends) - 1)])

        return ids, [(bisect_right(ends, start), after(end)) for start, end in spans]

    def _example(self, ids: list[int], trained: Sequence[Span], reply: Span, reference: str) -> Encoded:
        labels = [IGNORED] * len(ids)
        for start, end in trained:
            labels[start:end] = ids[start:end]
        details = {"prompt_length": reply[0], "reference": reference}
        return Encoded(ids, labels, len(ids) - 1 - labels[1:].count(IGNORED), None, details, reply[0])

    def _adapted(self, chat: Chat) -> list[Message]:
        messages = chat.messages
        if self.job.data.system and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": self.job.data.system}, *messages]
        return self._template.adapted(messages, chat.tools)

    def _threads(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[_Thread]:
        """As few texts as hold each trained reply once. Most templates need only one."""
        train_on = self.job.data.train_on
        indexes = [index for index, message in enumerate(messages) if index and is_trained_reply(message)]
        threads: list[_Thread] = []
        for index in reversed(indexes[-1:] if train_on == "last" else indexes):
            try:
                turn, written = self._template.turn(messages[: index + 1], tools)
            except RowError:
                # Some templates write nothing before a user has spoken, so a greeting stays context.
                if threads and all(message["role"] != "user" for message in messages[:index]):
                    continue
                raise
            if not threads and index + 1 < len(messages) and turn.text == written:
                threads.append(_Thread(self._template.render(messages, tools)))
            needed = turn.text[: turn.end]
            thread = next((thread for thread in threads if thread.text.startswith(needed)), None)
            if thread is None:
                if (
                    train_on == "all"
                    and any(t.replies for t in threads)
                    and not reasoning_of(messages[index])
                ):
                    continue
                threads.append(thread := _Thread(turn.text))
            thread.replies.insert(0, (turn, messages[index]))
        return [thread for thread in reversed(threads) if thread.replies]

    def _untrained(self, text: str, messages: list[Message]) -> list[Span]:
        """Where the messages of weight 0 are, for `train_on: all`."""
        spans, at = [], 0
        for message in messages:
            content = message["content"].strip()
            found = text.find(content, at) if content else -1
            if found >= 0:
                at = found + len(content)
                closed = text.startswith(self._template.closing, at)
                if message.get("weight") == 0:
                    spans.append((found, at + len(self._template.closing) * closed))
        return spans

    def _chat(self, chat: Chat) -> EncodedRow:
        messages = self._adapted(chat)
        threads = self._threads(messages, chat.tools)
        examples, cut = [], False
        for thread in threads:
            whole = self.job.data.train_on == "all" and thread is threads[-1]
            spans = [(turn.start, turn.end) for turn, _ in thread.replies]
            # Where a template ends no turn with a token, the model could otherwise never stop.
            stop = self._eos if self._template.end_of_turn is None else []
            text = thread.text[: spans[-1][1]] if stop else thread.text
            skipped = self._untrained(text, messages) if whole else []
            ids, ranges = self._located(text, spans)
            if stop:
                ids, ranges[-1] = ids + stop, (ranges[-1][0], len(ids) + 1)
            fitting = [span for span in ranges if span[1] <= self.max_length]
            cut |= len(fitting) < len(ranges)
            if not fitting:
                continue
            if len(ids) > self.max_length:
                ids = ids[: fitting[-1][1]]
            trained = fitting
            if whole:
                edges = [0, *(at for span in self._located(text, skipped)[1] for at in span), len(ids)]
                trained = list(zip(edges[::2], edges[1::2], strict=True))
            turn, message = thread.replies[len(fitting) - 1]
            written = turn.text[turn.start : turn.end].removesuffix(self._template.closing)
            reference = written if "tool_calls" in message else message["content"]
            examples.append(self._example(ids, trained, fitting[-1], reference))
        if not examples:
            raise SetAside(TOO_LONG if threads else "there is no reply to train on")
        has_system = self.job.data.system or chat.messages[0]["role"] == "system"
        notes = [_SPLIT] * (len(threads) > 1) + [_NO_SYSTEM] * bool(
            has_system and not self._template.writes_system
        )
        return EncodedRow(examples, cut, [*chat.notes, *notes])

    def _continuation(self, record: Continuation) -> EncodedRow:
        text = record.prompt + record.completion
        plain, [(start, _)] = self._located(text, [(len(record.prompt), len(text))], cut=True)
        ids = self._with_bos(plain)
        start += len(ids) - len(plain)
        ids = ids if ids[-1:] == self._eos else ids + self._eos
        if len(ids) > self.max_length:
            raise SetAside(TOO_LONG)
        trained = (0 if self.job.data.train_on == "all" else start, len(ids))
        example = self._example(ids, [trained], (start, len(ids)), record.completion)
        return EncodedRow([example], notes=record.notes)

    def _document(self, record: Document) -> EncodedRow:
        ids = self._with_bos(self._ids(record.text))
        if record.ends and ids[-1:] != self._eos:
            ids = ids + self._eos
        # A window's first token is never predicted, so it is BOS, or else the last of the window before.
        lead, size = max(1, len(self._bos)), self.window_length - max(1, len(self._bos))
        windows = [
            (self._bos or ids[at - 1 : at]) + ids[at : at + size] for at in range(lead, len(ids), size)
        ]
        if not windows:
            raise SetAside("the text is a single token")
        return EncodedRow([Encoded(window, window, len(window) - 1) for window in windows])

    def _token_ids(self, record: Tokens, scored: bool) -> EncodedRow:
        used = record.input_ids + [label for label in record.labels if label != IGNORED]
        if min(used) < 0 or max(used) >= self._vocabulary_size:
            wrong = min(used) if min(used) < 0 else max(used)
            raise RowError(
                f"token id {wrong} is outside the model's {self._vocabulary_size} tokens. "
                "Tokenize with this model's tokenizer, and write -100 for an untrained label"
            )
        ids, labels = record.input_ids[: self.max_length], record.labels[: self.max_length]
        trained = [at for at, label in enumerate(labels) if at and label != IGNORED]
        if not trained:
            raise SetAside(TOO_LONG)
        start = next((at + 1 for at in range(trained[-1], -1, -1) if labels[at] == IGNORED), None)
        details = {}
        if start and scored:
            reference = self.tokenizer.decode(labels[start : trained[-1] + 1], skip_special_tokens=True)
            details = {"prompt_length": start, "reference": reference}
        example = Encoded(ids, labels, len(trained), None, details, start)
        return EncodedRow([example], cut=len(ids) < len(record.input_ids))
