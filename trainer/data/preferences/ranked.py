"""The row format of a prompt with several replies, of which some are preferred to others."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from shardrun.trainer.data.causal_chats import lift_request
from shardrun.trainer.data.causal_detection import detect_format
from shardrun.trainer.data.causal_formats import CausalFormat, whole_numbers
from shardrun.trainer.data.causal_records import Chat, Continuation, Record, Tokens
from shardrun.trainer.data.chat.messages import Message
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.examples import IGNORED
from shardrun.trainer.data.fields import RowFields, column_uses, is_harmless
from shardrun.trainer.data.preferences.layouts import find_layout, is_whole_chat, number_in, take_apart
from shardrun.trainer.data.readers.rows import Row, RowError, SetAside, as_text
from shardrun.trainer.data.row_encoder import Roles
from shardrun.trainer.data.shared_start import shared_length

ROLES = ("messages", "tools", "prompt", "response", "chosen", "rejected")
EQUAL = "the replies are the same"
OTHER_PROMPTS = "the sides differ before the assistant speaks, so they do not answer the same prompt"
# The column under which the causal-lm readers are given each reply.
_REPLY = "completion"
_TURN = "\n\nAssistant:"
_ID_COLUMNS = {"prompt": ("prompt_ids",), "chosen": ("chosen_ids",), "rejected": ("rejected_ids",)}


@dataclass(frozen=True)
class Replies:
    """A prompt's replies, each as the record of a causal-lm row in which only that reply is trained."""

    sides: Sequence[Record]
    scores: Sequence[float]
    """One for each side. The higher is the preferred."""
    margin: float | None = None
    """By how much a reward model should prefer one to another."""
    fields: RowFields = field(default=RowFields({}))


def replying(prompt: list[int], reply: list[int]) -> Tokens:
    """The record of a prompt's and a reply's ids. Raises `SetAside` if none of the reply can be predicted."""
    if not reply or len(prompt + reply) < 2:
        raise SetAside("there is no reply to train on")
    return Tokens(prompt + reply, [IGNORED] * len(prompt) + reply)


def scoring_from(chat: Chat, start: int) -> Chat:
    """The chat with none of the messages before the index `start` trained."""
    prompt = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in chat.messages[:start]]
    return replace(chat, messages=prompt + chat.messages[start:])


def _said(message: Message) -> tuple[Any, ...]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), calls, message.get("reasoning_content")


def _after_shared_start(chats: Sequence[Chat]) -> list[Chat]:
    """Makes the messages that all the chats share their prompt."""
    said = [[_said(message) for message in chat.messages] for chat in chats]
    start = shared_length(*said)
    if all(len(each) == start for each in said):
        raise SetAside(EQUAL)
    if any(len(each) == start or each[start][0] != "assistant" for each in said):
        raise SetAside(OTHER_PROMPTS)
    return [
        scoring_from(replace(chat, messages=chats[0].messages[:start] + chat.messages[start:]), start)
        for chat in chats
    ]


def _continuations(texts: Sequence[str]) -> list[Record]:
    """Cuts texts that each hold the prompt too: at the last turn that they share, or else the last whole word."""
    shared = texts[0][: shared_length(*texts)]
    end = shared.rfind(_TURN) + len(_TURN) if _TURN in shared else max(0, *map(shared.rfind, " \n"))
    if not all(text[end:].strip() for text in texts):
        raise SetAside("there is no reply to train on")
    return [Continuation(text[:end], text[end:]) for text in texts]


@dataclass(frozen=True)
class RankedFormat:
    """The `RowFormat` of a file of preference pairs, or of lists of replies."""

    kind: str
    layout: Roles
    """Where the replies are, as `find_layout` gives it."""
    reply_format: CausalFormat | None
    """How the rest of a row and one reply make a causal-lm row. None if each reply is a text with its prompt."""
    reads_margin: bool = False
    notice: str | None = None

    @property
    def columns(self) -> Roles:
        own = self.reply_format.columns if self.reply_format else {}
        return {role: names for role, names in own.items() if role != "response"} | dict(self.layout)

    def _ids(self, row: dict[str, Any]) -> Replies:
        prompt = whole_numbers(row, "prompt_ids") if "prompt" in self.layout else []
        replies = [whole_numbers(row, name) for name in ("chosen_ids", "rejected_ids")]
        if not prompt:
            shared = max(0, min(shared_length(*replies), *(len(reply) - 1 for reply in replies)))
            prompt, replies = replies[0][:shared], [reply[shared:] for reply in replies]
        return Replies([replying(prompt, reply) for reply in replies], [1, 0])

    def as_written(self, row: dict[str, Any]) -> Replies:
        """Reads every reply, in the row's order, and compares none. Raises `RowError` or `SetAside`."""
        if self.layout.get("chosen") == _ID_COLUMNS["chosen"]:
            return self._ids(row)
        shared, replies, scores, item_keys = take_apart(lift_request(row), self.layout)
        if not replies:
            raise SetAside("there is no reply to train on")
        if self.reply_format is None:
            return Replies(_continuations([as_text(reply, "a reply") for reply in replies]), scores)
        sides, columns, keys = [], dict[str, bool](), dict(item_keys)
        for reply in replies:
            sides.append(self.reply_format.read(side := shared | {_REPLY: reply}))
            found = self.reply_format.fields(side, sides[-1])
            columns |= {name: True for name, used in found.columns.items() if used and name != _REPLY}
            keys |= dict.fromkeys(found.message_keys)
        return Replies(sides, scores, fields=RowFields(columns, keys))

    def read(self, row: dict[str, Any]) -> Replies:
        """Reads the replies from best to worst."""
        found = self.as_written(row)
        if len(set(found.scores)) < 2:
            raise SetAside("no reply is preferred to another")
        order = sorted(range(len(found.sides)), key=lambda index: -found.scores[index])
        sides: Sequence[Record] = [found.sides[index] for index in order]
        if chats := [side for side in sides if isinstance(side, Chat)]:
            sides = _after_shared_start(chats)
        elif all(side == sides[0] for side in sides):
            raise SetAside(EQUAL)
        has_margin = self.reads_margin and row.get("margin") not in (None, "")
        margin = number_in(row["margin"], "the margin") if has_margin else None
        return replace(found, sides=sides, scores=[found.scores[index] for index in order], margin=margin)

    def fields(self, row: dict[str, Any], record: Replies) -> RowFields:
        row = lift_request(row)
        used = {*record.fields.columns, *chain(*self.layout.values()), *["margin"] * self.reads_margin}
        # Data sets often repeat the chosen side as `messages`, for supervised training.
        chosen = [row.get(name) for name in self.layout.get("chosen", ())]
        used.update(name for name, value in row.items() if value in chosen)
        return RowFields(column_uses(row, used), record.fields.message_keys)


def _reply_format(columns: Columns, layout: Roles) -> CausalFormat | None:
    parts = []
    for row in columns.rows:
        try:
            parts.append(take_apart(row, layout))
        except RowError:
            continue  # It is reported with its row's number once the rows are read.
    if not (parts := [part for part in parts if part.replies]):
        return None
    rows = [Row(part.shared | {_REPLY: part.replies[0]}, 0, "row") for part in parts]
    taken = set(chain(*layout.values())) - {name for part in parts for name in part.shared}
    given = {
        role: names for role, names in columns.given.items() if role in ROLES[:3] and names[0] not in taken
    }
    sides = Columns(rows, given | {"response": (_REPLY,)})
    try:
        return detect_format(sides)
    except RowError:
        if any(is_whole_chat(part.replies[0]) for part in parts):
            tools = {"tools": sides.find("tools", ())} if "tools" in given else {}
            return CausalFormat("chat", {"response": (_REPLY,), **tools})
        texts = [part.replies for part in parts if all(isinstance(reply, str) for reply in part.replies)]
        holds_prompt = 2 * sum(" " in each[0][: shared_length(*each)].strip() for each in texts) > len(parts)
        has_others = any(name not in (_REPLY, "margin") and not is_harmless(name) for name in sides.names)
        if given or not texts or (has_others and not holds_prompt):
            raise
        return None


def detect_ranked(columns: Columns, reads_margin: bool = False) -> RankedFormat | None:
    """The format of a file whose rows compare replies, or None if they do not. Raises `RowError`."""
    if any(lift_request(row) is not row for row in columns.rows):
        columns = Columns([Row(lift_request(row), 0, "row") for row in columns.rows], columns.given)
    if {"chosen_ids", "rejected_ids"} <= set(columns.names) and not columns.given:
        present = {role: names for role, names in _ID_COLUMNS.items() if names[0] in columns.names}
        return RankedFormat("pair of token ids", present, None, reads_margin)
    if (layout := find_layout(columns)) is None:
        return None
    reply_format = _reply_format(columns, layout)
    kind = "chats" if reply_format and reply_format.kind == "chat" else "continuations"
    return RankedFormat(
        f"{'pair of' if 'chosen' in layout else 'ranked'} {kind}", layout, reply_format, reads_margin
    )


def detect_supervised(columns: Columns) -> CausalFormat:
    """`detect_format`, with an error that names `objective` for rows that only a preference objective can read."""
    try:
        return detect_format(columns)
    except RowError:
        if detect_ranked(columns):
            raise RowError("these rows compare replies. To learn from that, set objective=dpo") from None
        raise
