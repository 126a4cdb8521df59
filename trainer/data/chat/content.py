"""Reads a message's content: text, or the parts in which the APIs hold text, reasoning, tool calls and results."""

import re
from dataclasses import dataclass, field
from typing import Any

from shardrun.trainer.data.chat.findings import Findings
from shardrun.trainer.data.chat.marked_parts import Segment, part_flags
from shardrun.trainer.data.chat.tools import Call, read_calls
from shardrun.trainer.data.readers.chat_keys import CONTENT_KEYS
from shardrun.trainer.data.readers.rows import RowError, as_text, column_key, is_filled, json_text, keyed

# OpenAI, Anthropic and LLaMA-Factory name a part's kind in `type`. Gemini and Bedrock use the name as its key.
_CALLS = ("tool_use", "tooluse", "tool_call", "function_call", "functioncall")
_RESULTS = ("tool_result", "toolresult", "function_response", "functionresponse", "function_call_output")
_REASONING = ("thinking", "reasoning", "reasoningcontent")
_UNREADABLE = ("redacted_thinking", "cachepoint")
_KEYED_KINDS = (*_CALLS, *_RESULTS, "reasoningcontent", "cachepoint")
_RESULT_KEYS = ("content", "response", "output", "value")
_RESULT_ID_KEYS = ("tool_use_id", "tooluseid", "call_id", "tool_call_id", "id")
_MEDIA = re.compile("(input_)?(image|audio|video|document|file)(_url)?")
_PREFIX = "content."


@dataclass
class Content:
    """A message's content, sorted by kind."""

    text: str = ""
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    """A message with the role `tool` for each result."""
    segments: list[Segment] = field(default_factory=list)
    """The text of each part, with whether the part's own flags let it be trained."""


def _kind(part: dict[str, Any]) -> str:
    if part.get("type") is not None:
        return column_key(str(part["type"]))
    return next((key for key in _KEYED_KINDS if is_filled(part.get(key))), "text")


def _is_result_part(written: Any) -> bool:
    """Whether an item of a tool's result is a content part, and not a record that has a `type` or a `text`."""
    part = keyed(written) if isinstance(written, dict) else {}
    kind, filled = _kind(part), {key for key, value in part.items() if is_filled(value)}
    if "type" in part:
        is_text = kind.endswith("text") and any(key in part for key in CONTENT_KEYS)
        return is_text or kind in (*_CALLS, *_RESULTS, *_REASONING) or bool(_MEDIA.fullmatch(kind))
    return kind in _RESULTS or ("text" in part and filled <= {"text"})


def _read_result(written: Any, kind: str, findings: Findings) -> dict[str, Any]:
    if not isinstance(written, dict):
        raise RowError(f"its {kind} should be an object with the tool's result. Fix it")
    result = keyed(written)
    key = next((key for key in _RESULT_KEYS if key in result), "")
    id_key = next((key for key in _RESULT_ID_KEYS if result.get(key)), "")
    # Only a failure says something that the result's text may not.
    outcome = [name for name in ("is_error", "status") if result.get(name) in (False, "success", "completed")]
    findings.account(written, ("type", "name", key, id_key, *outcome), _PREFIX)
    value = result.get(key)
    if kind == "toolresult" and isinstance(value, list):
        value = [json_text(p["json"]) if isinstance(p, dict) and "json" in p else p for p in value]
        text = read_content(value, "user", findings).text
    else:
        text = read_content(value, "tool", findings).text
    names = {"name": result.get("name"), "tool_call_id": result.get(id_key)}
    return {"role": "tool", **{name: str(value) for name, value in names.items() if value}, "content": text}


def _read_reasoning(written: dict[str, Any], kind: str, findings: Findings) -> str:
    part = keyed(written)
    key = next(
        (key for key in (kind, "reasoningtext", *CONTENT_KEYS, "summary") if is_filled(part.get(key))), ""
    )
    findings.account(written, ("type", key), _PREFIX)
    value = part.get(key)
    if isinstance(value, dict):
        return _read_reasoning(value, kind, findings)
    return read_content(value, "assistant", findings).text


def _read_part(written: dict[str, Any], content: Content, findings: Findings) -> str:
    """Returns the text of one part. If the part is reasoning, a tool call or a result, it is added to `content`."""
    part = keyed(written)
    kind = _kind(part)
    if kind in _REASONING:
        content.reasoning.append(_read_reasoning(written, kind, findings))
        return ""
    if kind in _UNREADABLE:
        findings.keys[_PREFIX + str(part.get("type") or "cachePoint"), False] = None
        return ""
    if kind in (*_CALLS, *_RESULTS):
        holders = (kind, "value") if kind in _CALLS and "name" not in part else (kind,)
        key = next((key for key in holders if is_filled(part.get(key))), "")
        if kind in _CALLS:
            content.calls += read_calls(part[key] if key else written, findings)
        else:
            content.results.append(_read_result(part[key] if key else written, kind, findings))
        if key:
            findings.account(written, ("type", key, "text"), _PREFIX)
        return as_text(part.get("text"), "a part's text") if key else ""
    names = (kind,) if kind == "refusal" else CONTENT_KEYS if kind.endswith("text") else ()
    if not (key := next((key for key in names if key in part), "")):
        kind = kind if kind != "text" else ", ".join(part)
        raise RowError(
            f"a part of its content is {kind[:40]!r}, and only text can be trained. Remove the part"
        )
    flags = {} if part.get("thought") else part_flags(part)
    findings.account(written, ("type", key, "thought", *flags), _PREFIX)
    text = as_text(part[key], "a part's text")
    if part.get("thought") is True:
        content.reasoning.append(text)
        return ""
    return text


def read_content(value: Any, role: str, findings: Findings) -> Content:
    """Reads the content of a message with this `role`. An object that is not a content part becomes JSON text."""
    if isinstance(value, dict) and keyed(value).get("type") == "text":
        value = [value]
    if role == "tool" and isinstance(value, list) and not all(map(_is_result_part, value)):
        value = json_text(value)
    if not isinstance(value, list):
        return Content(as_text(json_text(value) if isinstance(value, dict) else value, "its content"))
    content = Content()
    for part in value:
        if isinstance(part, dict):
            text = _read_part(part, content, findings)
            content.segments.append((text, all(part_flags(keyed(part)).values())))
        else:
            content.segments.append((as_text(part, "a part's text"), True))
    content.text = "".join(text for text, _ in content.segments)
    return content
