"""Finds what a template leaves out of a chat, so that the user can be told.

The template is tried on the chat's skeleton: the same messages and tools, with a unique mark for each text. Most
chats share a few skeletons, so each is rendered once. Where a mark is written, the real text is looked for too,
since a template may also cut a text for what it holds.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from shardrun.trainer.data.chat.messages import Message, is_trained_reply
from shardrun.trainer.data.chat.template import ChatTemplate, Tools, reasoning_of
from shardrun.trainer.data.readers.rows import RowError

_MARK = re.compile(r"Zq\d+q")
_WORD = re.compile(r"[A-Za-z0-9]+|[^\W\x00-\x7f]+")
_SUBJECTS = {
    "system": "a system message",
    "user": "a user's message",
    "assistant": "a reply",
    "tool": "a tool's result",
}


class _Shape(NamedTuple):
    """What one message holds, without its texts."""

    role: str
    has_text: bool
    has_name: bool
    has_reasoning: bool
    is_trained: bool
    calls: tuple[int | None, ...]
    """The number of each call's arguments, or None where they are not an object."""


def _text(message: Message) -> str:
    """The message's content, without the reasoning that may start a reply."""
    is_inline = message["role"] == "assistant" and "reasoning_content" not in message
    _, closed, answer = message["content"].partition("</think>")
    return (answer if is_inline and closed else message["content"]).strip()


def _shape(message: Message) -> _Shape:
    arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
    return _Shape(
        message["role"],
        bool(_text(message)),
        "name" in message and message["role"] != "tool",
        bool(reasoning_of(message) if message["role"] == "assistant" else message.get("reasoning_content")),
        is_trained_reply(message),
        tuple(len(each) if isinstance(each, dict) else None for each in arguments),
    )


class _Skeleton:
    """A chat of the given shapes whose texts are marks, with what each mark stands for."""

    def __init__(self, shapes: Sequence[_Shape], tool_count: int) -> None:
        self.meanings: dict[str, tuple[str, int | None]] = {}
        """For each mark, what it stands for and the index of its message."""
        self.tools = [self._tool() for _ in range(tool_count)]
        self.messages = [self._message(index, shape) for index, shape in enumerate(shapes)]

    def _mark(self, meaning: str, index: int | None = None) -> str:
        mark = f"Zq{len(self.meanings)}q"
        self.meanings[mark] = meaning, index
        return mark

    def _tool(self) -> dict[str, Any]:
        properties = {self._mark("a tool's parameters"): {"type": "string", "description": "A key"}}
        function = {
            "name": self._mark("a tool"),
            "description": self._mark("a tool's description"),
            "parameters": {"type": "object", "properties": properties, "required": []},
        }
        return {"type": "function", "function": function}

    def _call(self, index: int, count: int | None) -> dict[str, Any]:
        marks = [self._mark("a tool call's arguments", index) for _ in range(1 if count is None else count)]
        arguments = marks[0] if count is None else {f"key{at}": mark for at, mark in enumerate(marks)}
        function = {"name": self._mark("a tool call", index), "arguments": arguments}
        return {"type": "function", "function": function}

    def _message(self, index: int, shape: _Shape) -> Message:
        subject = "the text beside a tool call" if shape.calls else _SUBJECTS[shape.role]
        message: Message = {
            "role": shape.role,
            "content": self._mark(subject, index) if shape.has_text else "",
        }
        if shape.has_name:
            message["name"] = self._mark("a message's `name`", index)
        if shape.has_reasoning:
            # A trained reply's reasoning is always written, by `ChatTemplate.turn` if not by the template.
            is_reply = shape.role == "assistant"
            message["reasoning_content"] = (
                "So" if is_reply else self._mark("reasoning outside a reply", index)
            )
        if shape.calls:
            message["tool_calls"] = [self._call(index, count) for count in shape.calls]
        return message


@lru_cache(maxsize=256)
def _lost(
    template: ChatTemplate, shapes: tuple[_Shape, ...], tool_count: int
) -> dict[tuple[str, int | None], None]:
    """Returns what the template drops from chats of this shape, as an ordered set of (description, message index)."""
    skeleton = _Skeleton(shapes, tool_count)

    def written(end: int) -> set[str]:
        messages = template.adapted(skeleton.messages[:end], skeleton.tools)
        return set(_MARK.findall(template.render(messages, skeleton.tools)))

    lost: dict[tuple[str, int | None], None] = {}
    # A trained reply that later turns shorten gets an example of its own, which ends with it.
    kept_when_last: dict[tuple[str, _Shape], bool] = {}
    try:
        found = written(len(shapes))
        for mark, (meaning, index) in skeleton.meanings.items():
            if mark in found:
                continue
            if index is not None and shapes[index].is_trained:
                if (key := (meaning, shapes[index])) not in kept_when_last:
                    kept_when_last[key] = mark in written(index + 1)
                if kept_when_last[key]:
                    continue
            lost[meaning, index] = None
    except RowError:
        return {}  # The template refuses the marks, so only the real texts can be checked.
    return lost


def _cut_texts(texts: Sequence[str], renderings: Sequence[str]) -> list[int]:
    """Returns the indexes of the texts that no rendering holds. It compares words, as templates may escape text."""
    whole, at, cut = renderings[-1], 0, []
    for index, text in enumerate(texts):
        if (found := whole.find(text, at)) >= 0:
            at = found + len(text)
        elif not any(text in each for each in renderings):
            words = dict.fromkeys(_WORD.findall(text))
            if not any(all(word in each for word in words) for each in reversed(renderings)):
                cut.append(index)
    return cut


def omissions(
    template: ChatTemplate, messages: Sequence[Message], tools: Tools, renderings: Sequence[str]
) -> list[str]:
    """Returns a note for each kind of content that the `renderings` lack. `messages` are not yet adapted."""
    last = max(index for index, message in enumerate(messages) if is_trained_reply(message))
    messages = messages[: last + 1]
    lost = _lost(template, tuple(map(_shape, messages)), len(tools))
    said = {index for _, index in lost}
    texts = ["" if index in said else _text(message) for index, message in enumerate(messages)]
    meanings = [meaning for meaning, _ in lost]
    meanings += [f"part of {_SUBJECTS[messages[index]['role']]}" for index in _cut_texts(texts, renderings)]
    return [f"the chat template drops {meaning}" for meaning in dict.fromkeys(meanings)]
