"""Puts a chat together from a row's columns: its messages or prompt and response, system prompt and tools."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from shardrun.trainer.data.causal.preferences import (
    PAIRED,
    best_completion,
    is_scored,
    mask_shared_replies,
    rejected_column,
    verdict_columns,
)
from shardrun.trainer.data.causal.records import Chat
from shardrun.trainer.data.chat.content import read_content
from shardrun.trainer.data.chat.findings import Findings
from shardrun.trainer.data.chat.messages import Message, has_own_prompt, is_trained_reply, read_messages
from shardrun.trainer.data.chat.tools import Tool, read_tools
from shardrun.trainer.data.readers.chat_keys import CONTENT_KEYS, ROLES, is_chat, is_chat_without_roles
from shardrun.trainer.data.readers.rows import (
    RowError,
    SetAside,
    as_text,
    cell,
    column_key,
    is_filled,
    joined_text,
    json_text,
    keyed,
    structured,
)
from shardrun.trainer.data.row_encoder import Roles

_GEMINI_SYSTEMS = ("systeminstruction", "system_instruction")
SYSTEMS = ("system", "system_prompt", "system_message", *_GEMINI_SYSTEMS)
_TOOL_CONFIGS = ("toolconfig", "tool_config")
_TEMPLATE_ARGS = "chat_template_kwargs"


def _lift_tree(row: dict[str, Any]) -> dict[str, Any] | None:
    """If the row or its `prompt` is a user's message with nested `replies`, makes columns of both. Otherwise None."""
    root = row if "replies" in row else keyed(row["prompt"])
    key = next((key for key in CONTENT_KEYS if key in root), None)
    if "replies" not in root or not key or ROLES.get(column_key(str(root.get("role")))) != "user":
        return None
    lifted = {name: value for name, value in root.items() if name not in (key, "role")}
    return lifted | {"prompt": root[key]} if root is row else row | lifted | {"prompt": root[key]}


def lift_request(row: dict[str, Any]) -> dict[str, Any]:
    """Moves nested fields up to the row: the `input` of OpenAI's preference rows, or the root of a tree of messages."""
    if ("replies" in row or isinstance(row.get("prompt"), dict)) and (lifted := _lift_tree(row)):
        return lifted
    request = structured(row.get("input")) if "preferred_output" in row else row.get("input")
    if not isinstance(request, dict) or "messages" not in keyed(request) or "messages" in row:
        return row
    return keyed(request) | {name: value for name, value in row.items() if name != "input"}


def _context(column: str, value: Any) -> str:
    if column != "test_list":
        return joined_text({column: value}, [column])
    # MBPP's task does not name the function that its tests call.
    tests = structured(value)
    if not isinstance(tests, list):
        return ""
    return "\n".join(["Your code should pass these tests:", *map(str, tests)])


def _history(value: Any, findings: Findings) -> list[Message]:
    """Reads an Alpaca row's earlier turns, given as messages or as pairs of a prompt and a reply."""
    turns = structured(value) or []
    if isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        roles = ("user", "assistant")
        turns = [
            {"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)
        ]
    return read_messages(turns, findings)


def _is_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "type" in value[0]


class ChatReader:
    """Reads one row, and keeps track of the columns whose values end up in the chat."""

    def __init__(
        self,
        row: dict[str, Any],
        columns: Roles,
        unseen_context: Sequence[str],
        untrained: Container[int] = (),
    ) -> None:
        """`untrained` holds the indexes of the messages to leave untrained, in the order in which they are read."""
        self._row, self._columns = row, columns
        self._context = [*columns.get("context", ()), *unseen_context]
        self._taken = {name for names in columns.values() for name in names}
        self._used = self._taken.difference(self._context)
        self._findings = Findings(untrained=untrained)

    def read(self) -> Chat:
        """Raises `RowError`, or `SetAside` if the row has nothing to learn from."""
        row, findings = self._row, self._findings
        verdicts = verdict_columns(row, self._taken)
        self._used.update(verdicts)
        names = self._columns.get("messages", ())
        messages = [message for name in names for message in read_messages(cell(row, name), findings)]
        if "prompt" in self._columns:
            self._used.add("history")
            if "history" not in self._columns["prompt"]:
                messages += _history(row.get("history"), findings)
            messages += self._turn("user", self._columns["prompt"], self._context)
            if len(messages) == 1 and not messages[0]["content"]:
                raise SetAside("the prompt is empty")
        reply_start = 0
        if "response" in self._columns:
            messages, reply_start = self._answered(messages)
        if (rejected := rejected_column(row, self._taken)) or findings.paired:
            self._used.add(rejected or "")
            findings.paired = True
            findings.notes.insert(0, PAIRED)
            mask_shared_replies(messages, row.get(rejected or ""), reply_start)
        if messages and self._taken.isdisjoint(SYSTEMS):
            self._add_system(messages)
        if not any(map(is_trained_reply, messages[1:])):
            raise SetAside("there is no reply to train on")
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            findings.notes.append("a user's message is empty")
        tools, template_args = self._tools(), self._template_args()
        return Chat(messages, tools, template_args, findings, frozenset(self._used), bool(verdicts))

    def _turn(self, role: str, columns: Sequence[str], context: Sequence[str] = ()) -> list[Message]:
        """Reads columns that hold one message's text, or one column that holds messages."""
        values = [cell(self._row, name) for name in columns]
        if len(values) == 1 and (is_chat(structured(values[0])) or is_chat_without_roles(values[0])):
            return read_messages(values[0], self._findings)
        texts: list[str] = []
        results: list[Message] = []
        message: Message = {"role": role}
        for name, value in zip(columns, values, strict=True):
            if _is_parts(value):
                found = read_messages({"role": role, "content": value}, self._findings)
                own = found.pop() if found[-1]["role"] == role else {}
                results, message, value = results + found, message | own, own.get("content")
            elif isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
                value = value[0]
            elif isinstance(value, list) and len(columns) > 1:
                value = "\n".join(item if isinstance(item, str) else json_text(item) for item in value)
            elif isinstance(value, dict) and (role == "assistant" or len(columns) > 1):
                value = json_text(value)
            texts.append(as_text(value, repr(name)))
        self._used.update(context)
        texts += [_context(name, self._row[name]) for name in context if self._row.get(name) is not None]
        text = "\n\n".join(text for text in texts if text.strip())
        return results if results and not text else [*results, message | {"content": text}]

    def _answered(self, prompt: list[Message]) -> tuple[list[Message], int]:
        """Returns the prompt with the response appended, and the index at which the response starts."""
        row, columns = self._row, self._columns["response"]
        if columns == ("completions",) and is_scored(completions := structured(row.get("completions"))):
            reply = best_completion(completions, self._findings)
        else:
            reply = self._turn("assistant", columns)
        if not row.get("history"):
            prompt = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in prompt]
        if has_own_prompt(reply):
            prompt = self._unrepeated(prompt, reply)
        messages = prompt + reply
        name = "reasoning_content" if row.get("reasoning_content") else "reasoning"
        if isinstance(row.get(name), str) and messages and "reasoning" not in columns:
            kept = messages[-1].setdefault("reasoning_content", row[name])
            if kept == row[name]:
                self._used.add(name)
        return messages, len(prompt)

    def _unrepeated(self, prompt: list[Message], reply: list[Message]) -> list[Message]:
        """Returns what to put before a response that has a user's message: nothing, if it is the whole chat."""
        said = {message["content"].strip() for message in reply}
        repeated = [m["content"].strip() in said for m in prompt if m["content"].strip()]
        if all(repeated):
            return []
        next_role = "assistant" if prompt[-1]["role"] in ("user", "tool") else "user"
        if not any(repeated) and reply[0]["role"] == next_role:
            return prompt
        dropped = (*self._columns.get("messages", ()), *self._columns.get("prompt", ()), *self._context)
        self._used -= {"history", *dropped}
        return []

    def _system_text(self, name: str) -> str:
        value = self._row[name]
        if name in _GEMINI_SYSTEMS:
            value = structured(value) if isinstance(structured(value), dict) else value
        if isinstance(value, dict) and "parts" in keyed(value):
            self._findings.account(value, ("role", "parts"))
            value = keyed(value)["parts"]
            value = value if isinstance(value, list) else [value]
        if isinstance(value, list) and any(isinstance(part, dict) for part in value):
            texts = [read_content([part], "system", self._findings).text for part in value]
            return "\n\n".join(text for text in texts if text.strip())
        return joined_text({name: value}, [name])

    def _add_system(self, messages: list[Message]) -> None:
        """Starts the chat with the first system prompt among the columns, unless it has one."""
        for name in SYSTEMS:
            if not is_filled(self._row.get(name)):
                continue
            text = self._system_text(name)
            if text and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": text})
            if not text or text.strip() == messages[0]["content"].strip():
                self._used.add(name)

    def _tools(self) -> list[Tool]:
        names = self._columns.get("tools", ("tools", "functions"))
        self._used.update(names)
        tools = []
        for name in dict.fromkeys((*names, *(() if "tools" in self._columns else _TOOL_CONFIGS))):
            value = self._row.get(name)
            config = structured(value) if name in _TOOL_CONFIGS else None
            # Gemini's config has only settings, and Bedrock's has the tools.
            if isinstance(config, dict) and config.get("tools"):
                self._used.add(name)
                self._findings.account(config, ("tools",), "toolConfig.")
                tools += read_tools(config["tools"])
            elif name in names:
                tools += read_tools(value)
        return tools

    def _template_args(self) -> Mapping[str, Any]:
        self._used.add(_TEMPLATE_ARGS)
        value = structured(self._row.get(_TEMPLATE_ARGS))
        if not is_filled(value):
            return {}
        if not isinstance(value, dict):
            raise RowError(
                f'{_TEMPLATE_ARGS} should be an object such as {{"enable_thinking": false}}. Fix it'
            )
        # A null stands for a variable that only other rows set.
        return {str(name): item for name, item in value.items() if item is not None}
