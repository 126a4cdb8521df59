"""The shapes of causal-lm data, and what one row of each says. Nothing here needs a tokenizer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.cache import recall, remember
from shardrun.trainer.data.columns import Columns, given_columns
from shardrun.trainer.data.encoding import ENCODER_VERSION, FIRST_ROWS
from shardrun.trainer.data.messages import Message, is_chat, is_false, read_messages, read_tools
from shardrun.trainer.data.rows import (
    Reading,
    RowError,
    SetAside,
    as_text,
    cell,
    joined_text,
    listing,
    structured,
)
from shardrun.trainer.data.sources import Part, find_parts
from shardrun.trainer.data.text_files import LAST_PASSAGE

_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns", "contents")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human")
_RESPONSES = (
    "chosen", "response", "output", "completion", "canonical_solution", "solution", "answer", "reply",
    "assistant", "target", "targets", "code",
)  # fmt: skip
_CONTEXTS = ("input", "context")
_TEXTS = ("text", "content", "document", "body", "code")
_SYSTEMS = ("system", "system_prompt", "system_message")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
KNOWN_COLUMNS = frozenset(
    (*_MESSAGES, *_PROMPTS, *_RESPONSES, *_CONTEXTS, *_TEXTS, "input_ids", "labels", "tools", "source")
)
_PAIRED = "only the chosen reply is trained, not the rejected one"


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Continuation:
    prompt: str
    completion: str
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Document:
    text: str
    ends: bool


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]


def is_trained_reply(message: Message) -> bool:
    if message["role"] != "assistant" or message.get("weight") == 0:
        return False
    return bool(message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)


def _whole_numbers(row: Mapping[str, Any], column: str, length: int | None = None) -> list[int]:
    values = structured(cell(row, column)) or []
    if not isinstance(values, list) or not all(isinstance(value, int) for value in values):
        raise RowError(f"{column} should be a list of whole numbers. Fix it")
    if length is not None and len(values) != length:
        raise RowError(
            f"{column} has {len(values)} entries and input_ids {length}. Give one for each token, unshifted"
        )
    return values


@dataclass(frozen=True)
class CausalShape:
    kind: Literal["chat", "continuation", "text", "token ids"]
    columns: Mapping[str, tuple[str, ...]]
    """The `context` columns follow the prompt, in the rows that have them."""
    unseen_context: tuple[str, ...] = ()
    """Context columns that only rows after the first ones may have."""
    notice: str | None = None

    def read(self, row: dict[str, Any]) -> Chat | Continuation | Document | Tokens:
        if self.kind == "token ids":
            return self._tokens(row)
        if self.kind == "text":
            text = joined_text(row, self.columns["text"])
            if not text:
                raise SetAside("the text is empty")
            return Document(text, row.get(LAST_PASSAGE, True))
        used = [name for names in self.columns.values() for name in names]
        if any(is_false(row.get(name)) for name in ("label", "kto_tag") if name not in used):
            raise SetAside("the reply is marked as rejected")
        notes = (_PAIRED,) if row.get("rejected") and "rejected" not in used else ()
        return self._chat(row, notes) if self.kind == "chat" else self._continuation(row, notes)

    def _tokens(self, row: dict[str, Any]) -> Tokens:
        ids = _whole_numbers(row, "input_ids")
        labels = ids if row.get("labels") in (None, "") else _whole_numbers(row, "labels", len(ids))
        for name in _MASKS:
            if row.get(name):
                mask = _whole_numbers(row, name, len(ids))
                labels = [label if trained else -100 for label, trained in zip(labels, mask, strict=True)]
        if row.get("attention_mask"):
            kept = [at for at, real in enumerate(_whole_numbers(row, "attention_mask", len(ids))) if real]
            ids, labels = [ids[at] for at in kept], [labels[at] for at in kept]
        if all(label == -100 for label in labels[1:]):
            raise SetAside("no token has a label")
        return Tokens(ids, labels)

    def _continuation(self, row: dict[str, Any], notes: tuple[str, ...]) -> Continuation:
        completion = "".join(as_text(cell(row, name), repr(name)) for name in self.columns["response"])
        if "prompt" in self.columns:
            prompt = "".join(as_text(cell(row, name), repr(name)) for name in self.columns["prompt"])
        else:
            before, marker, completion = completion.rpartition("\n\nAssistant:")
            prompt = before + marker
        if not completion.strip():
            raise SetAside("there is no reply to train on")
        return Continuation(prompt, completion, notes)

    def _turn(
        self, row: dict[str, Any], role: str, columns: tuple[str, ...], extra: list[str]
    ) -> list[Message]:
        values = [cell(row, name) for name in columns]
        if len(values) == 1 and is_chat(structured(values[0])):
            return read_messages(values[0])
        texts = []
        for name, value in zip(columns, values, strict=True):
            if isinstance(value, list) and value and isinstance(value[0], dict) and "type" in value[0]:
                value = read_messages({"role": role, "content": value})[0]["content"]
            elif isinstance(value, dict) and role == "assistant":
                value = json.dumps(value, ensure_ascii=False, default=str)
            texts.append(as_text(value, repr(name)))
        return [{"role": role, "content": "\n\n".join(text for text in texts + extra if text.strip())}]

    def _chat(self, row: dict[str, Any], notes: tuple[str, ...]) -> Chat:
        messages = [m for name in self.columns.get("messages", ()) for m in read_messages(cell(row, name))]
        if "prompt" in self.columns:
            messages += _history(row.get("history"))
            context = [*self.columns.get("context", ()), *self.unseen_context]
            extra = [_context(name, row[name]) for name in context if row.get(name) is not None]
            messages += self._turn(row, "user", self.columns["prompt"], extra)
            if len(messages) == 1 and not messages[0]["content"]:
                raise SetAside("the prompt is empty")
        if "response" in self.columns:
            reply = self._turn(row, "assistant", self.columns["response"], [])
            whole_chat = any(message["role"] == "user" for message in reply[:2])
            if not row.get("history"):
                messages = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in messages]
            messages = reply if whole_chat else messages + reply
            reasoning = row.get("reasoning_content") or row.get("reasoning")
            if isinstance(reasoning, str) and messages and "reasoning" not in self.columns["response"]:
                messages[-1].setdefault("reasoning_content", reasoning)
        system = next((text for name in _SYSTEMS if (text := joined_text({name: row.get(name)}, [name]))), "")
        used = [name for names in self.columns.values() for name in names]
        if system and messages and messages[0]["role"] != "system" and set(_SYSTEMS).isdisjoint(used):
            messages.insert(0, {"role": "system", "content": system})
        if not any(map(is_trained_reply, messages[1:])):
            raise SetAside("there is no reply to train on")
        tools = [
            tool
            for name in self.columns.get("tools", ("tools", "functions"))
            for tool in read_tools(row.get(name))
        ]
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            notes += ("a user's message is empty",)
        return Chat(messages, tools, notes)


def _context(column: str, value: Any) -> str:
    if column != "test_list":
        return joined_text({column: value}, [column])
    # MBPP's task does not name the function that its tests call.
    tests = structured(value)
    return (
        "\n".join(["Your code should pass these tests:", *map(str, tests)]) if isinstance(tests, list) else ""
    )


def _history(value: Any) -> list[Message]:
    """Earlier turns of an Alpaca row, as messages or as pairs of a prompt and a reply."""
    turns = structured(value) or []
    if isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        roles = ("user", "assistant")
        turns = [
            {"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)
        ]
    return read_messages(turns)


def _continues(columns: Columns, prompt: str, response: str) -> bool:
    """Whether most rows are written to be joined: a space or a line break stands where the two meet."""
    if response == "canonical_solution":
        return True
    pairs = [(row.get(prompt), row.get(response)) for row in columns.rows]
    joined = [
        a[-1:].isspace() or b[:1].isspace() for a, b in pairs if isinstance(a, str) and isinstance(b, str)
    ]
    return response in ("completion", "continuation", "suffix") and 2 * sum(joined) > len(pairs)


def _ends_with_reply(messages: Any) -> bool:
    try:
        return any(message["role"] == "assistant" for message in read_messages(messages)[-1:])
    except RowError:
        return True  # It is reported with its row's number once the rows are read.


def detect_shape(columns: Columns) -> CausalShape:
    columns.only(("messages", "tools", "prompt", "response", "text"), "causal-lm")
    given = set(columns.given) - {"tools"}
    if "input_ids" in columns.names and not given:
        return CausalShape("token ids", {"tokens": ("input_ids",)})
    if given == {"text"} or LAST_PASSAGE in columns.names:
        return CausalShape(
            "text", {"text": ("text",) if LAST_PASSAGE in columns.names else columns.find("text", ())}
        )
    tools = {"tools": columns.find("tools", ())} if "tools" in columns.given else {}
    chats = [
        name for name in columns.names if any(is_chat(structured(row.get(name))) for row in columns.rows[:5])
    ]
    names = [name for name in _MESSAGES if name in chats or name in _MESSAGES[:2]]
    if (messages := columns.find("messages", names)) and ("messages" in given or "prompt" not in given):
        unanswered = not any(map(_ends_with_reply, (row.get(messages[0]) for row in columns.rows)))
        response = columns.find("response", _RESPONSES if unanswered else ())
        return CausalShape(
            "chat", {"messages": messages, **({"response": response} if response else {}), **tools}
        )
    prompt = columns.find("prompt", (*_PROMPTS, "source") if "target" in columns.names else _PROMPTS)
    if not prompt and {"text", "code", "test_list"} <= set(columns.names):
        prompt = ("text",)
    response = columns.find("response", _RESPONSES, prompt)
    if prompt and response:
        pair = {"prompt": prompt, "response": response, **tools}
        if _continues(columns, prompt[-1], response[0]):
            return CausalShape("continuation", pair)
        context = (
            [] if "prompt" in given else [n for n in (*_CONTEXTS, "test_list") if n not in prompt + response]
        )
        seen = tuple(name for name in context if name in columns.names)
        pair |= {"context": seen} if seen else {}
        return CausalShape("chat", pair, tuple(name for name in context if name not in seen))
    if response == ("chosen",):
        return CausalShape("chat" if "chosen" in chats else "continuation", {"response": response})
    if not given and len(chats) == 1:
        return CausalShape("chat", {"messages": (chats[0],), **tools})
    if not given and (text := columns.find("text", _TEXTS)):
        unused = [name for name in columns.names if name in (*_RESPONSES, "label", "category", "summary")]
        advice = (
            "For a classifier set task=text-classification; for replies, data.columns.prompt and .response"
        )
        notice = f"{text[0]!r} is trained as plain text, and {listing(unused)} is not used. {advice}."
        return CausalShape("text", {"text": text}, notice=notice if set(unused) - set(text) else None)
    if prompt or response:
        columns.require("prompt", _PROMPTS)
        columns.require("response", _RESPONSES[1:], prompt)
    raise RowError(
        f"the column to train on is missing: the file has {listing(columns.names)}, not `messages`, `text`, or a "
        "prompt and a response. Name them, as in data.columns.prompt=NAME data.columns.response=NAME"
    )


def _is_chat_file(part: Part, given: dict[str, tuple[str, ...]]) -> bool:
    key = ["holds chats", ENCODER_VERSION, part.identity(), given]
    if (known := recall(key)) is None:
        reading = Reading(KNOWN_COLUMNS.union(*given.values()), "passages")
        rows = list(islice(part.rows(reading), FIRST_ROWS))
        known = bool(rows) and detect_shape(Columns(rows, given)).kind == "chat"
        remember(key, known)
    return known


def holds_chats(job: Job) -> bool:
    """Whether any of the job's data needs a chat template. Faulty data is left to its preparation to report."""
    for purpose in ("train", "eval", "test"):
        for source in getattr(job.data, purpose):
            try:
                if any(
                    _is_chat_file(part, given_columns(job, source)) for part in find_parts(source, purpose)
                ):
                    return True
            except (UserError, RowError):
                continue
    return False
