"""One class for a text or a pair of texts."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shardrun.trainer.data.classes import RESPELLED, ClassEncoding, written_label
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.encoding import ColumnShape, Encoded, EncodedRow, Roles
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.rows import RowError, SetAside, cell, joined_text
from shardrun.trainer.evaluation.tallies import Classes, Scored, Tally
from shardrun.trainer.tasks.base import Batch, Details, Losses, Piece
from shardrun.trainer.tasks.encoder import EncoderTask
from shardrun.trainer.tasks.padded import summed_cross_entropy, without_labels

_LABELS = (
    "label", "labels", "gold_label", "category", "class", "intent", "sentiment", "target", "topic", "tag",
    "label_text", "label_name",
)  # fmt: skip
_TEXTS = (
    "text", "sentence", "content", "review", "document", "comment", "message", "tweet", "utterance", "query",
    "question", "body", "input", "prompt", "title",
)  # fmt: skip
_PAIRS = (
    ("text", "text_pair"), ("sentence1", "sentence2"), ("sentence_1", "sentence_2"), ("premise", "hypothesis"),
    ("question1", "question2"), ("text1", "text2"), ("text_a", "text_b"), ("question", "sentence"),
    ("question", "passage"), ("query", "passage"), ("query", "document"),
)  # fmt: skip


class _Record(NamedTuple):
    text: str
    pair: str | None
    label: str


def _read(row: dict[str, Any], columns: Roles) -> _Record:
    column = columns["label"][0]
    value = cell(row, column)
    if isinstance(value, list) and len(value) > 1:
        raise RowError(f"{column!r} holds several labels, and a row can have only one. Keep one")
    label = written_label(next(iter(value), None) if isinstance(value, list) else value, column)
    if re.fullmatch(r"-?\d*\.\d+", label) and isinstance(value, float):
        raise RowError(
            f"the label {label} is a fraction, and regression is not supported. Use names or whole numbers"
        )
    text = joined_text(row, columns["text"])
    pair = joined_text(row, columns["text_pair"]) if "text_pair" in columns else None
    if not text or not label:
        raise SetAside(f"the {'label' if text else 'text'} is empty")
    return _Record(text, pair, label)


def _text_columns(columns: Columns, label: tuple[str, ...]) -> Roles:
    pairs = [] if "text" in columns.given else [pair for pair in _PAIRS if set(pair) <= set(columns.names)]
    others = [name for name in columns.names if name not in label]
    text = columns.require("text", pairs[0][:1] if pairs else others if len(others) == 1 else _TEXTS, label)
    pair = columns.find("text_pair", pairs[0][1:] if pairs else ())
    return {"text": text, **({"text_pair": pair} if pair else {})}


class ClassificationEncoding(ClassEncoding):
    known_columns = frozenset((*_LABELS, *_TEXTS, *(name for pair in _PAIRS for name in pair)))

    def shape(self, columns: Columns) -> ColumnShape:
        columns.only(("text", "text_pair", "label"), self.job.task)
        label = columns.require("label", _LABELS)
        if len(label) > 1:
            raise RowError(
                "data.columns.label names several columns, and a row can have only one label. Keep one"
            )
        return ColumnShape("labelled text", {**_text_columns(columns, label), "label": label}, _read)

    def labels_of(self, record: _Record) -> list[str]:
        return [record.label]

    def _tokenize(self, text: str, pair: str | None) -> tuple[Any, bool]:
        tokens = self.tokenizer(text, pair, verbose=False)
        if len(tokens["input_ids"]) <= self.max_length:
            return tokens, False
        return self.tokenizer(text, pair, truncation=True, max_length=self.max_length), True

    def encode_input(self, text: str, pair: str | None = None) -> Encoded:
        """An example without a label, to predict from."""
        tokens, _ = self._tokenize(text, pair)
        return Encoded(tokens["input_ids"], [IGNORED], 0, tokens.get("token_type_ids"))

    def encode(self, record: _Record, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        tokens, cut = self._tokenize(record.text, record.pair)
        if not tokens["input_ids"]:
            raise SetAside("the text is empty")
        name = self.label_name(record.label, label_ids)
        label = self.label_id(name, label_ids, scored)
        example = Encoded(
            tokens["input_ids"], [label], int(label != IGNORED), tokens.get("token_type_ids"), {"label": name}
        )
        respelled = name != record.label and name.casefold() == record.label.casefold()
        return EncodedRow([example], cut, [RESPELLED] * respelled)


class TextClassification(EncoderTask):
    auto_class = "AutoModelForSequenceClassification"
    peft_type = "SEQ_CLS"
    score_names = ("accuracy", "f1", "macro_f1")
    reads_first_token = True

    def encoding(self) -> ClassificationEncoding:
        return ClassificationEncoding(self.job, self.vocabulary, self.config)

    def configure(self, label_names: Sequence[str]) -> None:
        super().configure(label_names)
        self.config.problem_type = "single_label_classification"

    def pieces(self, example: Example) -> list[Piece]:
        label = self.config.id2label[int(example.labels[0])]
        return [Piece(f"{self.as_text(example.input_ids)}\n"), Piece(label, True)]

    def collate(self, examples: Sequence[Example]) -> Batch:
        return self.batch_of(examples, torch.tensor([int(example.labels[0]) for example in examples]))

    def loss(self, model: Any, inputs: dict[str, Any]) -> Losses:
        return summed_cross_entropy(model(**without_labels(inputs)).logits, inputs["labels"])

    def blank_example(self) -> Example:
        return Example(self.blank_tokens(), np.zeros(1, np.int64))

    def tallies(self) -> list[Tally]:
        return [Classes()]

    def answer(self, windows: Sequence[tuple[Details, Any]]) -> Scored:
        chance, best = torch.from_numpy(windows[0][1]).softmax(dim=0).max(dim=0)
        return {"prediction": self.config.id2label[int(best)], "score": round(float(chance), 4)}

    def shown(self, example: Example, details: Details) -> Scored:
        text = self.vocabulary.tokenizer.decode(example.input_ids, skip_special_tokens=True)
        return {"input": text, "reference": details["label"]}

    def typed_input(self, encoding: ClassificationEncoding, text: str, second: str | None) -> list[Encoded]:
        return [encoding.encode_input(text, second)]

    def row_input(
        self, encoding: ClassificationEncoding, columns: Columns
    ) -> Callable[[Details], list[Encoded]]:
        roles = _text_columns(columns, tuple(name for name in _LABELS if name in columns.names)[:1])
        return lambda row: [encoding.encode_input(*(joined_text(row, names) for names in roles.values()))]


TASK = TextClassification
