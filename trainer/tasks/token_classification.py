"""Token classification: a tag for each word, such as named entities in IOB form."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.labels.classes import ClassEncoder, written_label
from shardrun.trainer.data.labels.spans import are_spans, tagged_words, word_places
from shardrun.trainer.data.labels.windows import Framed, frame, window_overlap
from shardrun.trainer.data.prepare.first_look import decide_from_rows
from shardrun.trainer.data.prepare.survey import Survey
from shardrun.trainer.data.readers.rows import RowError, SetAside, as_text, cell, structured
from shardrun.trainer.data.row_encoder import ColumnFormat, Encoded, EncodedRow, Piece, Roles
from shardrun.trainer.evaluation.metrics import EntityMetric, Metric, Scored
from shardrun.trainer.evaluation.predictor import Details, LogitsPredictor
from shardrun.trainer.model.forward.padded import EncoderForward
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.tasks.base import Task

_TOKENS = ("tokens", "words", "sentence", "text")
_TAGS = ("ner_tags", "tags", "labels", "ner", "label", "pos_tags", "upos", "entities", "spans")
_SPANS = "text with character spans"
_INSIDE_A_WORD = "a span starts or ends inside a word, which is cut there"
_NUMBERED = "the tags are numbers. Entity scores need their names, in order, as data.labels."


class _TaggedSentence(NamedTuple):
    words: list[str]
    tags: list[str]
    has_cut_word: bool = False


def _items(row: dict[str, Any], column: str) -> list[Any]:
    value = structured(cell(row, column))
    return value if isinstance(value, list) else as_text(value, repr(column)).split()


def _read(row: dict[str, Any], columns: Roles) -> _TaggedSentence:
    words = [as_text(word, "a token") for word in _items(row, columns["tokens"][0])]
    tags = [written_label(tag, columns["tags"][0]) for tag in _items(row, columns["tags"][0])]
    if len(words) != len(tags) or not all(tags):
        raise RowError(
            f"there are {len(words)} tokens and {sum(map(bool, tags))} tags. Give one tag for each token"
        )
    if not words:
        raise SetAside("the sentence is empty")
    return _TaggedSentence(words, tags)


def _read_spans(row: dict[str, Any], columns: Roles) -> _TaggedSentence:
    text_column, span_column = columns["tokens"][0], columns["tags"][0]
    text, spans = as_text(cell(row, text_column), repr(text_column)), structured(row.get(span_column)) or []
    if not isinstance(spans, list):
        raise RowError(f"{span_column!r} is not a list of spans, as it is in the first rows. Correct it")
    if not text.strip():
        raise SetAside("the sentence is empty")
    return _TaggedSentence(*tagged_words(text, spans))


def as_iob2(tags: Sequence[str]) -> list[str]:
    """Converts tags to IOB2, in which every entity starts with `B-`. IOB1 starts most entities with `I-`."""
    before = ["O", *tags]
    return [
        f"B{tag[1:]}" if tag.startswith("I-") and previous not in (tag, f"B{tag[1:]}") else tag
        for previous, tag in zip(before, tags, strict=False)
    ]


class TaggingEncoder(ClassEncoder):
    """Cuts a sentence into overlapping windows. Each word's tag is the label of its first token in one of them."""

    known_columns = frozenset((*_TOKENS, *_TAGS))
    plain_text = "conll"
    own_keys = ("labels", "stride")

    def row_format(self, columns: Columns) -> ColumnFormat:
        columns.only(("tokens", "tags"), self.job.task)
        window_overlap(self)
        roles = {"tokens": columns.require("tokens", _TOKENS), "tags": columns.require("tags", _TAGS)}
        if any(are_spans(structured(row.get(roles["tags"][0]))) for row in columns.rows):
            # Tools that export spans often add a list of tokens, to which the offsets do not refer.
            roles["tokens"] = columns.require("tokens", ("text", "sentence"))
            return ColumnFormat(_SPANS, roles, _read_spans)
        first = structured(columns.rows[0].get(roles["tags"][0]))
        numbered = isinstance(first, list) and any(str(tag).isdigit() for tag in first)
        named = self.job.data.labels or self._model_labels()
        return ColumnFormat("tagged words", roles, _read, _NUMBERED if numbered and not named else None)

    def labels_of(self, record: _TaggedSentence) -> list[str]:
        return record.tags if self.job.data.labels else as_iob2(record.tags)

    def order(self, name: str) -> tuple[Any, ...]:
        return (-1,) if name == "O" else (2, name[2:], name) if name[1:2] == "-" else super().order(name)

    def _frame(self, words: Sequence[str]) -> tuple[Framed, dict[int, int]]:
        """The sentence's tokens, and the first token of each word that has any."""
        # Joined by spaces, the words get the tokens that they have in running text.
        framed = frame(self.tokenizer.hf, " ".join(words))
        limits = list(accumulate(len(word) + 1 for word in words))
        firsts: dict[int, int] = {}
        for position, (_, end) in enumerate(framed.offsets):
            firsts.setdefault(bisect_right(limits, end), position)
        return framed, firsts

    def encode_input(self, words: Sequence[str]) -> list[Encoded]:
        """Encodes unlabelled windows. `details["word_ids"]` has each word's index at the token that predicts it."""
        filler = self.tokenizer.hf.unk_token or "?"
        words = [word.strip() or filler for word in words]
        try:
            framed, firsts = self._frame(words)
        except SetAside:
            firsts = {}
        if len(firsts) < len(words):
            # The tokenizer drops some words whole, such as a zero-width space. Each still needs a tag.
            framed, firsts = self._frame([word if at in firsts else filler for at, word in enumerate(words)])
        starts, total = list(firsts.values()), len(framed.offsets)
        room = self.max_length - framed.frame_length
        overlap = min(window_overlap(self), room - 1)
        windows, start, owned = [], 0, 0
        while owned < len(starts):
            stop = min(start + room, total)
            # Of the words that two windows share, each goes to the one in which it has more context.
            limit = len(starts) if stop == total else max(owned + 1, bisect_left(starts, stop - overlap // 2))
            ids, types = framed.window(start, stop)
            word_ids: list[int | None] = [None] * len(ids)
            for word in range(owned, limit):
                word_ids[framed.first + starts[word] - start] = word
            windows.append(Encoded(ids, [IGNORED] * len(ids), 0, types, {"word_ids": word_ids}))
            owned = limit
            if owned < len(starts):
                start = starts[min(owned, bisect_left(starts, max(stop - overlap, starts[owned] - room + 1)))]
        return windows

    def encode(self, record: _TaggedSentence, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        written = [self.label_name(tag, label_ids) for tag in record.tags]
        tags = as_iob2(written)
        # A list of labels with no `B-` tags means that entities are marked by `I-` alone.
        trained = [tag if tag in label_ids else old for tag, old in zip(tags, written, strict=True)]
        ids = [self.label_id(tag, label_ids, scored) for tag in trained]
        examples = []
        for window in self.encode_input(record.words):
            labels = [IGNORED if word is None else ids[word] for word in window.details["word_ids"]]
            details = {**window.details, "words": record.words, "tags": tags}
            count = len(labels) - labels.count(IGNORED)
            examples.append(replace(window, labels=labels, label_count=count, details=details))
        notes = ["an entity starts with I-, as in IOB1, and is read as B-"] if trained != written else []
        if record.has_cut_word:
            notes.append(_INSIDE_A_WORD)
        return EncodedRow(examples, notes=notes)

    def _words(self, text: str) -> list[str]:
        if self.job.data.word_split == "punctuation":
            return [text[start:end] for start, end in word_places(text)]
        return text.split()

    def _windows(self, words: list[str]) -> list[Encoded]:
        if not words:
            raise SetAside("the sentence is empty")
        return [replace(each, details={**each.details, "words": words}) for each in self.encode_input(words)]

    def encode_typed(self, text: str, second: str | None) -> list[Encoded]:
        return self._windows(self._words(text))

    def input_reader(self, columns: Columns) -> Callable[[dict[str, Any]], list[Encoded]]:
        column = columns.require("tokens", _TOKENS)[0]

        def read(row: dict[str, Any]) -> list[Encoded]:
            value = structured(cell(row, column))
            if isinstance(value, list):
                return self._windows([as_text(word, "a token") for word in value])
            return self.encode_typed(as_text(value, repr(column)), None)

        return read

    def pieces(self, example: Example, label_names: Sequence[str]) -> list[Piece]:
        ids, special = example.input_ids.tolist(), set(self.tokenizer.hf.all_special_ids)
        starts = np.flatnonzero(example.labels != IGNORED).tolist()
        closing = next((at for at in range(starts[-1] + 1, len(ids)) if ids[at] in special), len(ids))
        pieces = [Piece(self.decode(ids[: starts[0]]))]
        for start, end in pairwise([*starts, closing]):
            tag = label_names[int(example.labels[start])]
            pieces += [Piece(f" {self.decode(ids[start:end]).strip()}/"), Piece(tag, True)]
        return [*pieces, Piece(f" {self.decode(ids[closing:])}")]


class TagPredictor(LogitsPredictor):
    """Tags each word by its first token, and scores whole entities."""

    score_names = ("precision", "recall", "f1", "accuracy")

    def metrics(self) -> list[Metric]:
        return [EntityMetric()]

    def answer(self, windows: Sequence[tuple[Details, np.ndarray]]) -> Scored:
        tags = [
            self.spec.config.id2label[int(logits[position].argmax())]
            for details, logits in windows
            for position, word in enumerate(details["word_ids"])
            if word is not None
        ]
        return {"prediction": tags, "words": windows[0][0]["words"]}

    def shown(self, example: Example, details: Details) -> Scored:
        return {"input": " ".join(details["words"]), "reference": details["tags"]}

    def in_words(self, answer: Scored) -> str:
        return "\n".join(
            f"{word}\t{tag}" for word, tag in zip(answer["words"], answer["prediction"], strict=True)
        )


def _resolve_keys(job: Job, spec: ModelSpec) -> dict[str, Any]:
    def decide(survey: Survey) -> dict[str, Any]:
        has_spans = any(row_format.kind == _SPANS for row_format in survey.formats.values())
        return {"data.word_split": "punctuation"} if has_spans else {}

    if job.data.word_split != "auto":
        return {}
    return decide_from_rows(TaggingEncoder(job, spec.tokenizer, spec.config), decide, only_formats=True)


TASK = Task(
    "AutoModelForTokenClassification",
    "TOKEN_CLS",
    TaggingEncoder,
    EncoderForward,
    TagPredictor,
    resolve_keys=_resolve_keys,
)
