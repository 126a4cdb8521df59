"""Sequence-to-sequence tasks with an encoder-decoder model: summaries, translations, rewrites."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardrun.trainer.batching.inputs import Inputs
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.fields import Assumption
from shardrun.trainer.data.languages import code_for, language_tags
from shardrun.trainer.data.prepare.first_look import decide_from_rows
from shardrun.trainer.data.prepare.survey import Survey
from shardrun.trainer.data.readers.rows import SetAside, cell, column_key, joined_text, keyed, structured
from shardrun.trainer.data.row_encoder import ColumnFormat, Encoded, EncodedRow, Piece, Roles, RowEncoder
from shardrun.trainer.evaluation.metrics import Metric
from shardrun.trainer.evaluation.predictor import TextGenerator
from shardrun.trainer.evaluation.text_overlap import ROUGE_NAMES, Bleu, Rouge
from shardrun.trainer.model.forward.base import LabelValues
from shardrun.trainer.model.forward.padded import (
    PaddedForward,
    label_log_probs,
    model_keywords,
)
from shardrun.trainer.model.spec import ModelSpec
from shardrun.trainer.tasks.base import Task
from shardrun.trainer.util.errors import UserError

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
    """Lifts the languages of a `translation` object to columns of the row."""
    languages = row.get("translation")
    if not isinstance(languages, dict):
        return row
    return {key: value for key, value in row.items() if key != "translation"} | keyed(languages)


def _sentences(value: Any) -> Any:
    """Parses a list of strings that a table's cell holds as text. Returns other values unchanged."""
    parsed = structured(value)
    are_texts = isinstance(parsed, list) and parsed and all(isinstance(each, str) for each in parsed)
    return parsed if are_texts else value


def _unnested_columns(columns: Columns) -> Columns:
    return Columns(map(_unnested, columns.rows), columns.given)


def _named_after(language: str | None) -> tuple[str, ...]:
    """The names that a column in this language may have."""
    return (column_key(language), language.partition("_")[0].casefold()) if language else ()


def _source_columns(columns: Columns, language: str | None) -> Roles:
    # Beside a `target`, a `source` is the text; elsewhere it often says where the row came from.
    usual = ("source", *_SOURCES) if "target" in columns.names else _SOURCES
    source = columns.require("source", (*_named_after(language), *usual))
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


class Seq2SeqEncoder(RowEncoder):
    """Gives one example for a row: the source's tokens as its input, and the first target's as its labels."""

    known_columns = frozenset((*_SOURCES, *_TARGETS))
    own_keys = ("prefix", "max_target_length")

    def row_format(self, columns: Columns) -> ColumnFormat:
        columns.only(("source", "target"), self.job.task)
        columns = _unnested_columns(columns)
        data = self.job.data
        source = _source_columns(columns, data.source_language)
        target = columns.require("target", (*_named_after(data.target_language), *_TARGETS), source["source"])
        roles, notice = {**source, "target": target}, self._language_notice()
        return ColumnFormat("text pairs", roles, _read, notice, assumption=Assumption("turns"))

    def _language_notice(self) -> str | None:
        data, hf = self.job.data, self.tokenizer.hf
        if not language_tags(hf) or (data.source_language and data.target_language):
            return None
        return (
            f"the source is tagged as {hf.src_lang} and the target as {hf.tgt_lang}. If they are in other "
            "languages, set data.source_language and data.target_language."
        )

    def length_limits(self) -> str:
        return f"{super().length_limits()} or data.max_target_length ({self._target_length:,})"

    @property
    def _target_length(self) -> int:
        positions = getattr(self.config, "max_position_embeddings", None)
        return min(self.job.data.max_target_length, positions or self.job.data.max_target_length)

    def _fitted(self, limit: int, **text: str) -> tuple[list[int], bool]:
        ids = self.tokenizer.hf(**text, verbose=False)["input_ids"]
        if len(ids) <= limit:
            return ids, False
        return self.tokenizer.hf(**text, truncation=True, max_length=limit)["input_ids"], True

    def encode_input(self, source: str) -> list[int]:
        """Tokenizes a source to generate from, with `data.prefix` and truncation as in training."""
        return self._fitted(self.max_length, text=self.job.data.prefix + source)[0]

    def encode(self, record: tuple[str, list[str]], label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        source, references = record
        ids, source_cut = self._fitted(self.max_length, text=self.job.data.prefix + source)
        labels, target_cut = self._fitted(self._target_length, text_target=references[0])
        eos = self.tokenizer.hf.eos_token_id
        if eos is not None and eos not in labels:
            labels = [*labels[: self._target_length - 1], eos]
        notes = [_REFERENCES] if len(references) > 1 and not scored else []
        if (unknown := self.tokenizer.hf.unk_token_id) != eos and unknown in labels:
            notes.append("the target has characters that the tokenizer lacks, so the model cannot write them")
        example = Encoded(ids, labels, len(labels), details={"references": references})
        return EncodedRow([example], source_cut or target_cut, notes)

    def encode_typed(self, text: str, second: str | None) -> list[Encoded]:
        return [Encoded(self.encode_input(text if second is None else f"{text}\n\n{second}"), [], 0)]

    def input_reader(self, columns: Columns) -> Callable[[dict[str, Any]], list[Encoded]]:
        roles = _source_columns(_unnested_columns(columns), self.job.data.source_language)
        return lambda row: self.encode_typed(_source(_unnested(row), roles), None)

    def pieces(self, example: Example, label_names: Sequence[str]) -> list[Piece]:
        return [Piece(f"{self.decode(example.input_ids)}\n"), Piece(self.decode(example.labels), True)]


class Seq2SeqForward(PaddedForward):
    """Runs an encoder on the source and a decoder on the labels, shifted by one."""

    def token_count(self, example: Example) -> int:
        return len(example.input_ids) + len(example.labels)

    def collate(self, examples: Sequence[Example]) -> tuple[Inputs, int]:
        labels = self.padded([example.labels for example in examples], IGNORED)
        inputs = self.padded_inputs(examples, labels)
        return inputs, inputs.input_ids.numel() + labels.numel()

    def log_probs(self, model: Any, inputs: Inputs) -> LabelValues:
        labels = inputs.labels.padded
        # Each family starts its decoder in its own way. Given labels, it would also compute a loss of its own.
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        decoder = {"decoder_input_ids": shift(labels=labels)} if shift else {"labels": labels}
        logits = model(**model_keywords(inputs), **decoder, use_cache=False).logits
        return label_log_probs(logits, inputs.labels)

    def dummy_example(self) -> Example:
        return Example(self.dummy_tokens(), self.dummy_tokens())


class TargetGenerator(TextGenerator):
    """Generates the target, and scores it against the references with ROUGE and BLEU."""

    score_names = (*ROUGE_NAMES, "bleu")

    def metrics(self) -> list[Metric]:
        return [Rouge(), Bleu()]


def _check_model(spec: ModelSpec) -> None:
    if not spec.config.is_encoder_decoder:
        raise UserError(
            f"seq2seq needs an encoder and a decoder, as T5 and BART have, and {spec.settings.name} is a "
            f"{spec.config.model_type}. For a decoder alone, set task=causal-lm."
        )


def _resolve_keys(job: Job, spec: ModelSpec) -> dict[str, Any]:
    """Resolves each `auto` language to the one that its column is named after, if all files agree."""
    tags = language_tags(spec.tokenizer.hf)
    roles = [role for role in ("source", "target") if tags and not getattr(job.data, f"{role}_language")]

    def decide(survey: Survey) -> dict[str, Any]:
        found = {}
        for role in roles:
            codes = {code_for(each.columns[role][0], tags) for each in survey.formats.values()}
            if len(codes - {None}) > 1:
                raise UserError(
                    f"The {role}s of data.train are in several languages ({', '.join(sorted(filter(None, codes)))}), "
                    "and a job has one pair. Train one pair at a time."
                )
            found[f"data.{role}_language"] = codes.pop() if len(codes) == 1 else None
        return {key: code for key, code in found.items() if code}

    if not roles:
        return {}
    return decide_from_rows(Seq2SeqEncoder(job, spec.tokenizer, spec.config), decide, only_formats=True)


TASK = Task(
    "AutoModelForSeq2SeqLM",
    "SEQ_2_SEQ_LM",
    Seq2SeqEncoder,
    Seq2SeqForward,
    TargetGenerator,
    check_model=_check_model,
    resolve_keys=_resolve_keys,
)
