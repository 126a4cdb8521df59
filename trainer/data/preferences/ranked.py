"""Reads a prompt with several ranked replies. The messages that all sides share are the prompt, and are not scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from shardrun.trainer.data.causal.chats import lift_request
from shardrun.trainer.data.causal.detection import detect_format, lifted, messages_in
from shardrun.trainer.data.causal.formats import CausalFormat, whole_numbers
from shardrun.trainer.data.causal.records import Chat, Continuation, Record, Tokens
from shardrun.trainer.data.chat.messages import Message, whole_chat_in
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.examples import IGNORED
from shardrun.trainer.data.field_paths import is_within, leaves
from shardrun.trainer.data.fields import RowFields, column_uses, is_harmless
from shardrun.trainer.data.preferences.layouts import (
    Apart,
    find_layout,
    replies_in,
    take_apart,
)
from shardrun.trainer.data.preferences.rankings import (
    NO_PREFERENCE,
    UNSCORED,
    Ranking,
    find_ranking,
    number_in,
)
from shardrun.trainer.data.readers.chat_keys import is_chat
from shardrun.trainer.data.readers.rows import (
    RowError,
    SetAside,
    as_text,
    column_key,
    listing,
    structured,
)
from shardrun.trainer.data.row_encoder import Roles
from shardrun.trainer.data.shared_start import shared_length

ROLES = ("messages", "tools", "prompt", "response", "chosen", "rejected", "score", "winner")
EQUAL = "the replies are the same"
OTHER_PROMPTS = "the sides differ before the assistant speaks, so they do not answer the same prompt"
# The column under which the causal-lm readers are given each reply.
_REPLY = "completion"
_PARTLY_SCORED = "a reply has no score, and is left out"
_TURN = "\n\nAssistant:"
_ID_COLUMNS = {"prompt": ("prompt_ids",), "chosen": ("chosen_ids",), "rejected": ("rejected_ids",)}


@dataclass(frozen=True)
class Replies:
    """A prompt's replies, each as the record of a causal-lm row in which only that reply is trained."""

    sides: Sequence[Record]
    scores: Sequence[float]
    """The score of each side. Higher is better."""
    margin: float | None = None
    """By how much a reward model should prefer one to another."""
    fields: RowFields = field(default=RowFields({}))
    notes: Sequence[str] = ()


def replying(prompt: list[int], reply: list[int]) -> Tokens:
    """Joins a prompt's and a reply's ids into a record. Raises `SetAside` if no token of the reply can be predicted."""
    if not reply or len(prompt + reply) < 2:
        raise SetAside("there is no reply to train on")
    return Tokens(prompt + reply, [IGNORED] * len(prompt) + reply)


def scoring_from(chat: Chat, start: int) -> Chat:
    """Returns the chat with weight 0 on every reply before the index `start`."""
    prompt = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in chat.messages[:start]]
    return replace(chat, messages=prompt + chat.messages[start:])


def _said(message: Message) -> tuple[Any, ...]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["role"], message["content"].strip(), calls, message.get("reasoning_content")


def _after_shared_start(chats: Sequence[Chat]) -> list[Chat]:
    """Leaves the leading messages that all the chats share untrained, so that only what follows is scored."""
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
    """Splits texts that each include the prompt, at the last turn that they share or else at the last shared word."""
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
    """The format that reads one reply with the rest of its row. None if each reply's text includes its prompt."""
    reads_margin: bool = False
    ranking: Ranking = field(default=Ranking())
    notice: str | None = None

    @property
    def columns(self) -> Roles:
        own = self.reply_format.columns if self.reply_format else {}
        prompt = {role: names for role, names in own.items() if role != "response"}
        return {**prompt, **self.layout, **self.ranking.columns}

    def _ids(self, row: dict[str, Any]) -> Replies:
        prompt = whole_numbers(row, "prompt_ids") if "prompt" in self.layout else []
        replies = [whole_numbers(row, name) for name in ("chosen_ids", "rejected_ids")]
        if not prompt:
            shared = max(0, min(shared_length(*replies), *(len(reply) - 1 for reply in replies)))
            prompt, replies = replies[0][:shared], [reply[shared:] for reply in replies]
        return Replies([replying(prompt, reply) for reply in replies], [1, 0])

    def _sides(self, apart: Apart) -> Replies:
        if not apart.replies:
            raise SetAside("there is no reply to train on")
        if self.reply_format is None:
            texts = [as_text(reply, "a reply") for reply in apart.replies]
            return Replies(_continuations(texts), apart.scores)
        sides, columns, keys = [], dict[str, bool](), dict(apart.item_keys)
        for reply in apart.replies:
            sides.append(self.reply_format.read(side := apart.shared | {_REPLY: reply}))
            found = self.reply_format.fields(side, sides[-1])
            columns |= {name: True for name, used in found.columns.items() if used and name != _REPLY}
            keys |= dict.fromkeys(found.message_keys)
        return Replies(sides, apart.scores, fields=RowFields(columns, keys))

    def as_written(self, row: dict[str, Any]) -> Replies:
        """Reads every reply, in the row's order, and compares none. Raises `RowError` or `SetAside`."""
        if self.layout.get("chosen") == _ID_COLUMNS["chosen"]:
            return self._ids(row)
        return self._sides(take_apart(lift_request(row), self.layout))

    def _scored(self, row: dict[str, Any]) -> Replies:
        """Reads the replies that have a score, in the row's order."""
        apart = take_apart(row, self.layout)
        if not apart.replies:
            raise SetAside("there is no reply to train on")
        scores = self.ranking.scores(row, apart.scores, apart.order)
        kept = {at: score for at, score in enumerate(scores.values) if score is not None}
        if not kept:
            raise SetAside(UNSCORED)
        replies = [apart.replies[at] for at in kept]
        found = self._sides(apart._replace(replies=replies, scores=list(kept.values())))
        lists = self.layout.get("replies", ("",))[0]

        def is_score(key: str) -> bool:
            names = (column_key(key), f"{lists}.{column_key(key)}")
            return any(is_within(path, names) for path in scores.paths)

        fields = RowFields(
            {**found.fields.columns, **{name: True for name in row if is_score(name)}},
            dict.fromkeys((key, used or is_score(key)) for key, used in found.fields.message_keys),
            None if scores.paths or apart.is_certain else apart.order,
        )
        notes = [_PARTLY_SCORED] if len(kept) < len(apart.replies) else []
        return replace(found, fields=fields, notes=notes)

    def read(self, row: dict[str, Any]) -> Replies:
        """Reads the replies from best to worst."""
        is_ids = self.layout.get("chosen") == _ID_COLUMNS["chosen"]
        found = self._ids(row) if is_ids else self._scored(lift_request(row))
        if len(set(found.scores)) < 2:
            raise SetAside(NO_PREFERENCE)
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
        used = {*record.fields.columns, *chain(*self.layout.values())}
        if self.reads_margin:
            used.add("margin")
        # Data sets often repeat the chosen side as `messages`, for supervised training.
        chosen = [row.get(name) for name in self.layout.get("chosen", ())]
        used.update(name for name, value in row.items() if value in chosen)
        return record.fields._replace(columns=column_uses(row, used))


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) and not is_chat(value)


def _prompt_error(columns: Columns, sides: Columns) -> RowError:
    """Makes the error for rows with no known prompt column. It suggests the column with the most text."""

    def size(name: str) -> int:
        values = (value for row in sides.rows for _, value in leaves(row.get(name), ""))
        return sum(len(value) for value in values if isinstance(value, str))

    sizes = {name: size(name) for name in sides.names if name != _REPLY and not is_harmless(name)}
    likeliest = max(sizes, key=sizes.__getitem__, default="")
    advice = (
        f"Name it, as in data.columns.prompt={likeliest}"
        if sizes.get(likeliest) and not any(_is_object(row.get(likeliest)) for row in sides.rows)
        else "Add one named `prompt`, with its text or its messages"
    )
    return RowError(f"the column for the prompt is missing: the file has {listing(columns.names)}. {advice}")


def _first_parts(columns: Columns, layout: Roles) -> list[Apart]:
    parts = []
    for row in columns.rows:
        try:
            parts.append(take_apart(row, layout))
        except RowError:
            continue  # It is reported with its row's number once the rows are read.
    return [part for part in parts if part.replies]


def _reply_format(columns: Columns, layout: Roles, parts: Sequence[Apart]) -> CausalFormat | None:
    if not parts:
        return None
    rows = [part.shared | {_REPLY: part.replies[0]} for part in parts]
    taken = set(chain(*layout.values())) - {name for part in parts for name in part.shared}
    given = {
        role: names for role, names in columns.given.items() if role in ROLES[:3] and names[0] not in taken
    }
    sides = Columns(rows, given | {"response": (_REPLY,)})
    try:
        return detect_format(sides)
    except RowError:
        if any(whole_chat_in(part.replies[0]) for part in parts):
            tools = {"tools": sides.find("tools", ())} if "tools" in given else {}
            return CausalFormat("chat", {"response": (_REPLY,), **tools})
        chats = [
            name for name in sides.names if name != _REPLY and is_chat(structured(sides.rows[0].get(name)))
        ]
        if len(chats) == 1 and not {"messages", "prompt"} & set(given):
            return detect_format(Columns(rows, sides.given | {"messages": (chats[0],)}))
        texts = [part.replies for part in parts if all(isinstance(reply, str) for reply in part.replies)]
        holds_prompt = 2 * sum(" " in each[0][: shared_length(*each)].strip() for each in texts) > len(parts)
        has_others = any(name not in (_REPLY, "margin") and not is_harmless(name) for name in sides.names)
        for role in given:
            columns.find(role, ())  # Raises for a name that the file lacks.
        if given or not texts or (has_others and not holds_prompt):
            raise _prompt_error(columns, sides) from None
        return None


def detect_ranked(
    columns: Columns, reads_margin: bool = False, rivals_in_columns: bool = False
) -> RankedFormat | None:
    """Returns the format of a file whose rows compare replies, or None if they do not. Raises `RowError`.

    Several columns in the role `response` are rival replies if the job ranks them, or with `rivals_in_columns`.
    """
    columns = lifted(columns)
    if {"chosen_ids", "rejected_ids"} <= set(columns.names) and not columns.given:
        present = {role: names for role, names in _ID_COLUMNS.items() if names[0] in columns.names}
        return RankedFormat("pair of token ids", present, None, reads_margin)
    is_ranked = "score" in columns.given or "winner" in columns.given
    if (layout := find_layout(columns, rivals_in_columns or is_ranked)) is None:
        return None
    parts = _first_parts(columns, layout)
    reply_format = _reply_format(columns, layout, parts)
    ranking = find_ranking(columns, layout, max((len(part.replies) for part in parts), default=0))
    kind = "chats" if reply_format and reply_format.kind == "chat" else "continuations"
    return RankedFormat(
        f"{'pair of' if 'chosen' in layout else 'ranked'} {kind}", layout, reply_format, reads_margin, ranking
    )


def _would_misread(found: CausalFormat, columns: Columns) -> bool:
    """Whether a supervised format takes a list of rival replies for one reply or for a chat, or overlooks it."""
    for row in columns.rows:
        replies = [row.get(name) for name in found.columns.get("response", ())]
        if len(replies) == 1 and len(replies_in(replies[0])) > 1:
            return True
    if found.kind != "chat" or "response" in found.columns:
        return False
    chats = [messages_in(row.get(name)) or [] for row in columns.rows for name in found.columns["messages"]]
    roles = {message["role"] for chat in chats for message in chat}
    if {"user", "assistant"} <= roles:
        return False
    return "replies" in (find_layout(columns.without(*ROLES), False) or ())


def detect_supervised(columns: Columns) -> CausalFormat:
    """Calls `detect_format`, but suggests `objective=dpo` for rows that only a preference objective can read."""
    compared = RowError("these rows compare replies. To learn from that, set objective=dpo")
    try:
        found = detect_format(columns)
    except RowError:
        if detect_ranked(columns):
            raise compared from None
        raise
    if _would_misread(found, lifted(columns)) and detect_ranked(columns):
        raise compared
    return found
