"""The `tool_calls` hook: compares the calls that a model writes at each assistant turn with the row's own."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from shardrun.trainer.data.chat.call_format import MalformedCall, ParsedCall, call_format, write_calls
from shardrun.trainer.data.chat.messages import Message
from shardrun.trainer.data.chat.template import ChatTemplate
from shardrun.trainer.data.readers.rows import RowError
from shardrun.trainer.evaluation.metrics import Scored

HOOK = "tool_calls"
SCORE_NAMES = tuple(
    f"{HOOK}_{name}" for name in ("well_formed", "right_tool", "right_arguments", "missed", "unwanted")
)
LOWER_IS_BETTER = SCORE_NAMES[3:]


def _read(template: ChatTemplate, text: str) -> list[ParsedCall] | None:
    found = call_format(template)
    try:
        return found.parse(text) if found else None
    except MalformedCall:
        return None


def scored_turn(template: ChatTemplate, reply: Message, generated: str) -> Scored:
    """Returns one entry of a prediction's `turns`: the generated text, its `calls`, and the reply's `wanted` calls.

    `calls` is None if a call is malformed. The wanted calls are written and read back through the template, so that
    both sides lose the same details, such as a value's type. `wanted` is None if that fails.
    """
    try:
        wanted = _read(template, write_calls(template, reply["tool_calls"])) if "tool_calls" in reply else []
    except RowError:
        wanted = None
    sides = {"calls": _read(template, generated), "wanted": wanted}
    return {"prediction": generated} | {
        name: None if calls is None else [call._asdict() for call in calls] for name, calls in sides.items()
    }


def _canonical(arguments: Any) -> str:
    """Serializes arguments so that the order of their keys does not matter, and 2 equals 2.0."""

    def number(text: str) -> float | int:
        return int(value) if (value := float(text)).is_integer() else value

    return json.dumps(json.loads(json.dumps(arguments), parse_float=number), sort_keys=True)


def _are_same(calls: Sequence[Scored], wanted: Sequence[Scored], with_arguments: bool) -> bool:
    ours, theirs = (
        Counter((call["name"], with_arguments and _canonical(call["arguments"])) for call in side)
        for side in (calls, wanted)
    )
    return ours == theirs


class ToolCalls:
    """Each score is a share of the turns that it applies to, and is left out if there is no such turn."""

    def __init__(self) -> None:
        self._hits, self._turns = Counter[str](), Counter[str]()
        self._unreadable: list[str] = []

    def add(self, scored: Scored) -> None:
        for turn in scored.get("turns", ()):
            calls, wanted = turn["calls"], turn["wanted"]
            if wanted is None:
                self._unreadable.append(scored["origin"])
                continue
            attempted = calls != []
            found = {"well_formed": calls is not None} if attempted else {}
            if wanted:
                found["right_tool"] = _are_same(calls or (), wanted, with_arguments=False)
                found["right_arguments"] = _are_same(calls or (), wanted, with_arguments=True)
                found["missed"] = not attempted
            else:
                found["unwanted"] = attempted
            self._turns.update(f"{HOOK}_{name}" for name in found)
            self._hits.update(f"{HOOK}_{name}" for name, is_so in found.items() if is_so)

    @property
    def warning(self) -> str | None:
        if not self._unreadable:
            return None
        return (
            f"{HOOK} leaves out {len(self._unreadable):,} turns whose own calls are not well formed, as when the "
            f"arguments are no JSON object (first: {self._unreadable[0]})."
        )

    def scores(self) -> dict[str, float]:
        if not self._turns and not self._unreadable:
            raise ValueError("none of the rows is a chat")
        return {name: self._hits[name] / self._turns[name] for name in SCORE_NAMES if self._turns[name]}


def why_unscorable(template: ChatTemplate | None) -> str | None:
    """Says why the hook cannot work with this template, or returns None if it can."""
    if template and call_format(template):
        return None
    return (
        f"eval.hooks: {HOOK} needs a chat template that writes tool calls in a form that can be read back, and "
        "this model has none. Set model.chat_template=chatml, or remove the hook."
    )
