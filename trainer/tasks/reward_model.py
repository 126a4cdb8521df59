"""A reward model: a decoder with a head that gives one score for a prompt and its reply."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardrun.trainer.data.causal.detection import detect_format
from shardrun.trainer.data.causal.records import Chat, Continuation, Document, Record
from shardrun.trainer.data.chat.messages import read_messages
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.preferences.encoders import RankedEncoder
from shardrun.trainer.data.preferences.ranked import detect_ranked, scoring_from
from shardrun.trainer.data.preferences.unpaired import without_verdicts
from shardrun.trainer.data.readers.rows import SetAside
from shardrun.trainer.data.row_encoder import TOO_LONG, Encoded, EncodedRow, Piece
from shardrun.trainer.evaluation.metrics import Metric, Scored
from shardrun.trainer.evaluation.predictor import Details, LogitsPredictor
from shardrun.trainer.model.forward.scores import PackedScoreForward
from shardrun.trainer.model.skeleton import empty_model
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.tasks.base import Task
from shardrun.trainer.util.errors import UserError


class RewardEncoder(RankedEncoder):
    """Gives each reply one label, which marks its last non-padding token: the one that Transformers scores too.

    Labels are unshifted, so the mark is one position after that token, and an example has one more label than tokens.
    """

    reads_margin = True

    def side(self, record: Record, scored: bool) -> EncodedRow:
        if (row := super().side(record, scored)).cut:
            raise SetAside(TOO_LONG)
        return row

    def _marked(self, example: Encoded) -> Encoded:
        ids, labels = example.input_ids, [IGNORED] * (len(example.input_ids) + 1)
        labels[1 + max((at for at, token in enumerate(ids) if token != self.tokenizer.pad_id), default=0)] = 0
        return replace(example, labels=labels, label_count=1)

    def encode(self, record: Any, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        row = super().encode(record, label_ids, scored)
        return replace(row, examples=list(map(self._marked, row.examples)))

    def _to_score(self, record: Record) -> Encoded:
        if isinstance(record, Chat):
            record = scoring_from(record, len(record.messages) - 1)
        record = Continuation("", record.text) if isinstance(record, Document) else record
        return self._marked(self.side(record, scored=False).examples[0])

    def encode_typed(self, text: Any, second: str | None) -> list[Encoded]:
        text = text if isinstance(text, str) else text[-1]["content"]
        if second is None:
            return [self._to_score(Continuation("", text))]
        if self.tokenizer.template is None:
            return [self._to_score(Continuation(text, second))]
        messages = [{"role": "user", "content": text}, {"role": "assistant", "content": second}]
        return [self._to_score(Chat(read_messages(messages)))]

    def input_reader(self, columns: Columns) -> Callable[[dict[str, Any]], list[Encoded]]:
        if not all(name in columns.names for name in columns.given.get("rejected", ())):
            columns = columns.without("chosen", "rejected")
        columns = columns.without("score", "winner")
        rivals_in_columns = set(columns.given.get("response", ())) <= set(columns.names)
        if ranked := detect_ranked(columns, rivals_in_columns=rivals_in_columns):
            return lambda row: list(map(self._to_score, ranked.as_written(row).sides))
        single = detect_format(columns)
        return lambda row: [self._to_score(single.read(without_verdicts(row)))]

    def pieces(self, example: Example, label_names: Sequence[str]) -> list[Piece]:
        return [Piece(self.decode(example.input_ids)), Piece("score", True)]


class RewardScale:
    """The mean and the standard deviation of all replies' scores, by which a user can normalize them."""

    def __init__(self) -> None:
        self._sums = np.zeros(3)

    def add(self, scored: Scored) -> None:
        scores = np.array(scored["prediction"], ndmin=1)
        self._sums += len(scores), scores.sum(), np.square(scores).sum()

    def scores(self) -> dict[str, float]:
        _, mean, squares = (self._sums / self._sums[0]).tolist()
        return {"reward_mean": mean, "reward_std": math.sqrt(max(squares - mean**2, 0.0))}


class RewardPredictor(LogitsPredictor):
    """Predicts a reply's score or, for a row with several replies, the list of their scores."""

    score_names = ("reward_mean", "reward_std")

    def metrics(self) -> list[Metric]:
        return [RewardScale()]

    def answer(self, windows: Sequence[tuple[Details, np.ndarray]]) -> Scored:
        scores = [float(str(logits[0])) for _, logits in windows]  # `str` gives a float32's shortest decimal.
        return {"prediction": scores if len(scores) > 1 else scores[0]}

    def shown(self, example: Example, details: Details) -> Scored:
        prompt = example.input_ids[: details.get("prompt_length")]
        text = self.spec.tokenizer.hf.decode(prompt, skip_special_tokens=True)
        return {"input": text, "reference": details.get("reference", "")}


def _check_model(spec: ModelSpec) -> None:
    if not hasattr(empty_model(spec), "score"):
        raise UserError(
            f"{spec.files.name} is a {spec.config.model_type} model, and a reward model must be a decoder, "
            "such as Llama or Qwen. Choose one."
        )


TASK = Task(
    "AutoModelForSequenceClassification",
    "SEQ_CLS",
    RewardEncoder,
    PackedScoreForward,
    RewardPredictor,
    {"num_labels": 1},
    _check_model,
)
