"""Finds where a file's rows keep the replies that they compare, and takes such a row apart."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardrun.trainer.data.chat.messages import read_messages
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.readers.chat_keys import is_chat
from shardrun.trainer.data.readers.rows import RowError, cell, keyed, listing, structured
from shardrun.trainer.data.row_encoder import Roles

_CHOSEN = (
    "chosen", "chosen_response", "response_chosen", "chosen_messages", "preferred_output", "preferred",
    "accepted",
)  # fmt: skip
_REJECTED = (
    "rejected", "rejected_response", "response_rejected", "rejected_messages", "non_preferred_output",
    "dispreferred",
)  # fmt: skip
# ms-swift adds a rejected reply to a supervised row, whose own reply is then the chosen one.
_OWN_REPLIES = ("response", "output", "completion", "answer")
_CHATS = ("messages", "conversations", "conversation")
_LISTS = ("responses", "replies", "completions", "answers", "outputs", "generations", "ranked", *_OWN_REPLIES)
_SCORE_LISTS = ("scores", "ratings", "rewards", "ranks", "ranking", "rankings")
_SCORE_KEYS = ("score", "overall_score", "rating", "reward", "rank")
_REPLY_KEYS = ("completion", "response", "answer", "output", "reply", "text", "content")
KNOWN_COLUMNS = frozenset((*_CHOSEN, *_REJECTED, *_LISTS, "prompt_ids", "chosen_ids", "rejected_ids"))


class Apart(NamedTuple):
    """A row's replies, and the rest of it."""

    shared: dict[str, Any]
    """The other columns, among which is the prompt unless each reply is a whole chat."""
    replies: list[Any]
    """As they are written, and in that order: each a text, a message or a list of messages."""
    scores: list[float]
    """One for each reply. The higher is the preferred."""
    item_keys: Mapping[tuple[str, bool], None] = {}
    """The keys of the objects that hold a reply with its score, each with whether it was used."""


def is_whole_chat(reply: Any) -> bool:
    """Whether a reply is written with the conversation before it."""
    try:
        messages = read_messages(reply) if is_chat(structured(reply)) else []
    except RowError:
        return False  # It is reported with its row's number once the rows are read.
    return any(message["role"] == "user" for message in messages[:2])


def _is_reply_list(value: Any) -> bool:
    """Whether a cell holds several replies, and not one that is made of several messages or content parts."""
    if not isinstance(value, list) or len(value) < 2:
        return False
    objects = [keyed(item) for item in value if isinstance(item, dict)]
    if is_chat(value):
        return all(str(item.get("role") or item.get("from")) in ("assistant", "gpt") for item in objects)
    return not any("type" in item for item in objects) and isinstance(value[0], str | list | dict)


def _candidates(chat: Any) -> list[Any]:
    """The replies that the last message of a Bedrock chat offers."""
    last = chat[-1] if isinstance(chat, list) and chat else None
    found = keyed(last).get("candidates") if isinstance(last, dict) else None
    return found if isinstance(found, list) else []


def find_layout(columns: Columns) -> Roles | None:
    """The columns that hold the replies, by role, or None if these rows compare none. Raises `RowError`."""
    if "chosen" in columns.given:
        columns.require("rejected", _REJECTED)
    if rejected := columns.find("rejected", _REJECTED):
        own = columns.find("response", _OWN_REPLIES) or columns.find("messages", _CHATS)
        chosen = columns.find("chosen", _CHOSEN) or own or columns.require("chosen", _CHOSEN)
        return {"chosen": chosen, "rejected": rejected}
    for name in columns.given.get("response", _LISTS)[: 1 if "response" in columns.given else None]:
        if any(_is_reply_list(structured(row.get(name))) for row in columns.rows):
            scores = next(((name,) for name in _SCORE_LISTS if name in columns.names), None)
            return {"replies": (name,), **({"scores": scores} if scores else {})}
    if any(_candidates(structured(row.get("messages"))) for row in columns.rows):
        return {"candidates": ("messages",)}
    return None


def number_in(value: Any, what: str) -> float:
    """Reads a finite number, which a table holds as text. Raises `RowError`."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise RowError(f"{what} should be a number such as 0.5, not {value!r:.40}. Fix it")
    return number


def _score(value: Any, name: str) -> float:
    return number_in(value, f"a reply's {name!r}") * (-1 if name.startswith("rank") else 1)


def _listed(shared: dict[str, Any], row: Mapping[str, Any], layout: Roles) -> Apart:
    (name,), (score_list,) = layout["replies"], layout.get("scores", ("",))
    items = structured(cell(row, name)) or []
    if not isinstance(items, list):
        raise RowError(f"{name!r} should be a list of replies, the best first. Fix it")
    replies, scores, keys = [], [], dict[tuple[str, bool], None]()
    for item in items:
        if isinstance(item, dict):
            values = keyed(item)
            score_key = next((key for key in _SCORE_KEYS if values.get(key) is not None), "")
            scores += [_score(values.pop(score_key), score_key)] if score_key else []
            if is_chat(values):
                item = values
            elif reply_key := next((key for key in _REPLY_KEYS if key in values), None):
                keys |= {(f"{name}.{key}", key == reply_key): None for key in values}
                item = values[reply_key]
            else:
                raise RowError(f"an item of {name!r} has {listing(item)}, and no `response`. Add it")
        replies.append(item)
    if score_list and not scores:
        written = structured(cell(row, score_list))
        scores = [
            _score(value, score_list) for value in (written if isinstance(written, list) else [written])
        ]
    if (scores or score_list) and len(scores) != len(replies):
        raise RowError(f"{name!r} has {len(replies)} replies and {len(scores)} scores. Give one for each")
    return Apart(shared, replies, scores or [-float(place) for place in range(len(replies))], keys)


def _offered(shared: dict[str, Any], chat: Any) -> Apart:
    candidates = [keyed(each) for each in _candidates(chat) if isinstance(each, dict)]
    if not candidates:
        raise RowError("the last message has no `candidates`, as the first rows' have. Add them")
    replies = [[{"role": "assistant", "content": each.get("content")}] for each in candidates]
    scores = [float(str(each.get("preferencelabel")).strip().lower() == "preferred") for each in candidates]
    return Apart(shared | {"messages": chat[:-1]}, replies, scores)


def _last_reply(chat: Any) -> tuple[list[Any], Any] | None:
    """Splits a chat that ends with a reply into the messages before it, and the reply."""
    messages = read_messages(chat)
    if not messages or messages[-1]["role"] != "assistant":
        return None
    written = chat if isinstance(chat, list) and len(chat) == len(messages) else messages
    return written[:-1], written[-1:]


def _paired(shared: dict[str, Any], row: Mapping[str, Any], layout: Roles) -> Apart:
    chosen, rejected = ([cell(row, name) for name in layout[role]] for role in ("chosen", "rejected"))
    scores = [1.0] * len(chosen) + [0.0] * len(rejected)
    if layout["chosen"][0] in _CHATS and not is_whole_chat(rejected[0]):
        if not (parts := _last_reply(structured(chosen[0]))):
            raise RowError("the chat does not end with a reply to prefer to the rejected one. Add one")
        shared, chosen[0] = shared | {layout["chosen"][0]: parts[0]}, parts[1]
    elif is_whole_chat(chosen[0]):
        shared = {name: value for name, value in shared.items() if name not in _CHATS}
    elif (name := next((name for name in _CHATS if name in shared), None)) and (
        parts := _last_reply(structured(shared[name]))
    ):
        shared = shared | {name: parts[0]}  # The chat repeats one of the replies.
    return Apart(shared, chosen + rejected, scores)


def take_apart(row: Mapping[str, Any], layout: Roles) -> Apart:
    """Separates a row's replies from the rest, by a layout from `find_layout`. Raises `RowError`."""
    # A `reasoning` column would be given to every reply alike, and a `label` read as a verdict on all of them.
    taken = {"reasoning", "reasoning_content", "label", "kto_tag"}.union(*layout.values())
    shared = {name: value for name, value in row.items() if name not in taken}
    if "candidates" in layout:
        return _offered(shared, structured(cell(row, "messages")))
    return _listed(shared, row, layout) if "replies" in layout else _paired(shared, row, layout)
