"""A tag for each word, such as named entities in IOB form."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardrun.trainer.data.classes import ClassEncoding, written_label
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.encoding import ColumnShape, Encoded, EncodedRow, Roles
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.rows import RowError, SetAside, as_text, cell, structured
from shardrun.trainer.data.windows import Framed, frame, window_overlap
from shardrun.trainer.evaluation.tallies import Entities, Scored, Tally
from shardrun.trainer.tasks.base import Batch, Details, Losses, Piece
from shardrun.trainer.tasks.encoder import EncoderTask
from shardrun.trainer.tasks.padded import summed_cross_entropy, without_labels

_TOKENS = ("tokens", "words", "sentence", "text")
_TAGS = ("ner_tags", "tags", "labels", "ner", "label", "pos_tags", "upos")
_NUMBERED = "the tags are numbers. Entity scores need their names, in order, as data.labels."


class _Record(NamedTuple):
    words: list[str]
    tags: list[str]


def _items(row: dict[str, Any], column: str) -> list[Any]:
    value = structured(cell(row, column))
    return value if isinstance(value, list) else as_text(value, repr(column)).split()


def _read(row: dict[str, Any], columns: Roles) -> _Record:
    words = [as_text(word, "a token") for word in _items(row, columns["tokens"][0])]
    tags = [written_label(tag, columns["tags"][0]) for tag in _items(row, columns["tags"][0])]
    if len(words) != len(tags) or not all(tags):
        raise RowError(
            f"there are {len(words)} tokens and {sum(map(bool, tags))} tags. Give one tag for each token"
        )
    if not words:
        raise SetAside("the sentence is empty")
    return _Record(words, tags)


def as_iob2(tags: Sequence[str]) -> list[str]:
    """IOB1 starts an entity with `I-`, unless one of its type comes just before."""
    before = ["O", *tags]
    return [
        f"B{tag[1:]}" if tag.startswith("I-") and previous not in (tag, f"B{tag[1:]}") else tag
        for previous, tag in zip(before, tags, strict=False)
    ]


class TaggingEncoding(ClassEncoding):
    known_columns = frozenset((*_TOKENS, *_TAGS))
    plain_text = "conll"

    def shape(self, columns: Columns) -> ColumnShape:
        columns.only(("tokens", "tags"), self.job.task)
        window_overlap(self)
        roles = {"tokens": columns.require("tokens", _TOKENS), "tags": columns.require("tags", _TAGS)}
        first = structured(columns.rows[0].get(roles["tags"][0]))
        numbered = isinstance(first, list) and any(str(tag).isdigit() for tag in first)
        named = self.job.data.labels or self._model_labels()
        return ColumnShape("tagged words", roles, _read, _NUMBERED if numbered and not named else None)

    def labels_of(self, record: _Record) -> list[str]:
        return record.tags if self.job.data.labels else as_iob2(record.tags)

    def order(self, name: str) -> tuple[Any, ...]:
        return (-1,) if name == "O" else (2, name[2:], name) if name[1:2] == "-" else super().order(name)

    def _frame(self, words: Sequence[str]) -> tuple[Framed, dict[int, int]]:
        """The sentence's tokens, and the first token of each word that has any."""
        # Joined by spaces, the words get the tokens that they have in running text.
        framed = frame(self.tokenizer, " ".join(words))
        limits = list(accumulate(len(word) + 1 for word in words))
        firsts: dict[int, int] = {}
        for position, (_, end) in enumerate(framed.offsets):
            firsts.setdefault(bisect_right(limits, end), position)
        return framed, firsts

    def encode_input(self, words: Sequence[str]) -> list[Encoded]:
        """Windows without labels. In `details["word_ids"]`, each word is at the one token that predicts it."""
        filler = self.tokenizer.unk_token or "?"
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

    def encode(self, record: _Record, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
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
        return EncodedRow(
            examples, notes=["an entity starts with I-, as in IOB1, and is read as B-"] * (trained != written)
        )


class TokenClassification(EncoderTask):
    auto_class = "AutoModelForTokenClassification"
    peft_type = "TOKEN_CLS"
    score_names = ("precision", "recall", "f1", "accuracy")

    def encoding(self) -> TaggingEncoding:
        return TaggingEncoding(self.job, self.vocabulary, self.config)

    def pieces(self, example: Example) -> list[Piece]:
        ids, special = example.input_ids.tolist(), set(self.vocabulary.tokenizer.all_special_ids)
        starts = np.flatnonzero(example.labels != IGNORED).tolist()
        closing = next((at for at in range(starts[-1] + 1, len(ids)) if ids[at] in special), len(ids))
        pieces = [Piece(self.as_text(ids[: starts[0]]))]
        for start, end in pairwise([*starts, closing]):
            tag = self.config.id2label[int(example.labels[start])]
            pieces += [Piece(f" {self.as_text(ids[start:end]).strip()}/"), Piece(tag, True)]
        return [*pieces, Piece(f" {self.as_text(ids[closing:])}")]

    def collate(self, examples: Sequence[Example]) -> Batch:
        return self.batch_of(examples, self.padded([example.labels for example in examples], IGNORED))

    def loss(self, model: Any, inputs: dict[str, Any]) -> Losses:
        return summed_cross_entropy(model(**without_labels(inputs)).logits, inputs["labels"])

    def blank_example(self) -> Example:
        return Example(self.blank_tokens(), np.zeros_like(self.blank_tokens()))

    def tallies(self) -> list[Tally]:
        return [Entities()]

    def answer(self, windows: Sequence[tuple[Details, Any]]) -> Scored:
        tags = [
            self.config.id2label[int(logits[position].argmax())]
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

    def _windows(self, encoding: TaggingEncoding, words: list[str]) -> list[Encoded]:
        if not words:
            raise SetAside("the sentence is empty")
        return [
            replace(each, details={**each.details, "words": words}) for each in encoding.encode_input(words)
        ]

    def typed_input(self, encoding: TaggingEncoding, text: str, second: str | None) -> list[Encoded]:
        return self._windows(encoding, text.split())

    def row_input(self, encoding: TaggingEncoding, columns: Columns) -> Callable[[Details], list[Encoded]]:
        column = columns.require("tokens", _TOKENS)[0]
        return lambda row: self._windows(encoding, [as_text(word, "a token") for word in _items(row, column)])


TASK = TokenClassification
