"""Text classification: one class for a text or a pair of texts."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.field_paths import as_number
from shardrun.trainer.data.labels.classes import RESPELLED, ClassEncoder, written_label
from shardrun.trainer.data.labels.problems import SEVERAL, are_vectors, detect_problem
from shardrun.trainer.data.prepare.first_look import decide_from_rows
from shardrun.trainer.data.prepare.survey import Survey
from shardrun.trainer.data.readers.rows import RowError, SetAside, joined_text, listing, structured
from shardrun.trainer.data.row_encoder import ColumnFormat, Encoded, EncodedRow, Piece, Roles
from shardrun.trainer.evaluation.metrics import ClassificationMetric, Metric, Scored
from shardrun.trainer.evaluation.predictor import Details, LogitsPredictor
from shardrun.trainer.model.forward.padded import EncoderForward
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.tasks.base import Task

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


_UNLABELLED = "-1"
_PROBLEM_TYPES = {"regression": "regression", "multi_label_classification": "multi-label"}


class LabelledText(NamedTuple):
    """One row. Its label is a class's name, a list of names for multi-label, or a number for regression."""

    text: str
    pair: str | None
    label: Any


def with_text(row: dict[str, Any], columns: Roles, label: Any) -> LabelledText:
    """Pairs the row's texts with its label. Raises `SetAside` if the text is empty or the label is None."""
    text = joined_text(row, columns["text"])
    pair = joined_text(row, columns["text_pair"]) if "text_pair" in columns else None
    if not text or label is None:
        raise SetAside(f"the {'label' if text else 'text'} is empty")
    return LabelledText(text, pair, label)


def one_label(row: dict[str, Any], columns: Roles) -> str | None:
    """The row's label as it is written, or None if it has none. Raises `RowError` if it has several."""
    column, *others = columns["label"]
    value = row.get(column)
    if others or (isinstance(value, list) and len(value) > 1):
        raise RowError(
            f"there are several labels in {listing(columns['label'])}. Set data.problem=multi-label"
        )
    return written_label(next(iter(value), None) if isinstance(value, list) else value, column) or None


def _read(row: dict[str, Any], columns: Roles, unlabelled: str | None) -> LabelledText:
    record = with_text(row, columns, one_label(row, columns))
    if record.label == unlabelled:
        raise SetAside(f"the label is {unlabelled}, which marks a row without one")
    return record


def _read_any_label(row: dict[str, Any], columns: Roles) -> LabelledText:
    value = structured(row.get(columns["label"][0]))
    several = len(columns["label"]) > 1 or (isinstance(value, list) and len(value) > 1)
    return with_text(row, columns, SEVERAL if several else one_label(row, columns))


def _numbers_in(value: Any) -> list[str]:
    """Splits a cell that may hold several numbers. If it has no decimal point, a comma is taken for a decimal comma."""
    if isinstance(value := structured(value), list):
        return [str(item) for item in value]
    text = "" if value is None else str(value)
    return re.split(r"[\s,;|]+" if "." in text else r"[\s;|]+", text.strip("[] "))


def _refuse_several_numbers(columns: Columns, label: tuple[str, ...], names: Sequence[str]) -> None:
    """Raises `RowError` if each row's label is a vector of amounts, since regression learns only one number."""
    cells = [[item for name in label for item in _numbers_in(row.get(name)) if item] for row in columns.rows]
    cells = [each for each in cells if each]
    is_amount = len(label) > 1 and any(
        (as_number(item) or 0) not in (0, 1) for each in cells for item in each
    )
    if not (is_amount or are_vectors(cells)) or set(chain(*cells)) <= set(names):
        return
    advice = (
        f"Train one at a time, as with data.columns.label={label[0]}"
        if len(label) > 1
        else "Put the one to learn in a column of its own. If they name classes, list those in data.labels"
    )
    raise RowError(f"each row has several numbers in {listing(label)}, and regression learns one. {advice}")


def _text_columns(columns: Columns, label: tuple[str, ...]) -> Roles:
    pairs = [] if "text" in columns.given else [pair for pair in _PAIRS if set(pair) <= set(columns.names)]
    others = [name for name in columns.names if name not in (*label, columns.split or "split")]
    text = columns.require("text", pairs[0][:1] if pairs else others if len(others) == 1 else _TEXTS, label)
    pair = columns.find("text_pair", pairs[0][1:] if pairs else ())
    return {"text": text, **({"text_pair": pair} if pair else {})}


class ClassificationEncoder(ClassEncoder):
    """Gives one example for a row, cut to the length limit, with its class as its one label."""

    known_columns = frozenset((*_LABELS, *_TEXTS, *(name for pair in _PAIRS for name in pair)))

    def roles(self, columns: Columns) -> Roles:
        columns.only(("text", "text_pair", "label"), self.job.task)
        label = columns.require("label", _LABELS)
        return {**_text_columns(columns, label), "label": label}

    def check_columns(self, columns: Columns) -> None:
        _refuse_several_numbers(columns, columns.find("label", _LABELS), self.job.data.labels)

    def row_format(self, columns: Columns) -> ColumnFormat:
        names = self.job.data.labels
        reader = partial(_read, unlabelled=_UNLABELLED if names and _UNLABELLED not in names else None)
        return ColumnFormat("labelled text", self.roles(columns), reader)

    def labels_of(self, record: LabelledText) -> list[str]:
        return [record.label]

    def label_notices(self, names: Sequence[str]) -> list[str]:
        if len(names) < 3 or self.job.data.labels or list(names) != list(map(str, range(-1, len(names) - 1))):
            return super().label_notices(names)
        return [
            f"The label {_UNLABELLED} is read as a class, with the id 0, so that the label 0 has the id 1. If it marks "
            f"rows without a label, set data.labels=[{','.join(names[1:])}], and they are set aside."
        ]

    def tokenize(self, text: str, pair: str | None) -> tuple[Any, bool]:
        """The tokens, and whether they were cut."""
        tokens = self.tokenizer.hf(text, pair, verbose=False)
        if len(tokens["input_ids"]) <= self.max_length:
            return tokens, False
        return self.tokenizer.hf(text, pair, truncation=True, max_length=self.max_length), True

    def encode_input(self, text: str, pair: str | None = None) -> Encoded:
        """An example without a label, to predict from."""
        tokens, _ = self.tokenize(text, pair)
        return Encoded(tokens["input_ids"], [IGNORED], 0, tokens.get("token_type_ids"))

    def encoded(
        self, record: LabelledText, labels: Sequence[int], label_count: int, shown: Any
    ) -> EncodedRow:
        """The row as one example with these labels. `shown` is its reference in the predictions file."""
        tokens, cut = self.tokenize(record.text, record.pair)
        if not tokens["input_ids"]:
            raise SetAside("the text is empty")
        types = tokens.get("token_type_ids")
        example = Encoded(tokens["input_ids"], labels, label_count, types, {"label": shown})
        return EncodedRow([example], cut)

    def encode(self, record: LabelledText, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        name = self.label_name(record.label, label_ids)
        label = self.label_id(name, label_ids, scored)
        respelled = name != record.label and name.casefold() == record.label.casefold()
        row = self.encoded(record, [label], int(label != IGNORED), name)
        return replace(row, notes=[RESPELLED]) if respelled else row

    def encode_typed(self, text: str, second: str | None) -> list[Encoded]:
        return [self.encode_input(text, second)]

    def input_reader(self, columns: Columns) -> Callable[[dict[str, Any]], list[Encoded]]:
        roles = _text_columns(columns, tuple(name for name in _LABELS if name in columns.names)[:1])
        return lambda row: [self.encode_input(*(joined_text(row, names) for names in roles.values()))]

    def pieces(self, example: Example, label_names: Sequence[str]) -> list[Piece]:
        label = label_names[int(example.labels[0])]
        return [Piece(f"{self.decode(example.input_ids)}\n"), Piece(label, True)]


class ClassForward(EncoderForward):
    """Runs a sequence classifier, whose logits are (examples, classes)."""

    reads_first_token = True

    def labels(self, examples: Sequence[Example]) -> torch.Tensor:
        return torch.tensor([int(example.labels[0]) for example in examples])

    def dummy_example(self) -> Example:
        return Example(self.dummy_tokens(), np.zeros(1, np.int64))


class ClassPredictor(LogitsPredictor):
    """Predicts the likeliest class, with its probability as the `score`."""

    score_names: ClassVar[tuple[str, ...]] = ("accuracy", "f1", "macro_f1")

    def metrics(self) -> list[Metric]:
        return [ClassificationMetric()]

    def answer(self, windows: Sequence[tuple[Details, np.ndarray]]) -> Scored:
        chance, best = torch.from_numpy(windows[0][1]).softmax(dim=0).max(dim=0)
        return {"prediction": self.spec.config.id2label[int(best)], "score": round(float(chance), 4)}

    def shown(self, example: Example, details: Details) -> Scored:
        text = self.spec.tokenizer.hf.decode(example.input_ids, skip_special_tokens=True)
        return {"input": text, "reference": details["label"]}


class _LabelReader(ClassificationEncoder):
    """Reads any label as it is written, for the survey that resolves `data.problem`."""

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"problem_type": self.config.problem_type}

    def row_format(self, columns: Columns) -> ColumnFormat:
        return ColumnFormat("labelled text", self.roles(columns), _read_any_label)


def _resolve_keys(job: Job, spec: ModelSpec) -> dict[str, Any]:
    def decide(survey: Survey) -> dict[str, Any]:
        models_problem = _PROBLEM_TYPES.get(spec.config.problem_type)
        return {"data.problem": detect_problem(survey.labels, job.data.labels, models_problem)}

    is_auto = job.data.problem == "auto" and job.traits.problems  # A task built on this one may have none.
    return decide_from_rows(_LabelReader(job, spec.tokenizer, spec.config), decide) if is_auto else {}


TASK = Task(
    "AutoModelForSequenceClassification",
    "SEQ_CLS",
    ClassificationEncoder,
    ClassForward,
    ClassPredictor,
    {"problem_type": "single_label_classification"},
    resolve_keys=_resolve_keys,
)
