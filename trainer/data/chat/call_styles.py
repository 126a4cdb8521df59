"""Rewrites a chat's tool calls into the forms that particular templates need."""

from collections.abc import Sequence
from typing import Any

from shardrun.trainer.data.chat.messages import Message
from shardrun.trainer.data.readers.rows import json_text


def styled_calls(messages: Sequence[Message], text_arguments: bool, with_ids: bool) -> list[Message]:
    """Rewrites the tool calls with arguments as JSON text, with generated ids, or both."""
    styled: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [{**call, "function": dict(call["function"])} for call in message["tool_calls"]]
            for number, call in enumerate(calls):
                function = call["function"]
                if text_arguments and not isinstance(function["arguments"], str):
                    function["arguments"] = json_text(function["arguments"])
                if with_ids:
                    call["was"], call["id"] = call.get("id"), f"c{index:05d}{number:03d}"
            unanswered = [{**call} for call in calls]
            message = {**message, "tool_calls": [{k: v for k, v in c.items() if k != "was"} for c in calls]}
        elif message["role"] == "tool" and with_ids and unanswered:
            call = next((c for c in unanswered if c["was"] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        styled.append(message)
    return styled


def has_text_beside_calls(message: Message) -> bool:
    return "tool_calls" in message and bool(message["content"].strip())


def with_marked_call(message: Message, mark: str) -> Message:
    """Returns the message with its text removed, and with `mark` put before the name of its first call."""
    first, *others = message["tool_calls"]
    function = {**first["function"], "name": mark + first["function"]["name"]}
    return {**message, "content": "", "tool_calls": [{**first, "function": function}, *others]}


def has_parallel_calls(messages: Sequence[Message]) -> bool:
    return any(len(message.get("tool_calls", ())) > 1 for message in messages)


def _turns(message: Message, results: list[Message]) -> list[Message]:
    """Gives each call a turn of its own, followed by its result. Results are matched by id, or else by position."""
    calls = message["tool_calls"]
    by_id = {result.get("tool_call_id"): result for result in results}
    answers = [by_id.pop(call["id"], None) if "id" in call else None for call in calls]
    if len(results) == len(calls) and not all(answers):
        answers = list(results)
    # The text and the reasoning come before the first call only.
    bare = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": ""}
    turns = []
    for number, (call, answer) in enumerate(zip(calls, answers, strict=True)):
        turns += [(bare if number else message) | {"tool_calls": [call]}, *filter(None, [answer])]
    placed = set(map(id, answers))
    return turns + [result for result in results if id(result) not in placed]


def one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Splits each message that has several tool calls, for a template that writes only one."""
    split: list[Message] = []
    at = 0
    while at < len(messages):
        end = at + 1
        if has_parallel_calls([messages[at]]):
            while end < len(messages) and messages[end]["role"] == "tool":
                end += 1
            split += _turns(messages[at], list(messages[at + 1 : end]))
        else:
            split.append(messages[at])
        at = end
    return split
