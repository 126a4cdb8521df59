"""The prompts in a file of causal-lm rows, whether or not the rows hold replies."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from shardrun.trainer.data.causal import CausalEncoding
from shardrun.trainer.data.causal_shapes import Chat, Continuation, Document, detect_shape
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.examples import IGNORED
from shardrun.trainer.data.messages import read_messages
from shardrun.trainer.data.rows import Row, RowError, cell

# Rows are read just as in training, so each is given a reply, which is then dropped.
_REPLY = "?"


def prompt_reader(encoding: CausalEncoding, columns: Columns) -> Callable[[dict[str, Any]], list[int]]:
    try:
        shape = detect_shape(columns)
    except RowError:
        given = {role: names for role, names in columns.given.items() if role != "response"}
        # HumanEval's prompts are code to continue, not messages.
        reply = "canonical_solution" if "entry_point" in columns.names else "response"
        shape = detect_shape(Columns([Row(row | {reply: _REPLY}, 0, "row") for row in columns.rows], given))

    def prompt_in(row: dict[str, Any]) -> list[int]:
        row = {name: value for name, value in row.items() if name not in ("label", "kto_tag")}
        if "response" in shape.columns and {"prompt", "messages"} & set(shape.columns):
            row |= dict.fromkeys(shape.columns["response"], _REPLY)
        elif "messages" in shape.columns:
            last = shape.columns["messages"][-1]
            messages = read_messages(cell(row, last))
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            row[last] = [*messages, {"role": "assistant", "content": _REPLY}]
        record = shape.read(row)
        if isinstance(record, Chat):
            return encoding.encode_prompt(record.messages[:-1], record.tools)
        if isinstance(record, Continuation | Document):
            return encoding.encode_prompt(
                record.prompt if isinstance(record, Continuation) else record.text, raw=True
            )
        unlabelled = len(list(takewhile(lambda label: label == IGNORED, record.labels)))
        return record.input_ids[: unlabelled or None]

    return prompt_in
