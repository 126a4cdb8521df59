"""The keys and roles by which chat messages are recognized, in any of the formats that are read."""

from typing import Any

from shardrun.trainer.data.readers.rows import column_key, keyed

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(
        ("tool", "observation", "function", "ipython", "tool_response", "function_response"), "tool"
    ),
}
ITEM_ROLES = {"reasoning": "assistant", "function_call": "assistant", "function_call_output": "tool"}
"""The role of each `type` of item in OpenAI's Responses API that has no `role` key."""
CONTENT_KEYS = ("content", "value", "text", "parts")


def is_chat(value: Any) -> bool:
    """Whether a value is messages, rather than a record that happens to have a `role` or a `from`."""
    items = [
        keyed(item) for item in (value if isinstance(value, list) else [value])[:3] if isinstance(item, dict)
    ]
    return any(
        column_key(str(item.get("role") or item.get("from"))) in ROLES
        and any(key in item for key in (*CONTENT_KEYS, "tool_calls"))
        for item in items
    )


def is_exchange(values: dict[str, Any]) -> bool:
    """Whether an object holds a message and its reply under their roles, as ms-swift's `conversation` does."""
    return {"user", "assistant"} <= {ROLES.get(name) for name in values}


def is_chat_without_roles(value: Any) -> bool:
    """Whether a value is a list that starts with an exchange, or with an item of OpenAI's Responses API."""
    first = keyed(value[0]) if isinstance(value, list) and value and isinstance(value[0], dict) else {}
    is_item = str(first.get("type")) in ITEM_ROLES and ("call_id" in first or "summary" in first)
    return is_item or is_exchange(first)
