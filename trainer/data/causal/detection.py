"""Detects the row format of a causal-lm file from its first rows, and whether a job's data holds chats."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.causal.chats import SYSTEMS, lift_request
from shardrun.trainer.data.causal.formats import CausalFormat, is_lone_reply
from shardrun.trainer.data.causal.preferences import is_scored
from shardrun.trainer.data.chat.messages import Message, read_messages
from shardrun.trainer.data.columns import (
    Columns,
    given_columns,
    ignored_fields,
    source_columns,
    source_reading,
)
from shardrun.trainer.data.readers.chat_keys import is_chat, is_chat_without_roles
from shardrun.trainer.data.readers.rows import RowError, listing, structured
from shardrun.trainer.data.readers.sources import Part, find_parts
from shardrun.trainer.data.readers.text_files import LAST_PASSAGE
from shardrun.trainer.data.row_encoder import ENCODER_VERSION, FIRST_ROWS, Roles, RowFormat
from shardrun.trainer.run.cache import recall, remember
from shardrun.trainer.util.errors import UserError

_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns", "contents")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input", "inputs", "user", "human")
_RESPONSES = (
    "chosen", "response", "output", "completion", "canonical_solution", "solution", "answer", "reply",
    "assistant", "target", "targets", "code",
)  # fmt: skip
_CONTEXTS = ("input", "context")
_TEXTS = ("text", "content", "document", "body", "code")
# The prompt and response columns of Gemini's text formats.
_GEMINI_PAIRS = (("input_text", "output_text"), ("text_input", "output"))
KNOWN_COLUMNS = frozenset(
    (*_MESSAGES, *_PROMPTS, *_RESPONSES, *_CONTEXTS, *_TEXTS, "input_ids", "labels", "tools", "source")
)


def _continues(columns: Columns, prompt: str, response: str) -> bool:
    """Whether the response continues the prompt's text, as it does if most rows have whitespace where the two meet."""
    if response == "canonical_solution":
        return True
    pairs = [(row.get(prompt), row.get(response)) for row in columns.rows]
    joined = [
        a[-1:].isspace() or b[:1].isspace() for a, b in pairs if isinstance(a, str) and isinstance(b, str)
    ]
    return response in ("completion", "continuation", "suffix") and 2 * sum(joined) > len(pairs)


def messages_in(value: Any) -> list[Message] | None:
    """Reads the messages in a cell for format detection. Returns None if they are invalid."""
    try:
        return read_messages(value)
    except RowError:
        return None  # It is reported with its row's number once the rows are read.


def _lacks_users(columns: Columns, name: str) -> bool:
    """Whether a column holds only assistant messages, which makes it a list of rival replies and not a chat."""
    chats = [messages_in(row.get(name)) or [] for row in columns.rows]
    return all(message["role"] == "assistant" for chat in chats for message in chat)


def _messages_format(columns: Columns, messages: tuple[str, ...], tools: Roles) -> CausalFormat:
    """The format of a file with a column of messages. If no chat ends with a reply, another column may hold it."""
    chats = [messages_in(row.get(messages[0])) for row in columns.rows]
    answered = any(chat is None or (chat and chat[-1]["role"] == "assistant") for chat in chats)
    names = [*_RESPONSES, "preferred_output"]
    if any(is_scored(structured(row.get("completions"))) for row in columns.rows):
        names.append("completions")
    if response := columns.find("response", () if answered else names):
        return CausalFormat("chat", {"messages": messages, "response": response, **tools})
    has_prompt = len(messages) > 1 or not set(SYSTEMS).isdisjoint(columns.names)
    if not has_prompt and all(chat and is_lone_reply(chat) for chat in chats):
        return CausalFormat("text", {"messages": messages})
    return CausalFormat("chat", {"messages": messages, **tools})


def _rare_format(columns: Columns, tools: Roles) -> CausalFormat | None:
    """Tries the formats whose column names or values are ambiguous, and which therefore come last."""
    for name in _MESSAGES:
        if any(is_chat_without_roles(structured(row.get(name))) for row in columns.rows[:5]):
            return _messages_format(columns, (name,), tools)
    for prompt, response in (*_GEMINI_PAIRS, *((name, "preferred_output") for name in _PROMPTS)):
        if prompt in columns.names and response in columns.names:
            return CausalFormat("chat", {"prompt": (prompt,), "response": (response,), **tools})
    return None


def lifted(columns: Columns) -> Columns:
    """Returns the columns that the rows have after `lift_request`."""
    if all(lift_request(row) is row for row in columns.rows):
        return columns
    return Columns(map(lift_request, columns.rows), columns.given)


def detect_format(columns: Columns) -> CausalFormat:
    """Works out the row format from `data.columns`, the columns' names and the first rows. Raises `RowError`."""
    columns.only(("messages", "tools", "prompt", "response", "text"), "causal-lm")
    columns = lifted(columns)
    given = set(columns.given) - {"tools"}
    if "input_ids" in columns.names and not given:
        return CausalFormat("token ids", {"tokens": ("input_ids",)})
    if given == {"text"} or LAST_PASSAGE in columns.names:
        text = ("text",) if LAST_PASSAGE in columns.names else columns.find("text", ())
        return CausalFormat("text", {"text": text})
    tools = {"tools": columns.find("tools", ())} if "tools" in columns.given else {}
    chats = [
        name for name in columns.names if any(is_chat(structured(row.get(name))) for row in columns.rows[:5])
    ]
    names = [name for name in _MESSAGES if name in chats or name in _MESSAGES[:2]]
    if (messages := columns.find("messages", names)) and ("messages" in given or "prompt" not in given):
        return _messages_format(columns, messages, tools)
    prompt = columns.find("prompt", (*_PROMPTS, "source") if "target" in columns.names else _PROMPTS)
    if not prompt and {"text", "code", "test_list"} <= set(columns.names):
        prompt = ("text",)
    response = columns.find("response", _RESPONSES, prompt)
    if prompt and response:
        pair = {"prompt": prompt, "response": response, **tools}
        if _continues(columns, prompt[-1], response[0]):
            return CausalFormat("continuation", pair)
        candidates = () if "prompt" in given else (*_CONTEXTS, "test_list")
        context = [name for name in candidates if name not in prompt + response]
        seen = tuple(name for name in context if name in columns.names)
        if seen:
            pair["context"] = seen
        return CausalFormat("chat", pair, tuple(name for name in context if name not in seen))
    if response == ("chosen",):
        return CausalFormat("chat" if "chosen" in chats else "continuation", {"response": response})
    if not given and len(chats) == 1 and not (prompt and _lacks_users(columns, chats[0])):
        return CausalFormat("chat", {"messages": (chats[0],), **tools})
    if not given and (text := columns.find("text", _TEXTS)):
        if len({str(row.get("role") or row.get("from")) for row in columns.rows if is_chat(row)}) > 1:
            raise RowError(
                "each row is one message, and not a chat. Put a chat's messages in one row, as a list named "
                f"`messages`. To train on each as plain text, set data.columns.text={text[0]}"
            )
        unused = [name for name in columns.names if name in (*_RESPONSES, "label", "category", "summary")]
        notice = (
            f"{text[0]!r} is trained as plain text. For a classifier set task=text-classification; "
            "for replies, data.columns.prompt and .response."
        )
        return CausalFormat("text", {"text": text}, notice=notice if set(unused) - set(text) else None)
    if not given and (rare := _rare_format(columns, tools)):
        return rare
    if prompt or response:
        columns.require("prompt", _PROMPTS)
        columns.require("response", _RESPONSES[1:], prompt)
    raise RowError(
        f"the column to train on is missing: the file has {listing(columns.names)}, not `messages`, `text`, or a "
        "prompt and a response. Name them, as in data.columns.prompt=NAME data.columns.response=NAME"
    )


def _is_chat_file(part: Part, job: Job, detect: Callable[[Columns], RowFormat]) -> bool:
    given, ignored = given_columns(job, part.source), ignored_fields(job)
    header = job.data.header if part.source.header is None else part.source.header
    key = ["holds chats", ENCODER_VERSION, part.identity(), given, ignored, header, detect.__name__]
    if (known := recall(key)) is None:
        reading = source_reading(job, part.source, KNOWN_COLUMNS, "passages")
        rows = list(islice(part.rows(reading), FIRST_ROWS))
        known = bool(rows) and "chat" in detect(source_columns(job, part.source, rows)).kind
        remember(key, known)
    return known


def holds_chats(job: Job, detect: Callable[[Columns], RowFormat] = detect_format) -> bool:
    """Whether any of the job's data needs a chat template. Errors in the data are left for `prepare` to report."""
    for purpose in ("train", "eval", "test"):
        for source in getattr(job.data, purpose):
            try:
                parts = find_parts(source, purpose, job.data.encoding)
                if any(_is_chat_file(part, job, detect) for part in parts):
                    return True
            except (UserError, RowError):
                continue
    return False
