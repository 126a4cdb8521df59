"""Finds where a file's rows keep the replies that they compare, and takes such a row apart."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from string import ascii_lowercase
from typing import Any, NamedTuple

from shardrun.trainer.data.chat.messages import read_messages, whole_chat_in
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.field_paths import Field, as_number, leaves
from shardrun.trainer.data.fields import Assumption, is_harmless, reply_name
from shardrun.trainer.data.readers.chat_keys import CONTENT_KEYS, is_chat
from shardrun.trainer.data.readers.rows import RowError, cell, is_filled, keyed, listing, structured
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
_MESSAGE_KEYS = (*CONTENT_KEYS, "role", "from", "tool_calls", "function_call")
_ORDINALS = ("first", "second", "third", "fourth")
_ENDING = re.compile(r"(?<=\D)\d$|(?<=_)[a-z]$|^[a-z]$")
_REPLY_KEYS = ("completion", "response", "answer", "output", "reply", "text", "content")
KNOWN_COLUMNS = frozenset((*_CHOSEN, *_REJECTED, *_LISTS, "prompt_ids", "chosen_ids", "rejected_ids"))


class Apart(NamedTuple):
    """A row's replies, and the rest of it."""

    shared: dict[str, Any]
    """The other columns. They include the prompt, unless each reply is a whole chat."""
    replies: list[Any]
    """The replies in the row's order, unparsed. Each is a text, a message or a list of messages."""
    scores: list[float]
    """The score that each reply's position implies. Higher is better."""
    order: Assumption
    is_certain: bool = False
    """Whether the row's own names say which reply is preferred, as `rejected` does."""
    item_keys: Mapping[tuple[str, bool], None] = {}
    """The keys of the objects that hold a reply with its score, each with whether it was used."""


def _reply_cell(value: Any) -> Any:
    """Parses a cell. An object of parallel lists, which is how `datasets` stores them, becomes a list of objects."""
    value = structured(value)
    lists = keyed(value) if isinstance(value, dict) else {}
    sizes = {len(each) if isinstance(each, list) else 0 for each in lists.values()}
    if len(sizes) != 1 or 0 in sizes or lists.keys().isdisjoint(_REPLY_KEYS):
        return value
    return [dict(zip(lists, entries, strict=True)) for entries in zip(*lists.values(), strict=True)]


def _is_reply_list(value: Any) -> bool:
    """Whether a cell holds several replies, and not one that is made of several messages or content parts."""
    if not isinstance(value, list) or len(value) < 2:
        return False
    objects = [keyed(item) for item in value if isinstance(item, dict)]
    if is_chat(value):
        return all(str(item.get("role") or item.get("from")) in ("assistant", "gpt") for item in objects)
    # The `answers` of extractive question answering are all right, so they are no rivals.
    are_rivals = not any("type" in item or "answer_start" in item for item in objects)
    return are_rivals and isinstance(value[0], str | list | dict)


def _candidates(chat: Any) -> list[Any]:
    """The replies that the last message of a Bedrock chat offers."""
    last = chat[-1] if isinstance(chat, list) and chat else None
    found = keyed(last).get("candidates") if isinstance(last, dict) else None
    return found if isinstance(found, list) else []


def sibling_ending(name: str) -> str:
    """Returns the digit or letter that ends a column name such as `response_1` or `answer_b`, or an empty text."""
    found = _ENDING.search(name)
    return found[0] if found else ""


def sibling_replies(columns: Columns) -> list[str]:
    """Returns the text columns whose names differ only in their endings. Of several sets, the longest wins."""
    families: dict[str, list[str]] = {}
    for name in columns.names:
        if sibling_ending(name) and any(
            re.search(r"[^\W\d]", str(row.get(name) or "")) for row in columns.rows
        ):
            families.setdefault(name[:-1], []).append(name)
    found = [names for names in families.values() if len(names) > 1]
    return max(found, key=lambda names: sum(len(str(row.get(names[0]))) for row in columns.rows), default=[])


def listed_replies(columns: Columns) -> str | None:
    """The column, whatever its name, whose lists are likeliest to be rival replies."""
    sizes = {
        name: sum(len(str(row[name])) for row in columns.rows if _is_reply_list(_reply_cell(row.get(name))))
        for name in columns.names
    }
    return max(filter(sizes.get, sizes), key=sizes.__getitem__, default=None)


def find_layout(columns: Columns, rivals_in_columns: bool) -> Roles | None:
    """Returns the columns that hold the replies by role, or None if the rows compare none. Raises `RowError`.

    With `rivals_in_columns`, several columns in the role `response` each hold a reply, and are not joined.
    """
    if "chosen" in columns.given:
        columns.require("rejected", _REJECTED)
    if rejected := columns.find("rejected", _REJECTED):
        own = columns.find("response", _OWN_REPLIES) or columns.find("messages", _CHATS)
        chosen = columns.find("chosen", _CHOSEN) or own or columns.require("chosen", _CHOSEN)
        return {"chosen": chosen, "rejected": rejected}
    if len(columns.given.get("response", ())) > 1 and rivals_in_columns:
        return {"replies": columns.find("response", ())}
    for name in columns.given.get("response", _LISTS)[: 1 if "response" in columns.given else None]:
        if any(_is_reply_list(_reply_cell(row.get(name))) for row in columns.rows):
            return {"replies": (name,)}
    if any(_candidates(structured(row.get("messages"))) for row in columns.rows):
        return {"candidates": ("messages",)}
    return None


def _beside_reply(item: Any, path: str) -> Iterator[Field]:
    """The fields of a list's item other than the reply itself, with those on its messages."""
    if isinstance(item, list):
        for each in item:
            yield from _beside_reply(each, path)
    elif isinstance(item, dict):
        values = keyed(item)
        own = _MESSAGE_KEYS if is_chat(values) else [next((key for key in _REPLY_KEYS if key in values), "")]
        for key, value in values.items():
            if key not in own:
                yield from leaves(value, f"{path}.{key}")
            elif is_chat(value):
                yield from _beside_reply(value, f"{path}.{key}")


def _can_name(value: Any) -> bool:
    """Whether a value can serve as a reply's name, because it cannot be mistaken for an index or a flag."""
    return as_number(value) is None or reply_name(value) in ("t", "f")


def _order(
    replies: Sequence[Any],
    columns: Sequence[str] = (),
    fields: Sequence[Sequence[Field]] = (),
    stated: bool = False,
) -> Assumption:
    """Returns the assumption that the replies are ordered from best to worst, with the names that each may go by."""
    count = len(replies)
    names = [
        {reply_name(reply)} if isinstance(reply, str) and _can_name(reply) else set() for reply in replies
    ]
    endings = [sibling_ending(name) for name in columns]
    for own, name, ending in zip(names, columns, endings, strict=False):
        own.update(filter(None, (name, ending)))
    if not any(ending.isalpha() for ending in endings):
        for own, letter in zip(names, ascii_lowercase, strict=False):
            own.add(letter)
    for own, ordinal in zip(names, _ORDINALS, strict=False):
        own.add(ordinal)
    if count == 2:
        names[0].add("left")
        names[1].add("right")
    for own, item in zip(names, fields, strict=False):
        own.update(reply_name(value) for path, value in item if _can_name(value) or is_harmless(path))
    return Assumption("order", count, range(count), [range(count)], fields, names, stated)


def _best_first(count: int) -> list[float]:
    return [-float(place) for place in range(count)]


def _unwrapped(item: Any, name: str) -> tuple[Any, dict[tuple[str, bool], None]] | None:
    """Returns the reply in a list's item and the item's keys, or None if the item is an object without a reply."""
    if not isinstance(item, dict) or is_chat(values := keyed(item)):
        return item, {}
    if not (reply_key := next((key for key in _REPLY_KEYS if key in values), None)):
        return None
    keys = {(f"{name}.{key}", key == reply_key): None for key in values if is_filled(values[key])}
    return values[reply_key], keys


def _listed(shared: dict[str, Any], row: Mapping[str, Any], name: str) -> Apart:
    items = _reply_cell(cell(row, name)) or []
    if not isinstance(items, list):
        raise RowError(f"{name!r} should be a list of replies, the best first. Fix it")
    replies, keys = [], dict[tuple[str, bool], None]()
    for item in items:
        if (found := _unwrapped(item, name)) is None:
            raise RowError(f"an item of {name!r} has {listing(item)}, and no `response`. Add it")
        replies.append(found[0])
        keys |= found[1]
    order = _order(replies, fields=[list(_beside_reply(item, name)) for item in items])
    return Apart(shared, replies, _best_first(len(replies)), order, item_keys=keys)


def _offered(shared: dict[str, Any], chat: Any) -> Apart:
    candidates = [keyed(each) for each in _candidates(chat) if isinstance(each, dict)]
    if not candidates:
        raise RowError("the last message has no `candidates`, as the first rows' have. Add them")
    replies = [[{"role": "assistant", "content": each.get("content")}] for each in candidates]
    scores = [float(str(each.get("preferencelabel")).strip().lower() == "preferred") for each in candidates]
    return Apart(shared | {"messages": chat[:-1]}, replies, scores, _order(replies), is_certain=True)


def _last_reply(chat: Any) -> tuple[list[Any], Any] | None:
    """Splits a chat that ends with a reply into the messages before it, and the reply."""
    messages = read_messages(chat)
    if not messages or messages[-1]["role"] != "assistant":
        return None
    written = chat if isinstance(chat, list) and len(chat) == len(messages) else messages
    return written[:-1], written[-1:]


def replies_in(value: Any) -> list[Any]:
    """The replies on one side of a pair, which may be a list of texts or of chats."""
    is_several = isinstance(value, list) and value and all(isinstance(each, str | list) for each in value)
    return value if is_several and not is_chat([structured(each) for each in value]) else [value]


def count_replies(row: Mapping[str, Any], layout: Roles) -> int:
    """Counts the replies in a row without reading them."""
    lists = [_reply_cell(row.get(name)) for name in layout.get("replies", ())]
    sides = [replies_in(row.get(name)) for role in ("chosen", "rejected") for name in layout.get(role, ())]
    offered = _candidates(structured(row.get("messages"))) if "candidates" in layout else []
    return sum(len(each) for each in (*lists, *sides, offered) if isinstance(each, list))


def _paired(shared: dict[str, Any], row: Mapping[str, Any], layout: Roles) -> Apart:
    chosen, rejected = (
        [reply for name in layout[role] for reply in replies_in(cell(row, name))]
        for role in ("chosen", "rejected")
    )
    scores = [1.0] * len(chosen) + [0.0] * len(rejected)
    if layout["chosen"][0] in _CHATS and not whole_chat_in(rejected[0]):
        if not (parts := _last_reply(structured(chosen[0]))):
            raise RowError("the chat does not end with a reply to prefer to the rejected one. Add one")
        shared, chosen[0] = shared | {layout["chosen"][0]: parts[0]}, parts[1]
    elif whole_chat_in(chosen[0]):
        shared = {name: value for name, value in shared.items() if name not in _CHATS}
    elif (name := next((name for name in _CHATS if name in shared), None)) and (
        parts := _last_reply(structured(shared[name]))
    ):
        shared = shared | {name: parts[0]}  # The chat repeats one of the replies.
    names = [*layout["chosen"], *layout["rejected"]]
    stated = not all(map(sibling_ending, names))
    order = _order(chosen + rejected, names if len(names) == len(scores) else (), stated=stated)
    return Apart(shared, chosen + rejected, scores, order, is_certain=layout["rejected"][0] in _REJECTED)


def _in_columns(shared: dict[str, Any], row: Mapping[str, Any], columns: Sequence[str]) -> Apart:
    replies, fields, keys = [], [], dict[tuple[str, bool], None]()
    for name in columns:
        written = cell(row, name)
        reply, own_keys = _unwrapped(written, name) or (written, {})
        replies.append(reply)
        fields.append(list(_beside_reply(written, name)) if own_keys else [])
        keys |= own_keys
    order = _order(replies, columns, fields)
    # A winner may be named by what stands beside its reply, such as the model in `model_b`.
    endings = [sibling_ending(name) for name in columns]
    describing = {
        name: endings.index(ending)
        for name, value in shared.items()
        if (ending := sibling_ending(name))
        and ending in endings
        and isinstance(value, str)
        and as_number(value) is None
    }
    names = [set(own) for own in order.names]
    for name, place in describing.items():
        if order.named(shared[name]) is None:
            names[place].add(reply_name(shared[name]))
    order = replace(order, names=names, in_columns=True, describing=describing)
    return Apart(shared, replies, _best_first(len(replies)), order, item_keys=keys)


def take_apart(row: Mapping[str, Any], layout: Roles) -> Apart:
    """Separates a row's replies from the rest, by a layout from `find_layout`. Raises `RowError`."""
    # A `reasoning` column would be given to every reply alike, and a `label` read as a verdict on all of them.
    taken = {"reasoning", "reasoning_content", "label", "kto_tag"}.union(*layout.values())
    shared = {name: value for name, value in row.items() if name not in taken}
    if "candidates" in layout:
        return _offered(shared, structured(cell(row, "messages")))
    if "replies" not in layout:
        return _paired(shared, row, layout)
    if len(names := layout["replies"]) == 1:
        return _listed(shared, row, names[0])
    return _in_columns(shared, row, names)
