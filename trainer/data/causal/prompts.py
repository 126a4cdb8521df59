"""Reads the prompts from a file of causal-lm rows for prediction, whether or not the rows hold replies."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from shardrun.trainer.data.causal.chats import lift_request
from shardrun.trainer.data.causal.detection import detect_format
from shardrun.trainer.data.causal.preferences import VERDICTS
from shardrun.trainer.data.causal.records import Chat, Continuation, Document
from shardrun.trainer.data.chat.messages import read_messages
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.examples import IGNORED
from shardrun.trainer.data.readers.rows import RowError, cell

# Rows are read just as in training, so each is given a reply, which is then dropped.
_REPLY = "?"


def prompt_reader(
    encode_prompt: Callable[..., list[int]], columns: Columns
) -> Callable[[dict[str, Any]], list[int]]:
    """Returns a function from a row to its prompt's tokens. `encode_prompt` is `CausalEncoder.encode_prompt`."""
    try:
        row_format = detect_format(columns)
    except RowError:
        given = {role: names for role, names in columns.given.items() if role != "response"}
        # HumanEval's prompts are code to continue, not messages.
        reply = "canonical_solution" if "entry_point" in columns.names else "response"
        row_format = detect_format(Columns([row | {reply: _REPLY} for row in columns.rows], given))

    def prompt_in(row: dict[str, Any]) -> list[int]:
        row = {name: value for name, value in lift_request(row).items() if name not in VERDICTS}
        if "response" in row_format.columns and {"prompt", "messages"} & set(row_format.columns):
            row |= dict.fromkeys(row_format.columns["response"], _REPLY)
        elif "messages" in row_format.columns and row_format.kind == "chat":
            last = row_format.columns["messages"][-1]
            messages = read_messages(cell(row, last))
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            row[last] = [*messages, {"role": "assistant", "content": _REPLY}]
        record = row_format.read(row)
        if isinstance(record, Chat):
            return encode_prompt(record.messages[:-1], record.tools, template_args=record.template_args)
        if isinstance(record, Continuation | Document):
            return encode_prompt(record.prompt if isinstance(record, Continuation) else record.text, raw=True)
        unlabelled = len(list(takewhile(lambda label: label == IGNORED, record.labels)))
        return record.input_ids[: unlabelled or None]

    return prompt_in
