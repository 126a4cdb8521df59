"""The job's `data` section. Each key's docstring is its entry in the reference and in the JSON Schema."""

# ruff: noqa: RUF012 (pydantic copies a mutable default)

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from shardrun.trainer.config.job_values import (
    Auto,
    AutoCount,
    AutoFlag,
    Count,
    EncodingName,
    Fraction,
    Positive,
    Text,
    Texts,
    Whole,
    expect,
    named,
)
from shardrun.trainer.config.section import Section

Role = Literal[
    "messages", "tools", "prompt", "response", "text", "text_pair", "label", "source", "target",
    "tokens", "tags", "question", "context", "answers", "chosen", "rejected", "score", "winner", "split", "mask",
]  # fmt: skip
Columns = dict[Role, Annotated[Text | list[Text], expect("a column's name or number, or a list of them")]]


class Source(Section):
    """One source of rows: local files or a Hub data set."""

    path: Text
    """A file, glob, folder, `save_to_disk` folder or Hub id."""
    subset: Text | None = None
    """The Hub data set's configuration, or a workbook's sheet."""
    split: Text | None = None
    """The split of a Hub data set, of a folder, or of a file that has a column of split names."""
    revision: Text | None = None
    """The Hub data set's branch, tag or commit."""
    columns: Columns = {}
    """Like `data.columns`, for this source only."""
    encoding: EncodingName | None = None
    """Like `data.encoding`, for this source only."""
    header: bool | None = None
    """Like `data.header`, for this source only."""
    weight: Positive = 1.0
    """Passes over this source in each epoch; 0.5 draws a new random half each epoch."""


Sources = Annotated[
    list[Source], BeforeValidator(named("path"), json_schema_input_type=str | Source | list[str | Source])
]


class Data(Section):
    """The data, and how its rows become examples."""

    train: Annotated[Sources, Field(min_length=1)]
    """The training data: a source or a list of them."""
    eval: Sources = []
    """The validation data, scored during training. Default: a random hold-out from `train`."""
    test: Sources = []
    """The test data, scored once at the end."""
    eval_size: Annotated[Auto | Whole | Fraction, expect("auto, a number of rows or a fraction")] = "auto"
    """The size of the hold-out, in rows or as a fraction. `auto` is 5%, at most 1,000 rows; 0 is none."""
    columns: Columns = {}
    """Maps a role, such as `prompt` or `score`, to its column or columns, by name or by number from 1."""
    ignore: Texts = []
    """Fields to leave out when rows are read, such as `votes` or `answers.votes`."""
    encoding: EncodingName | None = None
    """The encoding of text files, such as `cp1251` or `shift_jis`, if the detected one is wrong."""
    header: AutoFlag = "auto"
    """Whether a table has a header. With `false` its first row is data, and `data.columns` takes numbers."""
    system: Text | None = None
    """A system prompt for rows that have none."""
    train_on: Literal["replies", "last", "all"] = "replies"
    """Which tokens of a chat are trained: every reply, the last one, or all."""
    max_length: AutoCount = "auto"
    """The most tokens in an example. `auto` is the model's limit, at most 8,192, and 2,048 for plain text."""
    max_samples: Count | None = None
    """Trains on a random subset of this many rows."""
    shuffle: bool = True
    """Shuffles the examples anew each epoch; `false` keeps the file's order."""
    seed: Whole = 0
    """Seeds the hold-out and `max_samples`, so that runs with different `train.seed` use the same rows."""
    labels: Texts = []
    """Classification and tagging: the label names, in order. Default: those of the training data."""
    problem: Literal["auto", "single-label", "multi-label", "regression"] = "auto"
    """text-classification: the kind of label. `auto` detects it from the training labels."""
    stratify: AutoFlag = "auto"
    """text-classification: whether the hold-out is stratified by class. `auto` is on for a new run."""
    word_split: Literal["auto", "spaces", "punctuation"] = "auto"
    """Tagging: where `predict` cuts a text into words. `auto` is `punctuation` for character spans, else `spaces`."""
    source_language: Text | None = None
    """seq2seq with mBART, NLLB or M2M100: the source's language code. Default: from its column's name."""
    target_language: Text | None = None
    """The target's language code, in training and in generation. Default: from its column's name."""
    prefix: Text = ""
    """seq2seq: text put before each source, such as `summarize: `."""
    max_target_length: Count = 256
    """seq2seq: the most tokens in a target."""
    stride: Whole | None = None
    """Question answering and tagging: the overlap of windows. Default: a quarter of `max_length`, at most 128."""
