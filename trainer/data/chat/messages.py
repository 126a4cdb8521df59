"""Converts the chats of OpenAI, Anthropic, Gemini, Bedrock, LLaMA-Factory and ms-swift to one form of message."""

import re
from typing import Any

from shardrun.trainer.data.chat.content import read_content
from shardrun.trainer.data.chat.findings import Findings, WrittenTurn
from shardrun.trainer.data.chat.marked_parts import FLAGS, OFFSET_KEYS, Segment, flag_value, offset_segments
from shardrun.trainer.data.chat.tools import read_calls
from shardrun.trainer.data.readers.chat_keys import CONTENT_KEYS, ITEM_ROLES, ROLES, is_chat, is_exchange
from shardrun.trainer.data.readers.rows import (
    RowError,
    as_text,
    column_key,
    is_filled,
    keyed,
    listing,
    structured,
)

Message = dict[str, Any]
"""Has a `role` and a text `content`. It may have `tool_calls`, `reasoning_content`, `name`, `tool_call_id`,
a `weight` of 0 if it is not to be trained, and `segments` if only some of its text is."""

_ROLE_KEYS = ("role", "from", "author")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_COPIED_KEYS = ("name", "tool_call_id")
_THOUGHT_BEFORE_CALL = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_SCALED = "a message's loss is scaled, which is not supported, so it is trained like any other"
_MARKED_CONTEXT = "a message other than a reply is marked to be trained, which only data.train_on=all does"
_HALF_TRAINED = "a tool call is marked as not to be trained, so neither is the rest of its turn"


def is_trained_reply(message: Message) -> bool:
    """Whether the message is the assistant's, is not empty, and does not have weight 0."""
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)


def _is_trained(values: dict[str, Any], role: str, used: list[str], findings: Findings) -> bool:
    """Reads `weight` and its other spellings, and adds those that it understands to `used`."""
    weight = flag_value(values["weight"]) if is_filled(values.get("weight")) else 1
    if weight not in (0, 1):
        raise RowError(
            f"its weight is {values['weight']!r:.40}. Use 0 for a message that is not trained, or 1"
        )
    findings.marked |= is_filled(values.get("weight"))
    trained = True
    for name in FLAGS.keys() & values.keys():
        if (value := flag_value(values[name])) is None:
            continue
        findings.marked = True
        if value in (0, 1) or role != "assistant":  # A reply's other weights are checked as unread fields.
            used.append(name)
        if value == FLAGS[name]:
            trained = False
        elif role != "assistant" or value not in (0, 1):
            findings.notes.append(_SCALED if role == "assistant" else _MARKED_CONTEXT)
    return bool(weight) and trained


def _preferred_candidate(candidates: Any, findings: Findings) -> Any:
    """The content of the preferred one among the `candidates` of a Bedrock message."""
    listed = [keyed(c) for c in candidates if isinstance(c, dict)] if isinstance(candidates, list) else []
    preferred = [each for each in listed if str(each.get("preferencelabel")).strip().lower() == "preferred"]
    if len(preferred) != 1:
        raise RowError('exactly one of its candidates should have "preferenceLabel": "preferred". Fix them')
    findings.paired = True
    findings.account(preferred[0], ("content", "preferencelabel"), "candidates.")
    return preferred[0].get("content")


def _marks(segments: list[Segment], has_calls: bool) -> Message:
    """Returns the `segments` or the `weight` to add to a reply so that its flagged parts are not trained."""
    trained = [is_trained for text, is_trained in segments if text.strip()]
    if all(trained):
        return {}
    return {"segments": segments} if any(trained) or has_calls else {"weight": 0}


def _read_with_role(values: dict[str, Any], role: str, used: list[str], findings: Findings) -> list[Message]:
    """Reads a message whose role is known, and adds the keys that it reads to `used`."""
    key = next((key for key in (*CONTENT_KEYS, "candidates") if key in values), "")
    value = _preferred_candidate(values[key], findings) if key == "candidates" else values.get(key)
    calls_key = next((name for name in _CALL_KEYS if values.get(name)), "")
    calls = values.get(calls_key)
    thoughts = {name: text for name in _REASONING_KEYS if (text := as_text(values.get(name), f"`{name}`"))}
    reasoning = list(thoughts.values())[:1]
    if role == "call":
        calls, calls_key = (value, "") if value else (calls or "?", calls_key)
        role, value = "assistant", None
        if isinstance(calls, str) and (thought := _THOUGHT_BEFORE_CALL.fullmatch(calls)):
            reasoning, calls = [*reasoning, thought[1].strip()], thought[2]
    refusal = values.get("refusal")
    if role == "assistant" and not is_filled(value) and refusal and isinstance(refusal, str):
        key, value = "refusal", refusal
    used += [key, calls_key, *(name for name, text in thoughts.items() if text in reasoning)]
    content = read_content(value, role, findings)
    message: Message = {"role": role}
    if calls := [*(read_calls(calls, findings) if calls else ()), *content.calls]:
        message["tool_calls"] = calls
    if reasoning := reasoning + content.reasoning:
        message["reasoning_content"] = "\n\n".join(dict.fromkeys(filter(None, reasoning)))
    if not key and len(message) == 1:
        raise RowError(f"it has no `content`, only {listing(values)}. Add it")
    message |= {name: str(values[name]) for name in _COPIED_KEYS if values.get(name)}
    if not _is_trained(values, role, used, findings):
        message["weight"] = 0
    message["content"] = content.text
    segments = content.segments
    if offsets := next((name for name in OFFSET_KEYS if values.get(name)), None):
        used.append(offsets)
        segments = offset_segments(content.text, values[offsets])
    if role == "assistant" and message.get("weight") != 0:
        message |= _marks(segments, "tool_calls" in message)
    if content.results and not content.text and not calls:
        return content.results
    return [*content.results, message]


def _call_with_result(values: dict[str, Any], used: list[str], findings: Findings) -> list[Message]:
    """Reads ChatGLM's message that holds both a tool call and its result."""
    call = {key: values[key] for key in ("name", "parameters", "arguments") if key in values}
    flags = {key: value for key, value in values.items() if key == "weight" or key in FLAGS}
    result = {"name": values.get("name"), "content": values["observation"]}
    return [
        *_read_with_role({"tool_calls": [call], **flags}, "assistant", used, findings),
        *_read_with_role(result, "tool", [], findings),
    ]


def _read_message(written: Any, findings: Findings) -> list[Message]:
    if not isinstance(written, dict):
        raise RowError('it should look like {"role": "user", "content": "..."}. Fix it')
    values = keyed(written)
    role_key = next((key for key in _ROLE_KEYS if values.get(key)), "")
    used = [role_key, "weight", *_COPIED_KEYS]
    if values.get("type") == "message":
        used += ["type", "status"]
    if role_key:
        role = ROLES.get(column_key(str(values[role_key])))
        if role is None:
            raise RowError(f"unknown role {values[role_key]!r:.40}. Use system, user, assistant or tool")
        if role == "tool" and "observation" in values and not any(key in values for key in CONTENT_KEYS):
            used += ["parameters", "arguments", "observation"]
            messages = _call_with_result(values, used, findings)
        else:
            messages = _read_with_role(values, role, used, findings)
    elif role := ITEM_ROLES.get(str(values.get("type"))):
        return _read_with_role({"content": [written]}, role, [], findings)
    elif "parts" in values:  # Gemini takes a message without a role for the user's.
        messages = _read_with_role(values, "user", used, findings)
    elif is_exchange(values):
        roles = {name: ROLES[name] for name in values if ROLES.get(name) in ("system", "user", "assistant")}
        used = sorted(roles, key=lambda name: ("system", "user", "assistant").index(roles[name]))
        messages = [
            message
            for name in used
            if is_filled(values[name]) or roles[name] != "system"
            for message in _read_with_role({"content": values[name]}, roles[name], [], findings)
        ]
    else:
        raise RowError(f"it has no `role`, only {listing(written)}. Add one")
    findings.account(written, used)
    return messages


def _continues_turn(before: Message, message: Message) -> bool:
    """Whether a message belongs to the same turn as the one `before`, as a tool call right after a reply does."""
    if not before["role"] == message["role"] == "assistant":
        return False
    if before.get("name", message.get("name")) != message.get("name", before.get("name")):
        return False
    # What is not trained can stay a turn of its own: the model does not learn to stop after it.
    if before.get("weight") == 0 and message.get("weight") != 0:
        return False
    only_reasons = "reasoning_content" in before and not before["content"] and "tool_calls" not in before
    return only_reasons or "tool_calls" in message


def _join(turn: Message, message: Message, findings: Findings) -> None:
    if message.get("weight") == 0 and turn.get("weight") != 0:
        findings.notes.append(_HALF_TRAINED)
    if "segments" in message:
        turn.setdefault("segments", [(turn["content"], True)])
    for key, value in message.items():
        if key in ("content", "reasoning_content") and key in turn:
            turn[key] = "\n\n".join(filter(None, (turn[key], value)))
        elif key in ("tool_calls", "segments"):
            turn.setdefault(key, []).extend(value)
        else:
            turn.setdefault(key, value)


def read_messages(value: Any, findings: Findings | None = None) -> list[Message]:
    """Reads a chat in any supported format, as objects or JSON text, into `Message`s. Raises `RowError`."""
    value, findings = structured(value), findings or Findings()
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        if len({len(column) for column in value.values()}) > 1:
            findings.notes.append("the messages' lists differ in length, and are cut to the shortest")
        value = [dict(zip(value, items, strict=False)) for items in zip(*value.values(), strict=False)]
    if not isinstance(value, list | dict):
        raise RowError(
            f'the messages should be a list such as [{{"role": ...}}], not {str(value)[:40]!r}. Fix them'
        )
    messages: list[Message] = []
    for number, written in enumerate(value if isinstance(value, list) else [value], 1):
        findings.unread = []
        try:
            found = _read_message(structured(written), findings)
        except RowError as error:
            raise RowError(f"message {number}: {error}") from None
        if len(findings.turns) in findings.untrained:
            found = [message | {"weight": 0} for message in found]
        roles = [message["role"] for message in found] or [""]
        role = "assistant" if "assistant" in roles else roles[0]
        findings.turns.append(WrittenTurn(role, any(map(is_trained_reply, found)), findings.unread))
        for message in found:
            if messages and _continues_turn(messages[-1], message):
                _join(messages[-1], message, findings)
            else:
                messages.append(message)
    findings.unread = []
    return messages


def has_own_prompt(reply: list[Message]) -> bool:
    """Whether a reply's messages are a whole chat, which includes the prompt."""
    return any(message["role"] == "user" for message in reply[:2])


def whole_chat_in(reply: Any) -> list[Message]:
    """Returns the messages in a reply's cell if they are a valid whole chat, and otherwise an empty list."""
    try:
        messages = read_messages(reply) if is_chat(structured(reply)) else []
    except RowError:
        return []
    return messages if has_own_prompt(messages) else []
