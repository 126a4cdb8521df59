"""Chats as OpenAI, ShareGPT, Anthropic and Gemini write them, brought to the form that templates read."""

import json
from typing import Any

from shardrun.trainer.data.rows import RowError, as_text, column_key, keyed, listing, structured

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(
        ("tool", "observation", "function", "ipython", "tool_response", "function_response"), "tool"
    ),
}
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def is_chat(value: Any) -> bool:
    """Whether a value is messages, rather than a record that happens to have a `role` or a `from`."""
    items = [
        keyed(item) for item in (value if isinstance(value, list) else [value])[:3] if isinstance(item, dict)
    ]
    return any(
        column_key(str(item.get("role") or item.get("from"))) in _ROLES
        and any(key in item for key in (*_CONTENT_KEYS, "tool_calls"))
        for item in items
    )


def is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")


def read_tools(value: Any) -> list[dict[str, Any]]:
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    tools = structured(value)
    tools = [structured(tool) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("the tools should be a list of JSON objects, each with a name. Fix or remove them")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _read_calls(value: Any) -> list[dict[str, Any]]:
    value = structured(value)
    calls = []
    for call in map(structured, value if isinstance(value, list) else [value]):
        call = keyed(call) if isinstance(call, dict) else {}
        function = call.get("function", call)
        function = keyed(function) if isinstance(function, dict) else {}
        if not function.get("name"):
            raise RowError('a tool call should look like {"name": "...", "arguments": {...}}. Fix it')
        arguments = next(
            (function[key] for key in ("arguments", "parameters", "input") if key in function), None
        )
        arguments = {} if arguments in (None, "") else structured(arguments)
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append(
            {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def _read_parts(parts: list[Any], message: Message, results: list[Message]) -> str:
    texts = []
    for part in parts:
        part = keyed(part) if isinstance(part, dict) else {"text": part}
        kind = column_key(str(part.get("type", "text")))
        if kind in ("thinking", "reasoning"):
            message["reasoning_content"] = as_text(part.get(kind, part.get("text")), "the reasoning")
        elif kind == "tool_use":
            message.setdefault("tool_calls", []).extend(_read_calls(part))
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            results.extend(_read_message(result))
        elif kind.endswith("text") and (key := next((key for key in _CONTENT_KEYS if key in part), None)):
            texts.append(as_text(part[key], "a part's text"))
        else:
            kind = kind if kind != "text" else ", ".join(part)
            raise RowError(
                f"a part of its content is {kind!r}, and only text can be trained. Remove the part"
            )
    return "".join(texts)


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and not {"type", "text"}.isdisjoint(keyed(part)) for part in content
    )


def _read_message(written: Any) -> list[Message]:
    if not isinstance(written, dict):
        raise RowError('it should look like {"role": "user", "content": "..."}. Fix it')
    values = keyed(written)
    named = values.get("role") or values.get("from")
    if named is None:
        raise RowError(f"it has no `role`, only {listing(written)}. Add one")
    role = _ROLES.get(column_key(str(named)))
    if role is None:
        raise RowError(f"unknown role {named!r}. Use system, user, assistant or tool")
    key = next((key for key in _CONTENT_KEYS if key in values), None)
    content, calls = values[key] if key else None, values.get("tool_calls") or values.get("function_call")
    if role == "call":
        role, content, calls = "assistant", None, content or "?"
    message: Message = {"role": role}
    if calls and (calls := _read_calls(calls)):
        message["tool_calls"] = calls
    for name in _REASONING_KEYS:
        if reasoning := as_text(values.get(name), f"`{name}`"):
            message.setdefault("reasoning_content", reasoning)
    if key is None and len(message) == 1:
        raise RowError(f"it has no `content`, only {listing(written)}. Add it")
    message |= {name: str(values[name]) for name in ("name", "tool_call_id") if values.get(name)}
    if not _is_trained(values.get("weight")):
        message["weight"] = 0
    results: list[Message] = []
    if _is_parts(content) or (isinstance(content, list) and role != "tool"):
        content = _read_parts(content or [], message, results)
    elif isinstance(content, dict) and _is_parts([content]) and keyed(content).get("type") == "text":
        content = _read_parts([content], message, results)
    elif isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message["content"] = as_text(content, "its content")
    return results if results and not message["content"] else [*results, message]


def _is_trained(weight: Any) -> bool:
    if weight in (None, 1, "1", "1.0"):
        return True
    if weight in (0, "0", "0.0"):
        return False
    raise RowError(f"its weight is {weight!r}. Use 0 for a message that is not trained, or 1")


def read_messages(value: Any) -> list[Message]:
    value = structured(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        value = [dict(zip(value, items, strict=False)) for items in zip(*value.values(), strict=False)]
    if not isinstance(value, list | dict):
        raise RowError(
            f'the messages should be a list such as [{{"role": ...}}], not {str(value)[:40]!r}. Fix them'
        )
    messages = []
    for number, written in enumerate(value if isinstance(value, list) else [value], 1):
        try:
            messages += _read_message(structured(written))
        except RowError as error:
            raise RowError(f"message {number}: {error}") from None
    return messages
