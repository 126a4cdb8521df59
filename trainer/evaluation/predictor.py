"""The interface through which evaluation and `shardrun predict` get a task's predictions and scores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.chat.messages import Message
from shardrun.trainer.data.examples import IGNORED, Example, Group, Split, examples_by_row
from shardrun.trainer.data.readers.rows import RowError
from shardrun.trainer.data.row_encoder import Encoded
from shardrun.trainer.data.scored_chats import ScoredChat
from shardrun.trainer.distributed.seeding import seed_for
from shardrun.trainer.evaluation import tool_calls
from shardrun.trainer.evaluation.hooks import sampling
from shardrun.trainer.evaluation.metrics import Metric, Scored
from shardrun.trainer.evaluation.runner import Runner
from shardrun.trainer.generation.batches import GenerationRequest
from shardrun.trainer.model.spec import ModelSpec

Details = dict[str, Any]
"""What the row encoder stored beside an example's tokens."""


class Predictor(ABC):
    """Makes one prediction for each row, from all the examples that the row gave.

    A task subclasses `LogitsPredictor` or `TextGenerator`. The methods that take a `runner` are collectives.
    """

    score_names: ClassVar[tuple[str, ...]]
    """The scores that an evaluation gives besides the loss and the hooks'."""

    def __init__(self, job: Job, spec: ModelSpec) -> None:
        self.job, self.spec = job, spec

    def metrics(self) -> list[Metric]:
        """New, empty metrics, which are given each of `predict_split`'s lines."""
        return []

    @abstractmethod
    def predict_split(
        self, runner: Runner, split: Split, rows: Sequence[Sequence[int]], logits: Mapping[int, np.ndarray]
    ) -> list[Scored]:
        """Predicts some rows of a split, and returns their lines of the predictions file. A collective.

        Each of `rows` lists one row's example indices. `logits` maps an example's index to its logits, and is
        empty for the tasks that generate. Ranks other than 0 may return nothing.
        """

    @abstractmethod
    def predict(self, runner: Runner, rows: Sequence[Sequence[Encoded]]) -> list[Scored]:
        """Returns a dict with a `prediction` for each row, given as its unlabelled examples. A collective."""

    def in_words(self, answer: Scored) -> str:
        """A prediction as `shardrun predict` prints it."""
        return str(answer["prediction"])


def _example(encoded: Encoded) -> Example:
    types = None if encoded.token_type_ids is None else np.array(encoded.token_type_ids)
    return Example(np.array(encoded.input_ids), np.array(encoded.labels), types)


class LogitsPredictor(Predictor):
    """Predicts from the logits of one forward pass."""

    @abstractmethod
    def answer(self, windows: Sequence[tuple[Details, np.ndarray]]) -> Scored:
        """One row's `prediction`, from the details and the logits, (..., classes), of each of its examples."""

    @abstractmethod
    def shown(self, example: Example, details: Details) -> Scored:
        """The row's `input` and its `reference` or `references`, from its first example."""

    def predict_split(
        self, runner: Runner, split: Split, rows: Sequence[Sequence[int]], logits: Mapping[int, np.ndarray]
    ) -> list[Scored]:
        if not runner.backend.ranks.is_main:
            return []
        scored = []
        for row in rows:
            windows = [(split.details(index), logits[index]) for index in row]
            shown = self.shown(split[row[0]], windows[0][0])
            scored.append({"origin": split.origin(row[0]), **shown, **self.answer(windows)})
        return scored

    def predict(self, runner: Runner, rows: Sequence[Sequence[Encoded]]) -> list[Scored]:
        examples = [_example(window) for row in rows for window in row]
        outputs = iter(runner.outputs([Group((example,), index) for index, example in enumerate(examples)]))
        return [self.answer([(window.details, next(outputs).logits[0]) for window in row]) for row in rows]


Generate = Callable[[Sequence[GenerationRequest], float], list[str]]
"""Gives a text for each request. The second argument is the temperature of the requests that have a seed."""


class TextGenerator(Predictor):
    """Predicts by generating text. An example's details hold its `reference` or `references`."""

    def __init__(self, job: Job, spec: ModelSpec) -> None:
        super().__init__(job, spec)
        self._checked: list[Split] = []

    def prompt_of(self, example: Example, details: Details) -> Sequence[int] | None:
        """The tokens to generate from, or None if the example has nothing to generate."""
        return example.input_ids.tolist()

    def scored_example(self, row: Sequence[int]) -> int:
        """Picks the example of a row that holds its reference. If a chat was split, that is its last part."""
        return row[-1]

    def check_lengths(self, split: Split, warn: Callable[[str], None]) -> None:
        """Warns, once for each split, of references that are longer than the model may write."""
        if any(split is other for other in self._checked):
            return
        self._checked.append(split)
        limit, lengths = self.job.eval.max_new_tokens, []
        for row in examples_by_row(split):
            index = self.scored_example(row)
            if (prompt := self.prompt_of(split[index], split.details(index))) is not None:
                start = 0 if self.spec.config.is_encoder_decoder else len(prompt)
                lengths.append(int(np.count_nonzero(split[index].labels[start:] != IGNORED)))
        if over := sum(length > limit for length in lengths):
            warn(
                f"{over:,} of {len(lengths):,} references are longer than eval.max_new_tokens ({limit}), so those "
                f"answers are cut and score too low. Set eval.max_new_tokens={max(lengths)} or more."
            )

    def predict_split(
        self, runner: Runner, split: Split, rows: Sequence[Sequence[int]], logits: Mapping[int, np.ndarray]
    ) -> list[Scored]:
        return self.predict_rows(split, rows, partial(runner.generate, self.job.eval))

    def _earlier_turns(self, chat: ScoredChat | None) -> list[tuple[Message, GenerationRequest]]:
        """The replies before the scored one, each with the request to write it. Only `tool_calls` needs them."""
        if chat is None or not self._scores_turns:
            return []
        turns = []
        for index in chat.replies[:-1]:
            with suppress(RowError):  # Some templates write nothing before a user has spoken.
                asked = chat.before(index)
                request = GenerationRequest(asked.prompt_ids(self.spec.tokenizer), chat=asked)
                turns.append((chat.messages[index], request))
        return turns

    @property
    def _scores_turns(self) -> bool:
        return any(hook.name == tool_calls.HOOK for hook in self.job.eval.hooks)

    def predict_rows(self, split: Split, rows: Sequence[Sequence[int]], write: Generate) -> list[Scored]:
        """Like `predict_split`, with the texts from `write`, which may ask a server."""
        samples, temperature = sampling(self.job)
        pending, requests = [], list[GenerationRequest]()
        for index in map(self.scored_example, rows):
            details = split.details(index)
            if (prompt := self.prompt_of(split[index], details)) is None:
                continue
            chat = ScoredChat.of(details)
            line = {
                "origin": split.origin(index),
                "input": self.spec.tokenizer.hf.decode(prompt, skip_special_tokens=True),
                **({"question": chat.question} if chat and chat.question else {}),
                "references": details.get("references") or [details["reference"]],
                "row": details["row"],
            }
            request = GenerationRequest(prompt, chat=chat and chat.before(-1))
            earlier = self._earlier_turns(chat)
            seeds = (seed_for(self.job.train.seed, index, sample) for sample in range(samples))
            requests += [request, *(request._replace(seed=seed) for seed in seeds)]
            requests += [each for _, each in earlier]
            pending.append((line, chat, [reply for reply, _ in earlier]))
        texts = iter(write(requests, temperature))
        for line, chat, replies in pending:
            line["prediction"], *drawn = islice(texts, 1 + samples)
            if drawn:
                line["samples"] = drawn
            if chat and self._scores_turns:
                written = [*islice(texts, len(replies)), line["prediction"]]
                template = chat.template(self.spec.tokenizer)
                pairs = zip([*replies, chat.messages[-1]], written, strict=True)
                line["turns"] = [tool_calls.scored_turn(template, reply, text) for reply, text in pairs]
        return [line for line, _, _ in pending]

    def predict(self, runner: Runner, rows: Sequence[Sequence[Encoded]]) -> list[Scored]:
        requests = [GenerationRequest(row[0].input_ids) for row in rows]
        return [{"prediction": text} for text in runner.generate(self.job.eval, requests)]
