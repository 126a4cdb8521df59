"""Encodes chats, continuations, plain text and token ids as examples for a causal language model.

Plain text is cut into windows. Each starts with BOS or the previous window's last token, so every token is trained. A
text file is first cut at blank lines into passages of about three windows, which count as its rows for the hold-out.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.causal.detection import KNOWN_COLUMNS
from shardrun.trainer.data.causal.prompts import prompt_reader
from shardrun.trainer.data.causal.records import Chat, Continuation, Document, Tokens, record_size
from shardrun.trainer.data.causal.templated import TemplatedRows
from shardrun.trainer.data.chat.clock import DATE_ARGUMENT
from shardrun.trainer.data.chat.marked_parts import untrained_spans
from shardrun.trainer.data.chat.messages import Message, read_messages
from shardrun.trainer.data.chat.omissions import omissions
from shardrun.trainer.data.chat.replies import RenderedChat, render_replies
from shardrun.trainer.data.chat.template import ChatTemplate, Turn
from shardrun.trainer.data.chat.tools import read_tools
from shardrun.trainer.data.chat.typed_tokens import MARK
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.preferences.ranked import detect_supervised
from shardrun.trainer.data.readers.rows import RowError, SetAside, listing
from shardrun.trainer.data.row_encoder import TOO_LONG, Encoded, EncodedRow, Piece, RowEncoder, RowFormat
from shardrun.trainer.data.row_sizes import check_sizes, ids_in_pieces
from shardrun.trainer.data.scored_chats import ScoredChat, row_template
from shardrun.trainer.data.shared_start import shared_length
from shardrun.trainer.data.tokenizer import Tokenizer
from shardrun.trainer.util.errors import UserError

_TEXT_WINDOW = 2048
_TYPED_AS_TOKEN = "a message spells out {}, which this tokenizer can only read as the special token"
_SPLIT = "the template rewrites earlier turns, so the chat is split to train each reply in its own context"
_NO_SYSTEM = "the template has no system role, so the system prompt starts the first message"
_ONE_CALL = "the template writes one tool call in a turn, so each call gets a turn of its own"

Span = tuple[int, int]
"""A start and an exclusive end, in characters or in tokens."""


def _untrained(text: str, messages: list[Message], closing: str) -> list[Span]:
    """Returns the character spans of the messages with weight 0, which get no labels even under `train_on: all`."""
    spans, at = [], 0
    for message in messages:
        content = message["content"].strip()
        found = text.find(content, at) if content else -1
        if found >= 0:
            at = found + len(content)
            closed = text.startswith(closing, at)
            if message.get("weight") == 0:
                spans.append((found, at + len(closing) if closed else at))
    return spans


def _masked_parts(text: str, turn: Turn, message: Message) -> list[Span]:
    """The character spans of the parts of a reply that are marked as not to be trained."""
    spans = untrained_spans(text, turn.start, turn.end, message.get("segments", []))
    if spans is None:
        raise SetAside("the template rewrites a reply of which only parts are to be trained")
    return spans


class CausalEncoder(RowEncoder):
    """Encodes rows so that the labels are exactly the tokens that the model must generate."""

    known_columns = KNOWN_COLUMNS
    plain_text = "passages"
    own_keys = ("system", "train_on")

    def __init__(self, job: Job, tokenizer: Tokenizer, config: Any) -> None:
        super().__init__(job, tokenizer, config)
        if job.data.max_length == "auto":
            self.window_length = min(self.max_length, _TEXT_WINDOW)
        eos = self.tokenizer.hf.eos_token_id
        self._eos = [] if eos is None else [eos]
        self._bos = list(tokenizer.leading_ids)
        self._vocabulary_size = max(len(self.tokenizer.hf), config.get_text_config().vocab_size)
        template = tokenizer.template
        if template and (names := template.ignored_arguments(job.model.template_args)):
            self.notices.append(f"model.template_args: the chat template has no variable {listing(names)}.")
        if template and DATE_ARGUMENT not in job.model.template_args and template.writes_date():
            self.notices.append(
                f"The chat template writes today's date. It is given {template.today}, so that the tokens "
                f"are the same on every day. For another date, set model.template_args.{DATE_ARGUMENT}."
            )

    def settings(self) -> dict[str, Any]:
        return {
            **super().settings(),
            "template_args": self.job.model.template_args,
            "details": ["chat"],
            "own_tokens": self.job.model.add_tokens,
            "ids": self._vocabulary_size,
        }

    def row_format(self, columns: Columns) -> RowFormat:
        found = detect_supervised(columns)
        if columns.mask and found.kind in ("chat", "token ids"):
            return replace(found, columns={**found.columns, "mask": (columns.mask.path,)}, mask=columns.mask)
        return found

    def check_size(self, record: Any) -> None:
        check_sizes([record_size(record)], self.max_length)

    def encode(self, record: Any, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        if isinstance(record, Chat):
            record = self._templated.as_continuation(record) or self._templated.without_typed_stops(record)
        if isinstance(record, Chat):
            row = self._chat_with_typed_tokens(record)
            return self._with_scored_chat(row, record) if scored else row
        if isinstance(record, Continuation):
            return self._continuation(self._templated.up_to_stop(record))
        return self._document(record) if isinstance(record, Document) else self._token_ids(record, scored)

    def encode_prompt(
        self,
        prompt: str | Sequence[Any],
        tools: Any = None,
        *,
        raw: bool = False,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Tokenizes a prompt to generate from, exactly as in training. `template_args` are the row's own variables.

        A string is a user's message. With `raw`, or without a chat template, it is text to be continued.
        """
        if isinstance(prompt, str) and (raw or self.tokenizer.template is None):
            return self._with_bos(self.tokenizer.ids(prompt)) or self._eos
        try:
            messages = read_messages(
                [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
            )
            if (text := self._templated.prompt_in(messages)) is not None:
                return self._with_bos(self.tokenizer.ids(text))
            chat = Chat(messages, read_tools(tools), template_args or {})
            return self.tokenizer.chat_prompt_ids(self._template(chat), self._with_system(chat), chat.tools)
        except RowError as error:
            raise UserError(f"The prompt cannot be used: {error}.") from None

    def encode_typed(self, text: Any, second: str | None) -> list[Encoded]:
        return [Encoded(self.encode_prompt(text if second is None else f"{text}\n\n{second}"), [], 0)]

    def input_reader(self, columns: Columns) -> Callable[[dict[str, Any]], list[Encoded]]:
        prompt_in = prompt_reader(self.encode_prompt, columns)
        return lambda row: [Encoded(prompt_in(row), [], 0)]

    def pieces(self, example: Example, label_names: Sequence[str]) -> list[Piece]:
        trained = [False, *(example.labels[1:] != IGNORED).tolist()]
        runs = groupby(range(len(trained)), trained.__getitem__)
        return [Piece(self.decode(example.input_ids[list(places)]), is_on) for is_on, places in runs]

    def _template(self, chat: Chat) -> ChatTemplate:
        if self.tokenizer.template is None:
            raise RowError(
                "this is a chat, and the model has no chat template. Set model.chat_template=chatml"
            )
        return row_template(self.tokenizer.template, chat.template_args)

    @cached_property
    def _templated(self) -> TemplatedRows:
        return TemplatedRows(self.tokenizer)

    @cached_property
    def _added_ids(self) -> frozenset[int]:
        return frozenset(self.tokenizer.hf.added_tokens_decoder)

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def _located(self, text: str, spans: Sequence[Span], cut: bool = False) -> tuple[list[int], list[Span]]:
        """Tokenizes the text, and converts the spans from characters to tokens.

        If a token would cross a span's start, or always with `cut`, the text is split there before it is tokenized.
        """
        if not self.tokenizer.hf.is_fast:
            ids = self.tokenizer.ids(text)

            def shared(at: int) -> int:
                return shared_length(self.tokenizer.ids(text[:at]), ids)

            return ids, [(shared(start), shared(end)) for start, end in spans]
        tokens = self.tokenizer.tokenize(text)
        ids, ends = tokens.ids, [end for _, end in tokens.offsets]

        def is_straddled(start: int) -> bool:
            first = bisect_right(ends, start)
            between = first == len(ids) or (first > 0 and ends[first - 1] == start)
            return not between and ids[first] not in self._added_ids

        straddled = sorted({start for start, _ in spans if start and (cut or is_straddled(start))})
        if straddled:
            # A prompt is tokenized alone when the model generates, so no token may reach across its end.
            cuts = [0, *straddled, len(text)]
            pieces = [(at, self.tokenizer.tokenize(text[at:stop])) for at, stop in pairwise(cuts)]
            apart = [token for _, piece in pieces for token in piece.ids]
            decode = self.tokenizer.hf.backend_tokenizer.decode
            if decode(apart, False) == decode(ids, False):
                ids, ends = apart, [at + end for at, piece in pieces for _, end in piece.offsets]

        def after(end: int) -> int:
            return bisect_right(ends, ends[min(bisect_left(ends, end), len(ends) - 1)])

        return ids, [(bisect_right(ends, start), after(end)) for start, end in spans]

    def _example(
        self,
        ids: list[int],
        trained: Sequence[Span],
        reply: Span,
        reference: str,
        masked: Sequence[Span] = (),
    ) -> Encoded:
        labels = [IGNORED] * len(ids)
        for start, end in trained:
            labels[start:end] = ids[start:end]
        for start, end in masked:
            labels[start:end] = [IGNORED] * len(ids[start:end])
        details = {"prompt_length": reply[0], "reference": reference}
        return Encoded(ids, labels, len(ids) - 1 - labels[1:].count(IGNORED), None, details, reply[0])

    def _with_scored_chat(self, row: EncodedRow, chat: Chat) -> EncodedRow:
        """Adds the chat to the details of the row's last example."""
        *earlier, last = row.examples
        whole = ScoredChat(self._with_system(chat), chat.tools, chat.template_args)
        kept = whole.up_to_reply(self.tokenizer, last.prompt_length if row.cut else None)
        return replace(row, examples=[*earlier, replace(last, details=last.details | {"chat": vars(kept)})])

    def _with_system(self, chat: Chat) -> list[Message]:
        if self.job.data.system and not any(message["role"] == "system" for message in chat.messages):
            return [{"role": "system", "content": self.job.data.system}, *chat.messages]
        return chat.messages

    def _chat_with_typed_tokens(self, chat: Chat) -> EncodedRow:
        """Encodes a chat. A special token that is spelled out in one of its messages stays text where it can."""
        template, typed = self._template(chat), self.tokenizer.typed_tokens
        if not (tokens := typed.find(self._with_system(chat), chat.tools)):
            return self._chat(chat, template)
        notes = [_TYPED_AS_TOKEN.format(token) for token in tokens if not typed.stays_text(token)]
        messages, tools = typed.marked(self._with_system(chat), chat.tools)
        row = self._chat(replace(chat, messages=messages, tools=tools), template)
        return replace(row, notes=[*row.notes, *notes])

    def _chat_example(
        self, rendering: RenderedChat, template: ChatTemplate, whole: list[Message] | None
    ) -> tuple[Encoded | None, bool]:
        """Returns a rendering's example, or None if no reply fits, and whether any reply was cut off.

        Under `train_on: all`, `whole` is the chat's messages, and all of them are trained.
        """
        spans = [(turn.start, turn.end) for turn, _ in rendering.replies]
        # Where a template ends no turn with a token, the model could otherwise never stop.
        stop = self._eos if template.end_of_turn is None else []
        text = rendering.text[: spans[-1][1]] if stop else rendering.text
        masked = [span for turn, message in rendering.replies for span in _masked_parts(text, turn, message)]
        ids, located = self._located(text, spans + masked)
        ranges, masked = located[: len(spans)], located[len(spans) :]
        if stop:
            ids, ranges[-1] = ids + stop, (ranges[-1][0], len(ids) + 1)
        trained = fitting = [span for span in ranges if span[1] <= self.max_length]
        if not fitting:
            return None, True
        if len(ids) > self.max_length:
            ids = ids[: fitting[-1][1]]
        if whole:
            skipped = self._located(text, _untrained(text, whole, template.closing))[1]
            edges = [0, *(at for span in skipped for at in span), len(ids)]
            trained = list(zip(edges[::2], edges[1::2], strict=True))
        turn, message = rendering.replies[len(fitting) - 1]
        written = turn.text[turn.start : turn.end].removesuffix(template.call_closing)
        reference = written if "tool_calls" in message else message["content"]
        example = self._example(ids, trained, fitting[-1], reference.replace(MARK, ""), masked)
        return example, len(fitting) < len(ranges)

    def _chat(self, chat: Chat, template: ChatTemplate) -> EncodedRow:
        given, train_on = self._with_system(chat), self.job.data.train_on
        messages = template.adapted(given, chat.tools)
        renderings = render_replies(
            template,
            messages,
            chat.tools,
            train_on,
            lambda text: len(self.tokenizer.ids(text)) <= self.max_length,
        )
        whole = messages if train_on == "all" else None
        found = [
            self._chat_example(each, template, whole if each is renderings[-1] else None)
            for each in renderings
        ]
        examples = [example for example, _ in found if example]
        if not examples:
            raise SetAside(TOO_LONG if renderings else "there is no reply to train on")
        notes = list(chat.findings.notes)
        if len(renderings) > 1:
            notes.append(_SPLIT)
        if given[0]["role"] == "system" and not template.writes_system:
            notes.append(_NO_SYSTEM)
        if template.splits_calls(given):
            notes.append(_ONE_CALL)
        notes += omissions(template, given, chat.tools, [rendering.text for rendering in renderings])
        if names := template.ignored_arguments(chat.template_args):
            notes.append(f"chat_template_kwargs sets {listing(names, 3)}, which the template does not read")
        turns = [turn for rendering in renderings for turn, _ in rendering.replies]
        notes += [turn.note for turn in turns if turn.note]
        return EncodedRow(examples, any(cut for _, cut in found), list(dict.fromkeys(notes)))

    def _continuation(self, record: Continuation) -> EncodedRow:
        text = record.prompt + record.completion
        plain, [(start, _)] = self._located(text, [(len(record.prompt), len(text))], cut=True)
        ids = self._with_bos(plain)
        start += len(ids) - len(plain)
        ids = ids if ids[-1] in self.tokenizer.stop_ids else ids + self._eos
        if len(ids) > self.max_length:
            raise SetAside(TOO_LONG)
        trained = (0 if self.job.data.train_on == "all" else start, len(ids))
        example = self._example(ids, [trained], (start, len(ids)), record.completion)
        return EncodedRow([example], notes=record.notes)

    def _document(self, record: Document) -> EncodedRow:
        text, eos = record.text, self.tokenizer.hf.eos_token
        if record.ends and eos and text.rstrip().endswith(eos):
            text = text.rstrip()
        ids = self._with_bos(ids_in_pieces(text, self.tokenizer.ids))
        if record.ends and ids[-1:] != self._eos:
            ids = ids + self._eos
        # A window's first token is never predicted, so it is BOS, or else the last of the window before.
        lead = max(1, len(self._bos))
        size = self.window_length - lead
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
            reference = self.tokenizer.hf.decode(labels[start : trained[-1] + 1], skip_special_tokens=True)
            details = {"prompt_length": start, "reference": reference}
        example = Encoded(ids, labels, len(trained), None, details, start)
        return EncodedRow([example], cut=len(ids) < len(record.input_ids))
