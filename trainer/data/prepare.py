"""From a job's sources to examples on disk: once, however many ranks and runs ask."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.job import Job, Source
from shardrun.trainer.data.cache import cached_folder, digest
from shardrun.trainer.data.encoding import ENCODER_VERSION, TOO_LONG, Encoding
from shardrun.trainer.data.examples import PreparedData
from shardrun.trainer.data.rows import listing
from shardrun.trainer.data.store import SplitWriter, StoredSplit, Tally
from shardrun.trainer.data.survey import HELD_OUT, KEPT, Survey, count
from shardrun.trainer.data.workers import encode_rows

_SPLITS = ("train", "eval", "test")
_PROGRESS_SECONDS = 10


def prepare_data(job: Job, encoding: Encoding) -> PreparedData:
    surveys = {
        name: Survey(encoding, sources, name) for name in _SPLITS if (sources := getattr(job.data, name))
    }
    folder = _prepared(job, encoding, surveys, None)
    found = json.loads((folder / "prepared.json").read_text())
    splits = {name: StoredSplit(folder / name) for name in found["splits"]}
    if job.eval.best and "eval" not in splits:
        raise UserError(
            "eval.best needs rows to score, and none are held out. Set data.eval_size or data.eval."
        )
    contents = {name: split.summary.fingerprint for name, split in splits.items()}
    fingerprint = digest([contents, found["label_names"], splits["train"].source_weights])
    notices = (*encoding.notices, *found["notices"])
    return PreparedData(
        splits["train"],
        splits.get("eval"),
        splits.get("test"),
        fingerprint,
        tuple(found["label_names"]),
        notices,
    )


def prepare_split(
    job: Job,
    encoding: Encoding,
    sources: Sequence[Source | str],
    label_names: Sequence[str] = (),
    *,
    notify: Callable[[str], None] = lambda notice: None,
) -> StoredSplit:
    """Other rows to score, with the classes that the model was trained on. `notify` is given each notice."""
    sources = [Source(path=source) if isinstance(source, str) else source for source in sources]
    folder = _prepared(job, encoding, {"eval": Survey(encoding, sources, "eval")}, list(label_names))
    for notice in json.loads((folder / "prepared.json").read_text())["notices"]:
        notify(notice)
    return StoredSplit(folder / "eval")


def _prepared(
    job: Job, encoding: Encoding, surveys: dict[str, Survey], label_names: list[str] | None
) -> Path:
    options = job.data.model_dump(exclude={*_SPLITS, "shuffle"})
    sources = {name: survey.identity() for name, survey in surveys.items()}
    # The order of a template's arguments is that of the keys it writes, so it is kept out of the sorting.
    key = [ENCODER_VERSION, json.dumps(encoding.settings(), default=str), options, sources, label_names]
    return cached_folder(key, lambda folder: _write(folder, job, encoding, surveys, label_names))


def _write(
    folder: Path, job: Job, encoding: Encoding, surveys: dict[str, Survey], label_names: list[str] | None
) -> None:
    heard: dict[str, None] = {}
    for survey in surveys.values():
        survey.take(heard.setdefault)
    notices = list(heard)
    if "train" in surveys:
        surveys["train"].draw(job.data)
        label_names = encoding.label_names(surveys["train"].labels)
    label_ids = {name: index for index, name in enumerate(label_names or ())}
    splits = []
    for purpose, survey in surveys.items():
        if unknown := sorted(
            name for name in survey.labels if encoding.label_name(name, label_ids) not in label_ids
        ):
            notices.append(
                f"{purpose}: the training data never has {listing(unknown)}, so the model cannot predict it. "
                "It is scored as missed."
            )
        names = {KEPT: purpose} | ({HELD_OUT: "eval"} if HELD_OUT in survey.fates else {})
        with ExitStack() as stack:
            writers = {
                name: stack.enter_context(SplitWriter(folder / name, survey.summary(fate == KEPT)))
                for fate, name in names.items()
            }
            _encode(survey, names, label_ids, writers)
            for fate, name in names.items():
                writer = writers[name]
                if fate == KEPT:
                    _refuse_if_mostly_lost(writer, survey, encoding)
                writer.finish()
                notices += _notices(name, writer, encoding)
                splits += [name] * bool(writer.examples)
    found = {"splits": splits, "label_names": label_names, "notices": notices}
    (folder / "prepared.json").write_text(json.dumps(found))


def _encode(
    survey: Survey, names: dict[int, str], label_ids: dict[str, int], writers: dict[str, SplitWriter]
) -> None:
    total, done, shown_at = sum(map(survey.fates.count, names)), 0, time.monotonic()
    for result in encode_rows(survey.encoding, label_ids, survey.items(names)):
        for name, block in result.blocks.items():
            writers[name].append(block)
        for event in result.events:
            summary = writers[event.split].summary
            if event.kind == "cut":
                summary.cut = summary.cut or Tally(0, event.origin)
                summary.cut.rows += 1
            else:
                count(getattr(summary, event.kind), event.reason, event.origin)
        done += result.rows
        if time.monotonic() - shown_at > _PROGRESS_SECONDS:
            shown_at = time.monotonic()
            print(
                f"Tokenizing data.{survey.purpose}: {done:,} of {total:,} rows", file=sys.stderr, flush=True
            )


def _refuse_if_mostly_lost(writer: SplitWriter, survey: Survey, encoding: Encoding) -> None:
    rows, set_aside = survey.fates.count(KEPT), writer.summary.set_aside
    too_long = set_aside.get(TOO_LONG)
    if too_long and 2 * too_long.rows > rows:
        raise UserError(
            f"In {too_long.rows:,} of the {rows:,} rows of data.{survey.purpose}, no whole reply fits within "
            f"{encoding.max_length:,} tokens (first: {too_long.first}). Raise data.max_length, or shorten the rows."
        )
    if not writer.examples:
        reasons = "; ".join(f"{reason} ({tally.first})" for reason, tally in set_aside.items())
        raise UserError(f"No row of data.{survey.purpose} can be used: {reasons}. Check the data.")


def _notices(name: str, writer: SplitWriter, encoding: Encoding) -> list[str]:
    def line(tally: Tally, text: str) -> str:
        rows = "1 row" if tally.rows == 1 else f"{tally.rows:,} rows"
        return f"{name}: {rows}{text} (first: {tally.first})."

    summary = writer.summary
    return [
        *(line(tally, f" set aside, as {reason}") for reason, tally in summary.set_aside.items()),
        *([line(summary.cut, f" cut to fit {encoding.length_limits()}")] if summary.cut else []),
        *(line(tally, f" where {note}") for note, tally in summary.notes.items()),
    ]
