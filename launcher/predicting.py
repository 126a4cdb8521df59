"""`shardrun predict`: a run's model on a prompt, on a file, or in a conversation."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job, Source
from shardrun.trainer.data.columns import Columns, given_columns
from shardrun.trainer.data.encoding import FIRST_ROWS, Encoded
from shardrun.trainer.data.examples import Example
from shardrun.trainer.data.rows import Reading, RowError, SetAside, keyed
from shardrun.trainer.data.sources import Part, find_parts
from shardrun.trainer.data.text_files import detect_encoding, read_lines
from shardrun.trainer.evaluation.generation import Request, generate
from shardrun.trainer.evaluation.on_demand import load_runner
from shardrun.trainer.ranks import Ranks
from shardrun.trainer.tasks import load_task

if TYPE_CHECKING:
    from pathlib import Path

Answer = dict[str, Any]

_ROWS_AT_ONCE = 64


class Predictor:
    def __init__(self, job: Job, label_names: Sequence[str]) -> None:
        self.task = load_task(job)
        self.task.configure(label_names)
        self.encoding = self.task.encoding()

    def load(self) -> None:
        self._runner = load_runner(self.task, Ranks())

    def typed(self, text: Any, second: str | None = None) -> list[Encoded]:
        try:
            return self.task.typed_input(self.encoding, text, second)
        except (RowError, SetAside) as error:
            raise UserError(f"The input cannot be used: {error}.") from None

    def _rows_of(self, part: Part) -> Iterator[list[Encoded]]:
        given = given_columns(self.task.job, self.task.job.data.train[0])
        rows = part.rows(
            Reading(self.encoding.known_columns.union(*given.values()), self.encoding.plain_text)
        )
        first = list(islice(rows, FIRST_ROWS))
        if not first:
            raise UserError(f"{part.name} has no rows.")
        row = first[0]
        try:
            read = self.task.row_input(self.encoding, Columns(first, given))
            for row in chain(first, rows):
                yield read(keyed(row.values))
        except (RowError, SetAside) as error:
            raise UserError(f"{part.name}, {row.unit} {row.number}: {error}.") from None

    def from_file(self, path: Path) -> Iterator[list[Encoded]]:
        """A `.txt` file has one input on each line. Any other is read as training data is."""
        for part in find_parts(Source(path=str(path.absolute())), "test"):
            if part.path and part.path.suffix.lower() == ".txt":
                lines = read_lines(part.path, detect_encoding(part.path, Reading()))
                yield from (self.typed(line.rstrip("\n")) for line in lines if line.strip())
            else:
                yield from self._rows_of(part)

    def answers(self, inputs: Iterable[list[Encoded]]) -> Iterator[Answer]:
        runner, inputs = self._runner, iter(inputs)
        while rows := list(islice(inputs, _ROWS_AT_ONCE)):
            if self.task.generates:
                texts = generate(
                    self.task, runner.backend, [Request(row[0].input_ids) for row in rows], runner.budget
                )
                yield from ({"prediction": text} for text in texts)
                continue
            outputs = iter(runner.outputs([_example(window) for row in rows for window in row]))
            for row in rows:
                yield self.task.answer([(window.details, next(outputs).logits) for window in row])

    def converse(self, second: str | None) -> None:
        """A chat model is given the conversation so far. An empty line starts a new one."""
        chats = self.task.job.task == "causal-lm" and self.task.vocabulary.template
        history: list[dict[str, str]] = []
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "")
            except (EOFError, KeyboardInterrupt):
                return
            history = [*history, {"role": "user", "content": line}] if line.strip() else []
            if history:
                (answer,) = self.answers([self.typed(history if chats else line, second)])
                print(self.task.in_words(answer), flush=True)
                history.append({"role": "assistant", "content": answer["prediction"]})


def _example(window: Encoded) -> Example:
    types = None if window.token_type_ids is None else np.array(window.token_type_ids)
    return Example(np.array(window.input_ids), np.array(window.labels), types)
