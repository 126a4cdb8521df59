"""Finds the `data` keys that a job sets and that would have no effect, so that they can be refused."""

import difflib
from collections.abc import Iterator, Sequence

from shardrun.trainer.config.data import Data
from shardrun.trainer.config.job import Job
from shardrun.trainer.data.columns import ignored_fields
from shardrun.trainer.data.prepare.survey import Survey
from shardrun.trainer.data.readers.rows import column_key
from shardrun.trainer.data.readers.sources import Part, split_kind
from shardrun.trainer.data.row_encoder import RowEncoder
from shardrun.trainer.util.errors import UserError

_TASK_KEYS = ("system", "train_on", "labels", "prefix", "max_target_length", "stride")
_BINARY = ("arrow", "workbook", "hub")


def _is_set(data: Data, key: str) -> bool:
    return getattr(data, key) != Data.model_fields[key].default


def _may_be_table(part: Part, survey: Survey) -> bool:
    is_passages = part.form == "text" and survey.encoder.plain_text == "passages"
    return part.form in ("table", "workbook", "text", None) and not is_passages


def _in_sources(survey: Survey) -> Iterator[str]:
    for index, source in enumerate(survey.sources):
        parts = [part for own, part in survey.parts if own == index]
        forms = {part.form for part in parts}
        idle = {
            "subset": source.subset and forms.isdisjoint(("hub", "workbook")),
            "revision": source.revision and "hub" not in forms,
            "encoding": source.encoding and forms.issubset(_BINARY),
            "header": source.header is not None and not any(_may_be_table(part, survey) for part in parts),
        }
        for key in filter(idle.__getitem__, idle):
            yield f"`{key}` has no meaning for {source.path}, a file of this kind. Remove it."
        if source.weight != 1 and survey.purpose != "train":
            yield f"`weight` is for training, and {source.path} is in data.{survey.purpose}. Remove it."


def idle_before_reading(job: Job, surveys: Sequence[Survey]) -> Iterator[str]:
    """Yields an error message for each key that has no effect on this task or on this kind of file."""
    data = job.data
    for key in _TASK_KEYS:
        if _is_set(data, key) and key not in surveys[0].encoder.own_keys:
            yield f"data.{key} has no meaning for {job.task}. Remove it, or set `task`."
    if data.stratify is True and data.problem == "regression":
        yield "data.stratify is for classes, and regression has none. Remove it, or set data.problem."
    parts = [(part, survey) for survey in surveys for _, part in survey.parts]
    if _is_set(data, "header") and not any(_may_be_table(*each) for each in parts):
        yield "data.header is for tables, such as .csv files, and the job reads none. Remove it."
    if _is_set(data, "encoding") and all(part.form in _BINARY for part, _ in parts):
        yield "data.encoding is for text files, and the job reads none. Remove it."
    for survey in surveys:
        yield from _in_sources(survey)


def _absent_fields(job: Job, surveys: Sequence[Survey]) -> Iterator[str]:
    checkers = [checker for survey in surveys for checker in survey.checkers]
    present = [column_key(use.name) for checker in checkers for use in checker.counter.uses.values()]
    keys = dict.fromkeys(ignored_fields(job), "data.ignore")
    keys |= {path: f"data.columns.{role}" for each in checkers for path, role in each.paths.items()}
    for path, key in keys.items():
        if all(path in each.missing for each in checkers if key == "data.ignore" or path in each.paths):
            nearest = difflib.get_close_matches(path, present, n=1)
            advice = f"Use {nearest[0]!r}, if that is the one" if nearest else "Remove it"
            yield f"{key} names {path!r}, which no row has. {advice}."


def idle_after_reading(job: Job, surveys: Sequence[Survey]) -> Iterator[str]:
    """Yields an error message for each key that has no effect on these rows. Call `Survey.take` first."""
    yield from _absent_fields(job, surveys)
    formats = [each for survey in surveys for each in survey.formats.values()]
    if job.data.system and not any("chat" in each.kind for each in formats):
        yield "data.system is for chats, and no row is one. Remove it, or write it into the rows."
    if job.data.train_on == "last" and all(each.kind in ("text", "token ids") for each in formats):
        yield "data.train_on is for replies, and no row has any. Remove it."
    is_ranked = any("scores" in each.columns or "winner" in each.columns for each in formats)
    for role in ("score", "winner"):
        if role in job.data.columns and not is_ranked:
            yield f"data.columns.{role} ranks replies, and no file has several for it to rank. Remove it."
    for survey in surveys:
        for index, part in survey.parts:
            asked = part.source.split
            # As in `datasets`, all of a lone file is its training split.
            is_divided = part.is_chosen_split or survey.divisions.get(index)
            if asked and split_kind(asked) != "train" and not is_divided:
                yield (
                    f"{part.source.path} has no split named {asked!r}. Remove `split` to take the whole file, or "
                    "name the column of its splits in data.columns.split."
                )


def refuse_idle_keys(encoder: RowEncoder, messages: Sequence[str]) -> None:
    """Raises `UserError` with the first message, unless the run has begun, since a resume could not remove the key."""
    if messages and not encoder.run_has_begun:
        raise UserError(messages[0])
