"""Reads preference data for supervised training, which learns the preferred replies and never the rejected ones."""

from collections.abc import Collection, Mapping
from typing import Any

from shardrun.trainer.data.chat.findings import Findings
from shardrun.trainer.data.chat.marked_parts import flag_value
from shardrun.trainer.data.chat.messages import Message, is_trained_reply, read_messages, whole_chat_in
from shardrun.trainer.data.readers.chat_keys import is_chat
from shardrun.trainer.data.readers.rows import RowError, SetAside, keyed

VERDICTS = ("label", "kto_tag")
"""The columns that say whether a row's one reply is a good one."""
PAIRED = "only the chosen reply is trained, not the rejected one; objective=dpo learns from both"
_REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
_MARKED = "the reply is marked as rejected, which objective=kto learns from"


def _verdict(value: Any) -> bool | None:
    if not isinstance(value, bool | str):
        return None
    return {"true": True, "false": False}.get(str(value).strip().lower())


def verdict_columns(row: Mapping[str, Any], taken: Collection[str]) -> list[str]:
    """Returns the columns outside `taken` that mark the reply as good. Raises `SetAside` if one marks it as bad."""
    verdicts = {name: _verdict(row[name]) for name in VERDICTS if name in row and name not in taken}
    if False in verdicts.values():
        raise SetAside(_MARKED)
    # A `label` of 0 may be a class, but a `kto_tag` is always a verdict.
    if "kto_tag" in verdicts and (tag := flag_value(row["kto_tag"])) is not None:
        if not tag:
            raise SetAside(_MARKED)
        verdicts["kto_tag"] = True
    return [name for name, verdict in verdicts.items() if verdict]


def rejected_column(row: Mapping[str, Any], taken: Collection[str]) -> str | None:
    """The column outside `taken` that holds the rejected side of a pair, if the row is one."""
    for name in _REJECTED:
        value = row.get(name)
        if value and name not in taken and isinstance(value, str | list | dict) and _verdict(value) is None:
            return name
    return None


def is_scored(value: Any) -> bool:
    """Whether a value is a list of replies with scores, as Gemini's `completions` are."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(item, dict) and {"score", "completion"} <= set(keyed(item)) for item in value)
    )


def best_completion(completions: list[dict[str, Any]], findings: Findings) -> list[Message]:
    """Returns the reply with the highest score. Raises `SetAside` if there is a tie, or every score is 0."""
    findings.paired = True
    scores = [flag_value(keyed(item)["score"]) for item in completions]
    if None in scores:
        raise RowError("each of the completions needs a `score` of 1 if it is preferred, or else 0. Fix them")
    highest = max(score or 0.0 for score in scores)
    if not highest or scores.count(highest) > 1:
        raise SetAside("no completion is preferred to the others")
    best = completions[scores.index(highest)]
    findings.account(best, ("score", "completion"), "completions.")
    reply = keyed(best)["completion"]
    return read_messages(reply if is_chat(reply) else {"role": "assistant", "content": reply}, findings)


def _said(message: Message) -> tuple[str, list[Any]]:
    return message["content"].strip(), [call["function"] for call in message.get("tool_calls", ())]


def mask_shared_replies(messages: list[Message], rejected: Any, own_from: int) -> None:
    """Gives weight 0 to the replies that the chosen chat shares with the `rejected` side, since nobody preferred them.

    If `rejected` does not repeat the history, the replies before `own_from`, or before the last turn, count as shared.
    """
    other_chat = whole_chat_in(rejected)
    others = [message for message in other_chat if message["role"] == "assistant"]
    indexes = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for number, index in enumerate(indexes[:-1]):
        if not other_chat:
            shared = index < (own_from or len(messages))
        else:
            shared = number < len(others) and _said(others[number]) == _said(messages[index])
        if not shared:
            break
        if is_trained_reply(messages[index]):
            messages[index]["weight"] = 0
