"""Turns a job's sources into examples on disk. The work is done once, however many ranks and runs ask for it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from shardrun.trainer.config.data import Source
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.examples import PreparedData
from shardrun.trainer.data.fields import FieldUse, unused_field_notices
from shardrun.trainer.data.prepare.bookmark import Bookmark
from shardrun.trainer.data.prepare.doubts import Doubts
from shardrun.trainer.data.prepare.idle_keys import idle_after_reading, idle_before_reading, refuse_idle_keys
from shardrun.trainer.data.prepare.store import RowCount, SplitWriter, StoredSplit
from shardrun.trainer.data.prepare.survey import HELD_OUT, KEPT, Survey, count
from shardrun.trainer.data.prepare.workers import encode_rows
from shardrun.trainer.data.readers.rows import listing
from shardrun.trainer.data.row_encoder import ENCODER_VERSION, TOO_LONG, RowEncoder
from shardrun.trainer.run.cache import cached_folder, digest, recall, remember
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.progress import activity, report
from shardrun.trainer.util.errors import UserError

_SPLITS = ("train", "eval", "test")


def prepare_data(job: Job, encoder: RowEncoder) -> PreparedData:
    """Returns the job's tokenized splits, from the cache if it has them."""
    doubts = Doubts(encoder.run_has_begun)
    surveys = {
        name: Survey(encoder, sources, name, doubts)
        for name in _SPLITS
        if (sources := getattr(job.data, name))
    }
    refuse_idle_keys(encoder, list(idle_before_reading(job, list(surveys.values()))))
    folder, found = _prepared(job, encoder, surveys, None)
    refuse_idle_keys(encoder, found["idle_keys"])
    splits = {name: StoredSplit(folder / name) for name in found["splits"]}
    if job.eval.tracked and "eval" not in splits:
        raise UserError(
            f"{job.eval.tracking_key} needs rows to score, and none are held out. Set data.eval_size or data.eval."
        )
    contents = {name: split.summary.fingerprint for name, split in splits.items()}
    fingerprint = digest([contents, found["label_names"], splits["train"].source_weights])
    notices = (*encoder.notices, *found["notices"], *_split_notices(encoder, splits["train"]))
    return PreparedData(
        splits["train"],
        splits.get("eval"),
        splits.get("test"),
        fingerprint,
        tuple(found["label_names"]),
        notices,
        digest([[part.checksum for _, part in survey.parts] for survey in surveys.values()]),
        tuple(found.get("split_columns", ())),
        tuple(FieldUse(**use) for use in found["fields"]),
    )


def _split_notices(encoder: RowEncoder, train: StoredSplit) -> list[str]:
    """Returns the encoder's notices about the training split. They are cached, since they may read every example."""
    key = ["split notices", train.summary.fingerprint, encoder.settings(), encoder.job.objective.options]
    if (notices := recall(key)) is None:
        remember(key, notices := encoder.split_notices(train))
    return notices


def prepare_split(
    job: Job,
    encoder: RowEncoder,
    sources: Sequence[Source | str],
    label_names: Sequence[str] = (),
    *,
    notify: Callable[[str], None] = lambda notice: None,
) -> StoredSplit:
    """Tokenizes other sources for scoring, with the model's classes. `notify` gets each notice for the user."""
    sources = [Source(path=source) if isinstance(source, str) else source for source in sources]
    survey = Survey(encoder, sources, "eval", Doubts(encoder.run_has_begun and _are_of_run(job, sources)))
    folder, found = _prepared(job, encoder, {"eval": survey}, list(label_names))
    for notice in found["notices"]:
        notify(notice)
    return StoredSplit(folder / "eval")


def _are_of_run(job: Job, sources: Sequence[Source]) -> bool:
    data = RunFolder.of(job).read_job().data
    return all(source in (*data.train, *data.eval, *data.test) for source in sources)


def _prepared(
    job: Job, encoder: RowEncoder, surveys: dict[str, Survey], label_names: list[str] | None
) -> tuple[Path, dict[str, Any]]:
    """Returns the cache's folder of examples, filling it if need be, and the contents of its `prepared.json`."""
    options = job.data.model_dump(exclude={*_SPLITS, "shuffle"})
    sources = {name: survey.identity() for name, survey in surveys.items()}
    # The settings are serialized first, unsorted, since the order of a template's arguments can change its text.
    key = [ENCODER_VERSION, json.dumps(encoder.settings(), default=str), options, sources, label_names]
    folder = cached_folder(key, lambda new: _write(new, job, encoder, surveys, label_names), job.output)
    found = json.loads((folder / "prepared.json").read_text())
    # A run that has begun may have filled the cache with rows that a new run must refuse.
    doubts = Doubts(all(survey.doubts.are_waived for survey in surveys.values()))
    for message in found.get("doubts", ()):
        doubts.add(message)
    return folder, found | {"notices": [*doubts.notices, *found["notices"]]}


def _write(
    folder: Path, job: Job, encoder: RowEncoder, surveys: dict[str, Survey], label_names: list[str] | None
) -> None:
    distinct_notices: dict[str, None] = {}
    for survey in surveys.values():
        with activity(f"Reading data.{survey.purpose}"):
            survey.take(distinct_notices.setdefault)
    notices = list(distinct_notices)
    idle_keys = []
    if "train" in surveys:
        refuse_idle_keys(encoder, idle_keys := list(idle_after_reading(job, list(surveys.values()))))
        if job.data.eval and job.data.eval_size not in ("auto", 0):
            notices.append("data.eval takes the place of the hold-out that data.eval_size asks for.")
        surveys["train"].draw(job.data)
        label_names = encoder.label_names(surveys["train"].labels)
        notices += encoder.label_notices(label_names)
    label_ids = {name: index for index, name in enumerate(label_names or ())}
    splits = []
    for purpose, survey in surveys.items():
        unknown = sorted(
            name for name in survey.labels if encoder.label_name(name, label_ids) not in label_ids
        )
        if unknown:
            notices.append(
                f"{purpose}: the training data never has {listing(unknown)}, so the model cannot predict it. "
                "It is scored as missed."
            )
        names = {KEPT: purpose} | ({HELD_OUT: "eval"} if HELD_OUT in survey.row_uses else {})
        with Bookmark(folder, survey, names) as bookmark, activity(f"Tokenizing data.{purpose}"):
            _encode(survey, names, label_ids, bookmark)
            for row_use, name in names.items():
                writer = bookmark.writers[name]
                if row_use == KEPT:
                    _refuse_if_mostly_lost(writer, survey, encoder)
                writer.finish()
                notices += _notices(name, writer, encoder)
                if writer.examples:
                    splits.append(name)
    if job.traits.problems and label_names and "eval" in splits:
        notices += _unscored_classes(StoredSplit(folder / "eval"), label_names)
    fields = [
        use for survey in surveys.values() for each in survey.checkers for use in each.counter.uses.values()
    ]
    notices += unused_field_notices(fields)
    found = {
        "splits": splits,
        "label_names": label_names,
        "notices": notices,
        "idle_keys": idle_keys,
        "doubts": list(dict.fromkeys(each for survey in surveys.values() for each in survey.doubts.messages)),
        "split_columns": [d.column for survey in surveys.values() for d in survey.divisions.values() if d],
        "fields": [asdict(use) for use in fields],
    }
    (folder / "prepared.json").write_text(json.dumps(found))


def _unscored_classes(split: StoredSplit, names: Sequence[str]) -> list[str]:
    absent = [name for name, rows in zip(names, split.class_counts(len(names)), strict=True) if not rows]
    notice = (
        f"eval: no row has {listing(absent)}, so the scores cannot show whether the model finds "
        f"{'them' if len(absent) > 1 else 'it'}. Raise data.eval_size, or add such rows to data.eval."
    )
    return [notice] if absent else []


def _encode(survey: Survey, names: dict[int, str], label_ids: dict[str, int], bookmark: Bookmark) -> None:
    total, writers = sum(map(survey.row_uses.count, names)), bookmark.writers
    for result in encode_rows(survey.encoder, label_ids, islice(survey.items(names), bookmark.rows, None)):
        for name, block in result.blocks.items():
            writers[name].append(block)
        for event in result.events:
            summary = writers[event.split].summary
            if event.kind == "cut":
                summary.cut = summary.cut or RowCount(0, event.origin)
                summary.cut.rows += 1
            else:
                count(getattr(summary, event.kind), event.reason, event.origin)
        bookmark.advance(result.rows)
        report(f"{bookmark.rows:,} of {total:,} rows")


def _refuse_if_mostly_lost(writer: SplitWriter, survey: Survey, encoder: RowEncoder) -> None:
    rows, set_aside = survey.row_uses.count(KEPT), writer.summary.set_aside
    too_long = set_aside.get(TOO_LONG)
    if too_long and 2 * too_long.rows > rows:
        raise UserError(
            f"In {too_long.rows:,} of the {rows:,} rows of data.{survey.purpose}, no whole reply fits within "
            f"{encoder.max_length:,} tokens (first: {too_long.first}). Raise data.max_length, or shorten the rows."
        )
    if not writer.examples:
        reasons = "; ".join(f"{reason} ({counted.first})" for reason, counted in set_aside.items())
        raise UserError(f"No row of data.{survey.purpose} can be used: {reasons}. Check the data.")


def _notices(name: str, writer: SplitWriter, encoder: RowEncoder) -> list[str]:
    def line(counted: RowCount, text: str) -> str:
        rows = "1 row" if counted.rows == 1 else f"{counted.rows:,} rows"
        return f"{name}: {rows}{text} (first: {counted.first})."

    summary = writer.summary
    return [
        *(line(counted, f" set aside, as {reason}") for reason, counted in summary.set_aside.items()),
        *([line(summary.cut, f" cut to fit {encoder.length_limits()}")] if summary.cut else []),
        *(line(counted, f" where {note}") for note, counted in summary.notes.items()),
    ]
