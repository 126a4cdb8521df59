"""`shardrun predict`: a model on a prompt, on a file, or in a conversation."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from shardrun.trainer.config.data import Source
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.causal.encoder import CausalEncoder
from shardrun.trainer.data.chat.tools import Tool, read_tools
from shardrun.trainer.data.columns import ignored_fields, source_columns
from shardrun.trainer.data.field_paths import without_fields
from shardrun.trainer.data.readers.rows import Reading, RowError, SetAside, is_filled, keyed
from shardrun.trainer.data.readers.sources import Part, find_parts
from shardrun.trainer.data.readers.text_files import choose_encoding, read_lines
from shardrun.trainer.data.row_encoder import FIRST_ROWS, Encoded
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.distributed.seeding import seed_for
from shardrun.trainer.engine.inference import load_runner
from shardrun.trainer.generation.batches import GenerationRequest, generate_batch
from shardrun.trainer.resolving.job import resolve_model
from shardrun.trainer.resolving.spec import row_encoder
from shardrun.trainer.tasks import load_task
from shardrun.trainer.util.decoding import print_once, read_text
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.text_table import visible

Answer = dict[str, Any]

_ROWS_AT_ONCE = 64
_DEFAULT_TEMPERATURE = 0.8


def _write(text: str) -> None:
    print(visible(text) if sys.stdout.isatty() else text, end="", flush=True)


@dataclass(frozen=True)
class Asking:
    """The options of `predict` that apply only to models that generate text."""

    system: str | None = None
    tools: str | None = None
    """The tool definitions, as JSON text or as the path of a JSON file."""
    temperature: float | None = None
    samples: int = 1

    @property
    def sampling_temperature(self) -> float:
        """0 means greedy decoding."""
        default = _DEFAULT_TEMPERATURE if self.samples > 1 else 0.0
        return default if self.temperature is None else self.temperature

    def check(self, job: Job) -> None:
        """Raise `UserError` for an option that does not apply to the job's task, or conflicts with another."""
        if not job.traits.generates and (self.temperature is not None or self.samples > 1):
            raise UserError(f"--temperature and --samples are for generated text, and {job.task} has none.")
        if not job.traits.causal and (self.system or self.tools):
            raise UserError(f"--system and --tools are for chat models, not for {job.task}.")
        if self.samples < 1:
            raise UserError("--samples should be 1 or more.")
        if not 0 <= self.sampling_temperature < math.inf:
            raise UserError("--temperature should be a number such as 0.7.")
        if self.samples > 1 and not self.sampling_temperature:
            raise UserError("At temperature 0 all the --samples would be the same. Raise --temperature.")
        if self.sampling_temperature and job.eval.num_beams > 1:
            raise UserError("Sampling and beam search exclude each other. Pass --num-beams 1.")

    def read_tools(self) -> list[Tool]:
        if self.tools is None:
            return []
        try:
            is_json = self.tools.lstrip().startswith(("[", "{"))
            value = json.loads(self.tools if is_json else read_text(Path(self.tools)))
            tools = read_tools(value.get("tools", value) if isinstance(value, dict) else value)
        except (OSError, ValueError, RecursionError, RowError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(
                f"--tools cannot be read: {cause}. Give a JSON list of tools, or its file."
            ) from None
        if not all(isinstance(tool["function"], dict) and tool["function"].get("name") for tool in tools):
            raise UserError('--tools: a tool has no name. Write each as {"name": ..., "parameters": {...}}.')
        return tools


class LoadedModel:
    """A model that predicts. Inputs can be encoded and checked before `load` reads the weights."""

    def __init__(self, job: Job, label_names: Sequence[str], asking: Asking) -> None:
        job = job.updated({"data.system": asking.system}) if asking.system else job
        self.job, self.spec = job, resolve_model(job, label_names)
        self.encoder, self.predictor = row_encoder(job, self.spec), load_task(job).predictor(job, self.spec)
        self._asking, self._tools, self._asked = asking, asking.read_tools(), count()
        if (asking.system or self._tools) and self.spec.tokenizer.template is None:
            raise UserError("--system and --tools need a chat template, and this model has none.")

    def load(self) -> None:
        self._runner = load_runner(self.job, self.spec, Ranks())

    def encode_input(self, text: Any, second: str | None = None) -> list[Encoded]:
        """Encode a prompt or a conversation. `second` is a question's context, or the second text of a pair."""
        try:
            if self._tools and isinstance(self.encoder, CausalEncoder):
                prompt = text if second is None else f"{text}\n\n{second}"
                return [Encoded(self.encoder.encode_prompt(prompt, self._tools), [], 0)]
            return self.encoder.encode_typed(text, second)
        except (RowError, SetAside) as error:
            raise UserError(f"The input cannot be used: {error}.") from None

    def _with_tools(self, row: dict[str, Any]) -> dict[str, Any]:
        has_own = any(is_filled(row.get(name)) for name in ("tools", "functions"))
        return row | {"tools": self._tools} if self._tools and not has_own else row

    def _rows_of(self, part: Part) -> Iterator[list[Encoded]]:
        source = self.job.data.train[0]
        rows = part.rows(replace(self.encoder.reading(source), notify=print_once))
        first = list(islice(rows, FIRST_ROWS))
        if not first:
            raise UserError(f"{part.name} has no rows.")
        row, ignored = first[0], ignored_fields(self.job)
        try:
            read = self.encoder.input_reader(source_columns(self.job, source, first))
            for row in chain(first, rows):
                yield read(self._with_tools(without_fields(keyed(row.values), ignored)[0]))
        except (RowError, SetAside) as error:
            raise UserError(f"{part.name}, {row.unit} {row.number}: {error}.") from None

    def from_file(self, path: Path) -> Iterator[list[Encoded]]:
        """Yield each input of a file, encoded. A `.txt` file has one per line; others are read like training data."""
        for part in find_parts(Source(path=str(path.absolute())), "test", self.job.data.encoding):
            if part.path and part.path.suffix.lower() == ".txt":
                lines = read_lines(
                    part.path, choose_encoding(part.path, part.encoding, Reading(notify=print_once))
                )
                yield from (self.encode_input(line.rstrip("\n")) for line in lines if line.strip())
            else:
                yield from self._rows_of(part)

    def answers(self, inputs: Iterable[list[Encoded]]) -> Iterator[Answer]:
        """Yield the prediction for each encoded input, in order. Call `load` first."""
        inputs = iter(inputs)
        while rows := list(islice(inputs, _ROWS_AT_ONCE)):
            if not (temperature := self._asking.sampling_temperature):
                yield from self.predictor.predict(self._runner, rows)
                continue
            requests = [request for row in rows for request in self._requests(row)]
            texts = iter(self._runner.generate(self.job.eval, requests, temperature))
            for _ in rows:
                drawn = list(islice(texts, self._asking.samples))
                yield {"prediction": drawn[0]} | ({"samples": drawn} if len(drawn) > 1 else {})

    def _requests(self, row: list[Encoded]) -> list[GenerationRequest]:
        """Return one request per sample, seeded by the job's seed and the input's number so that it is repeatable."""
        number, samples = next(self._asked), range(self._asking.samples)
        seeds = [seed_for(self.job.train.seed, number, sample) for sample in samples]
        return [
            GenerationRequest(row[0].input_ids, seed if self._asking.sampling_temperature else None)
            for seed in seeds
        ]

    def show(self, row: list[Encoded]) -> Any:
        """Print the prediction for one input, streaming it if possible, and return it."""
        if not self.job.traits.generates or self.job.eval.num_beams > 1:
            (answer,) = self.answers([row])
            _write(self.predictor.in_words(answer) + "\n")
            return answer["prediction"]
        requests, texts = self._requests(row), []
        for number, request in enumerate(requests, 1):
            if len(requests) > 1:
                _write(f"--- sample {number} ---\n")
            texts += generate_batch(
                self._runner.objective.policy,
                self.job.eval,
                [request],
                self._asking.sampling_temperature,
                _write,
            )
            _write("\n")
        return texts[0]

    def converse(self, second: str | None) -> None:
        """Answer lines from stdin until it ends. A chat model sees the history, which an empty line resets."""
        chats = self.spec.tokenizer.template
        history: list[dict[str, str]] = []
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "")
            except (EOFError, KeyboardInterrupt):
                return
            history = [*history, {"role": "user", "content": line}] if line.strip() else []
            if history:
                reply = self.show(self.encode_input(history if chats else line, second))
                history.append({"role": "assistant", "content": reply})
