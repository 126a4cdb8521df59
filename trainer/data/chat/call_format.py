"""Reads tool calls back from generated text, in whatever form the chat template writes them.

The form is learned by rendering calls whose names and values are marks. Every template writes

    opening  CALL  (between  CALL)*  closing

where a call is a JSON object with the name and the arguments (ChatML, Qwen, Llama 3), a name followed by a JSON
object (Mistral, DeepSeek), or a name followed by keys and values (Qwen3-Coder, GLM, Gemma 4).
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

from shardrun.trainer.data.chat.template import ChatTemplate
from shardrun.trainer.data.chat.tools import Call
from shardrun.trainer.data.readers.rows import RowError, structured

_NAME, _OTHER_NAME, _KEY, _OTHER_KEY = "Zq7first", "Zq7second", "Zq7a", "Zq7b"
_NUMBERS, _TEXTS = {_KEY: 7101, _OTHER_KEY: 7102}, {_KEY: "Zq7x", _OTHER_KEY: "Zq7y"}
_WORD = r"[\w.:-]+"
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
# What differs from call to call in the text around one: its name again, its id, or its number.
_VARYING = re.compile(rf"{_NAME}|{_OTHER_NAME}|c\d{{8}}|\d+")
_JSON = json.JSONDecoder()


class ParsedCall(NamedTuple):
    """A tool call as it was read from text."""

    name: str
    arguments: dict[str, Any]


class MalformedCall(ValueError):
    """The text starts a tool call, but does not write it as the template would."""


CallReader = Callable[[str, int], tuple[ParsedCall, int]]
"""Reads the call that starts at an index of a text, and returns it with the index of its end."""


def write_calls(template: ChatTemplate, calls: Sequence[Call], text: str = "") -> str:
    """Renders a reply with these calls and this text, without its end-of-turn token. Raises `RowError`."""
    reply = {"role": "assistant", "content": text} | ({"tool_calls": list(calls)} if calls else {})
    messages = template.adapted([{"role": "user", "content": "Hello"}, reply], ())
    written = []
    for message in messages[1:]:  # Several, if the template writes one call in a turn.
        turn, _ = template.turn([messages[0], message], ())
        whole = turn.text[turn.start : turn.end]
        if whole.endswith(template.closing):
            written.append(whole.removesuffix(template.closing))
        else:  # A call ends with a token of its own.
            written.append(re.sub(rf"(?:{_TAG.pattern})$", "", whole))
    return "\n".join(written)


def _loose(literal: str) -> str:
    """Returns a regex that matches a literal part of the template, with any whitespace and any call name or id."""
    pieces = (r"\s*".join(map(re.escape, piece.split())) for piece in _VARYING.split(literal))
    return r"\s*" + rf"\s*{_WORD}\s*".join(pieces) + r"\s*"


def _expect(pattern: str, text: str, at: int) -> re.Match[str]:
    if match := re.compile(pattern).match(text, at):
        return match
    raise MalformedCall(text[at : at + 40])


def _json_object(text: str, at: int) -> tuple[dict[str, Any], int]:
    with suppress(ValueError, RecursionError):
        value, end = _JSON.raw_decode(text, at)
        if isinstance(value, dict):
            return value, end
    raise MalformedCall(text[at : at + 40])


def _json_objects(text: str) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Every JSON object in a text, nested ones too, with its start and end."""
    for brace in re.finditer("{", text):
        with suppress(MalformedCall):
            value, end = _json_object(text, brace.start())
            yield value, brace.start(), end


def _read_object(
    name_key: str, arguments_key: str, as_text: bool, text: str, at: int
) -> tuple[ParsedCall, int]:
    call, end = _json_object(text, at)
    name, arguments = call.get(name_key), call.get(arguments_key)
    arguments = structured(arguments) if as_text else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise MalformedCall(text[at:end])
    return ParsedCall(name, arguments), end


def _read_named_object(middle: str, text: str, at: int) -> tuple[ParsedCall, int]:
    head = _expect(rf"({_WORD}){_loose(middle)}(?=\{{)", text, at)
    arguments, end = _json_object(text, head.end())
    return ParsedCall(head[1], arguments), end


def _plain_value(text: str) -> Any:
    """Parses an unquoted value as JSON or as a Python literal. Returns the text itself if it is neither."""
    if not re.match(r"[\[{\d-]|[TtFfNn]\w{3,4}$", text):
        return text
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(text)))
    return text


class _Pairs:
    """The `CallReader` of templates that write each argument as a key and a value."""

    def __init__(self, numbers: str, texts: str, endings: Sequence[str]) -> None:
        """Learns the syntax from two probe calls, with numbers and with texts. `endings` may follow a last value."""
        first, assign, separator, _ = re.split("|".join(map(str, (*_NUMBERS, _NUMBERS[_KEY]))), numbers)
        _, text_assign, text_separator, _ = re.split("|".join((*_TEXTS, _TEXTS[_KEY])), texts)
        self._quote = text_separator.removesuffix(separator) if text_assign != assign else None
        """What closes a string. None if strings are written just as numbers are."""
        assigns = f"(?:(?P<text>{re.escape(text_assign)})|{_loose(assign)})"
        self._first = f"{_loose(first)}(?P<key>{_WORD}){assigns}"
        self._next = f"{_loose(separator)}(?P<key>{_WORD}){assigns}"
        self._ending = "|".join(map(_loose, endings))

    def _value(self, text: str, pair: re.Match[str]) -> tuple[Any, int]:
        is_text = pair["text"] is not None and self._quote is not None
        quote = re.escape(self._quote or "") if is_text else ""
        for end in re.compile(f"{quote}(?={self._next}|{self._ending})").finditer(text, pair.end()):
            value = text[pair.end() : end.start()]
            if is_text:
                return value, end.end()
            is_inside = self._quote and sum(map(value.count, "[{")) > sum(map(value.count, "]}"))
            if not is_inside:
                return _plain_value(value.strip()), end.end()
        raise MalformedCall(text[pair.start() :][:40])

    def __call__(self, text: str, at: int) -> tuple[ParsedCall, int]:
        name = _expect(r"[\w.-]+", text, at)
        arguments, at, pattern = dict[str, Any](), name.end(), self._first
        while pair := re.compile(pattern).match(text, at):
            arguments[pair["key"]], at = self._value(text, pair)
            pattern = self._next
        return ParsedCall(name[0], arguments), at


class CallFormat:
    """How one template writes tool calls. `call_format` makes it."""

    def __init__(self, template: ChatTemplate) -> None:
        def written(*calls: tuple[str, dict[str, Any]]) -> str:
            functions = ({"name": name, "arguments": arguments} for name, arguments in calls)
            return write_calls(template, [{"type": "function", "function": each} for each in functions])

        self.example = one = written((_NAME, _NUMBERS))
        """One call as the template writes it."""
        self._bare_keys: tuple[str, ...] = ()
        last = str(_NUMBERS[_OTHER_KEY])
        start, end, reader = self._json_reader(one) or (one.index(_NAME), one.index(last) + len(last), None)
        opening, closing = one[:start], one[end:]
        two = written((_NAME, _NUMBERS), (_OTHER_NAME, _NUMBERS))
        between = two[end : two.index(_OTHER_NAME) - (one.index(_NAME) - start)]
        self._between, self._closing = [_loose(between)], [_loose(closing)]
        if reader is None:
            texts, empty = written((_NAME, _TEXTS)), written((_NAME, {}), (_OTHER_NAME, {}))
            reader = _Pairs(one.split(_NAME, 1)[1], texts.split(_NAME, 1)[1], (between, closing))
            # A call without arguments lacks what closes the last value.
            self._between.append(_loose(empty[start + len(_NAME) : empty.index(_OTHER_NAME)]))
            self._closing.append(_loose(empty.split(_OTHER_NAME, 1)[1]))
        self._read: CallReader = reader
        # Tags that a plain reply has too, such as those of empty reasoning, do not announce a call.
        plain = write_calls(template, (), "Zq7text")
        tag = next((tag for tag in _TAG.finditer(opening) if tag[0] not in plain), None)
        self._opening = opening[tag.start() :] if tag else _TAG.split(opening)[-1].strip()
        self._marker = tag[0] if tag else self._opening
        self._text_opening = plain.partition("Zq7text")[0] if self._marker and self._marker in plain else ""
        """What starts a plain reply, if that begins as a call does: `to=user` beside `to=TOOL`."""

    def _json_reader(self, text: str) -> tuple[int, int, CallReader] | None:
        """Returns the start, the end and the reader of the probe call in `text`, or None if it is not JSON."""
        for value, start, end in _json_objects(text):
            names = [key for key, item in value.items() if item == _NAME]
            keys = [key for key, item in value.items() if structured(item) == _NUMBERS]
            if names and keys:
                self._bare_keys = names[0], keys[0]
                return start, end, partial(_read_object, names[0], keys[0], isinstance(value[keys[0]], str))
            if value == _NUMBERS:
                name = text.index(_NAME)
                return name, end, partial(_read_named_object, text[name + len(_NAME) : start])
        return None

    def _next_call(self, text: str, at: int) -> int | None:
        """Returns the index just after the next call's opening, or None if the text starts no further call."""
        if self._marker:
            found = text.find(self._marker, at)
            return _expect(_loose(self._opening), text, found).end() if found >= 0 else None
        # Nothing announces a call, so JSON that lacks a call's keys is an ordinary reply.
        name, arguments = map(re.escape, self._bare_keys)
        found = text.find("{", at)
        has_keys = all(
            re.search(rf'"(?:{key})"\s*:', text[found:]) for key in (name, f"{arguments}|arguments")
        )
        return found if found >= 0 and has_keys else None

    def parse(self, reply: str) -> list[ParsedCall]:
        """The calls in a reply, not counting its reasoning. Raises `MalformedCall`."""
        text = reply.rpartition("</think>")[2].partition("<think>")[0].replace(self._text_opening, "")
        calls: list[ParsedCall] = []
        at = self._next_call(text, 0)
        while at is not None:
            call, end = self._read(text, at)
            calls.append(call)
            more = re.compile(rf"(?:{'|'.join(self._between)})(?=[\w{{])").match(text, end)
            if more and self._marker:
                at = more.end()
            else:
                at = self._next_call(text, _expect("|".join(self._closing), text, end).end())
        return calls


@lru_cache(maxsize=64)
def call_format(template: ChatTemplate) -> CallFormat | None:
    """Learns how the template writes tool calls. Returns None if it writes none, or they cannot be parsed back."""
    with suppress(RowError, ValueError):
        found = CallFormat(template)
        if found.parse(found.example) == [ParsedCall(_NAME, _NUMBERS)]:
            return found
    return None
