"""A source text in, a target text out: summaries, translations, rewrites."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.encoding import ColumnShape, Encoded, EncodedRow, Encoding, Roles
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.rows import Row, SetAside, cell, joined_text, keyed, structured
from shardrun.trainer.evaluation.tallies import Tally
from shardrun.trainer.evaluation.text_overlap import ROUGE_NAMES, Bleu, Rouge
from shardrun.trainer.model.files import ModelFiles
from shardrun.trainer.tasks.base import Batch, Details, Losses, Piece
from shardrun.trainer.tasks.padded import PaddedTask, summed_cross_entropy, without_labels

_SOURCES = (
    "document", "article", "dialogue", "source_text", "input_text", "src", "instruction", "input", "inputs",
    "text", "source", "prompt", "question",
)  # fmt: skip
_TARGETS = (
    "target", "targets", "target_text", "tgt", "summary", "highlights", "output", "response", "completion",
    "answer", "translation", "references", "reference", "abstract",
)  # fmt: skip
_REFERENCES = "the target is a list, read as several references of which the first is trained"


def _unnested(row: dict[str, Any]) -> dict[str, Any]:
    """Translation data holds its languages one level down."""
    languages = row.get("translation")
    if not isinstance(languages, dict):
        return row
    return {key: value for key, value in row.items() if key != "translation"} | keyed(languages)


def _sentences(value: Any) -> Any:
    """A table's cell may hold its list as text."""
    parsed = structured(value)
    return (
        parsed if isinstance(parsed, list) and parsed and all(isinstance(s, str) for s in parsed) else value
    )


def _flat_columns(columns: Columns) -> Columns:
    return Columns([Row(_unnested(row), 0, "row") for row in columns.rows], columns.given)


def _source_columns(columns: Columns) -> Roles:
    # Beside a `target`, a `source` is the text; elsewhere it often says where the row came from.
    source = columns.require("source", ("source", *_SOURCES) if "target" in columns.names else _SOURCES)
    context = tuple(name for name in ("input", "context") if name in columns.names)
    continued = context and "source" not in columns.given and source[0] in ("instruction", "question")
    return {"source": source, **({"context": context} if continued else {})}


def _source(row: dict[str, Any], columns: Roles) -> str:
    names = [*columns["source"], *(name for name in columns.get("context", ()) if name in row)]
    return joined_text({name: _sentences(cell(row, name)) for name in names}, names)


def _read(row: dict[str, Any], columns: Roles) -> tuple[str, list[str]]:
    row = _unnested(row)
    source, targets = _source(row, columns), []
    for name in columns["target"]:
        value = cell(row, name)
        targets += [
            joined_text({name: item}, [name]) for item in (value if isinstance(value, list) else [value])
        ]
    if not source or not any(targets):
        raise SetAside(f"the {'target' if source else 'source'} is empty")
    return source, [target for target in targets if target]


class Seq2SeqEncoding(Encoding):
    known_columns = frozenset((*_SOURCES, *_TARGETS))
    labels_are_tokens = True

    def shape(self, columns: Columns) -> ColumnShape:
        columns.only(("source", "target"), self.job.task)
        columns = _flat_columns(columns)
        source = _source_columns(columns)
        roles = {**source, "target": columns.require("target", _TARGETS, source["source"])}
        return ColumnShape("text pairs", roles, _read)

    def length_limits(self) -> str:
        return f"{super().length_limits()} or data.max_target_length ({self._target_length:,})"

    @property
    def _target_length(self) -> int:
        positions = getattr(self.config, "max_position_embeddings", None)
        return min(self.job.data.max_target_length, positions or self.job.data.max_target_length)

    def _fitted(self, limit: int, **text: str) -> tuple[list[int], bool]:
        ids = self.tokenizer(**text, verbose=False)["input_ids"]
        if len(ids) <= limit:
            return ids, False
        return self.tokenizer(**text, truncation=True, max_length=limit)["input_ids"], True

    def encode_input(self, source: str) -> list[int]:
        """The tokens to generate from, with the prefix and the cut of training."""
        return self._fitted(self.max_length, text=self.job.data.prefix + source)[0]

    def encode(self, record: tuple[str, list[str]], label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        source, references = record
        ids, source_cut = self._fitted(self.max_length, text=self.job.data.prefix + source)
        labels, target_cut = self._fitted(self._target_length, text_target=references[0])
        eos = self.tokenizer.eos_token_id
        if eos is not None and eos not in labels:
            labels = [*labels[: self._target_length - 1], eos]
        notes = [_REFERENCES] * (len(references) > 1 and not scored)
        if (unknown := self.tokenizer.unk_token_id) != eos and unknown in labels:
            notes.append("the target has characters that the tokenizer lacks, so the model cannot write them")
        example = Encoded(ids, labels, len(labels), details={"references": references})
        return EncodedRow([example], source_cut or target_cut, notes)


class Seq2Seq(PaddedTask):
    auto_class = "AutoModelForSeq2SeqLM"
    peft_type = "SEQ_2_SEQ_LM"
    score_names = (*ROUGE_NAMES, "bleu")
    generates = True

    def __init__(self, job: Job, files: ModelFiles) -> None:
        super().__init__(job, files)
        if not self.config.is_encoder_decoder:
            raise UserError(
                f"seq2seq needs an encoder and a decoder, as T5 and BART have, and {job.model.name} is a "
                f"{self.config.model_type}. For a decoder alone, set task=causal-lm."
            )

    def encoding(self) -> Seq2SeqEncoding:
        return Seq2SeqEncoding(self.job, self.vocabulary, self.config)

    def token_count(self, example: Example) -> int:
        return len(example.input_ids) + len(example.labels)

    def pieces(self, example: Example) -> list[Piece]:
        return [Piece(f"{self.as_text(example.input_ids)}\n"), Piece(self.as_text(example.labels), True)]

    def collate(self, examples: Sequence[Example]) -> Batch:
        inputs = self.model_inputs(examples)
        inputs["labels"] = self.padded([example.labels for example in examples], IGNORED)
        return Batch(inputs, inputs["input_ids"].numel() + inputs["labels"].numel())

    def loss(self, model: Any, inputs: dict[str, Any]) -> Losses:
        labels = inputs["labels"]
        # Each family starts its decoder in its own way. Given labels, it would also compute a loss of its own.
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        decoder = {"decoder_input_ids": shift(labels=labels)} if shift else {"labels": labels}
        logits = model(**without_labels(inputs), **decoder, use_cache=False).logits
        return summed_cross_entropy(logits, labels)

    def blank_example(self) -> Example:
        return Example(self.blank_tokens(), self.blank_tokens())

    def tallies(self) -> list[Tally]:
        return [Rouge(), Bleu()]

    def typed_input(self, encoding: Seq2SeqEncoding, text: str, second: str | None) -> list[Encoded]:
        return [Encoded(encoding.encode_input(text if second is None else f"{text}\n\n{second}"), [], 0)]

    def row_input(self, encoding: Seq2SeqEncoding, columns: Columns) -> Callable[[Details], list[Encoded]]:
        roles = _source_columns(_flat_columns(columns))
        return lambda row: self.typed_input(encoding, _source(_unnested(row), roles), None)


TASK = Seq2Seq
