"""The row encoders for ranked replies, unpaired replies, and the rows of the user's own objective."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardrun.trainer.config.job import Job
from shardrun.trainer.data.causal.detection import detect_format, holds_chats
from shardrun.trainer.data.causal.encoder import CausalEncoder
from shardrun.trainer.data.causal.records import Chat, Document, Record, record_size
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.examples import IGNORED, Group, Split
from shardrun.trainer.data.fields import RowFields
from shardrun.trainer.data.preferences import layouts
from shardrun.trainer.data.preferences.notices import balance_notices, length_notices
from shardrun.trainer.data.preferences.ranked import EQUAL, OTHER_PROMPTS, ROLES, Replies, detect_ranked
from shardrun.trainer.data.preferences.unpaired import (
    VERDICT_COLUMNS,
    UnpairedReply,
    detect_unpaired,
    without_verdicts,
)
from shardrun.trainer.data.readers.rows import RowError, SetAside, listing
from shardrun.trainer.data.row_encoder import TOO_LONG, Encoded, EncodedRow, Roles, RowFormat
from shardrun.trainer.data.row_sizes import check_sizes

MOST_REPLIES = 1024
_REWRITTEN = "the template rewrites earlier turns, so a side with several replies is not one sequence"
_REPEATED = "a reply repeats a better one, and is left out"
_TAKEN_APART = "the best reply of each row is taken as desirable, and the others as undesirable."


def _reply_start(example: Encoded) -> int:
    return next(at for at, label in enumerate(example.labels) if label != IGNORED)


def _with_prompt_labels(example: Encoded) -> Encoded:
    start = max(_reply_start(example), 1)
    labels = [*example.input_ids[:start], *example.labels[start:]]
    return replace(example, labels=labels, label_count=example.label_count + start - 1)


class RankedEncoder(CausalEncoder):
    """Gives one group for a row: an example for each reply, the best first, with the same prompt in each.

    If some replies are tied, the group's `levels` column holds the rank of each reply, from 0.
    """

    known_columns = CausalEncoder.known_columns | layouts.KNOWN_COLUMNS
    reads_margin = False

    def settings(self) -> dict[str, Any]:
        traits = self.job.objective.traits
        return super().settings() | {"rows": traits.rows, "trains_prompt": traits.trains_prompt}

    def row_format(self, columns: Columns) -> RowFormat:
        columns.only(ROLES, f"objective={self.job.objective.name}")
        if found := detect_ranked(columns, self.reads_margin, rivals_in_columns=True):
            return found
        if rivals := layouts.sibling_replies(columns):
            raise RowError(
                f"{self.job.objective.name} compares replies, and no column is named `chosen`. If the replies are in "
                f"{listing(rivals)}, set data.columns.response=[{','.join(rivals)}] with the best first, "
                "or with the column that names the best in data.columns.winner"
            )
        if listed := layouts.listed_replies(columns):
            raise RowError(
                f"{self.job.objective.name} compares replies, and no column is named `chosen` or `responses`. "
                f"If {listed!r} lists them, set data.columns.response={listed}"
            )
        has_verdict = not set(VERDICT_COLUMNS).isdisjoint(columns.names)
        hint = "; for one reply with a label, set objective=kto" if has_verdict else ""
        raise RowError(
            f"{self.job.objective.name} compares replies, but the file has {listing(columns.names)}, not `chosen` "
            "and `rejected` or a list of `responses`. Name them, as in data.columns.chosen=NAME "
            f"data.columns.rejected=NAME{hint}"
        )

    def check_row(self, row: dict[str, Any], row_format: RowFormat) -> None:
        if (count := layouts.count_replies(row, row_format.columns)) > MOST_REPLIES:
            raise RowError(
                f"the row has {count:,} replies, and the limit is {MOST_REPLIES:,}, since they are all "
                "compared in one batch. Keep fewer, or spread them over several rows"
            )

    def check_size(self, record: Any) -> None:
        if isinstance(record, Replies):
            check_sizes(list(map(record_size, record.sides)), self.max_length)
        else:
            super().check_size(record.record if isinstance(record, UnpairedReply) else record)

    def side(self, record: Record, scored: bool) -> EncodedRow:
        """Encodes one reply with its prompt as one example. If too long, token ids are cut, and text is set aside."""
        row = CausalEncoder.encode(self, record, {}, scored)
        if len(row.examples) > 1:
            raise SetAside(_REWRITTEN)
        if row.cut and isinstance(record, Chat):
            raise SetAside(TOO_LONG)
        return row

    def _fitting_sides(self, record: Replies, scored: bool) -> list[tuple[EncodedRow, float]]:
        found = []
        for side, score in zip(record.sides, record.scores, strict=True):
            try:
                found.append((self.side(side, scored), score))
            except SetAside as reason:
                if str(reason) != TOO_LONG:
                    raise
        if len({score for _, score in found}) < 2:
            raise SetAside(TOO_LONG)
        return found

    def encode(self, record: Any, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        sides = self._fitting_sides(record, scored)
        distinct: dict[tuple[int, ...], tuple[Encoded, float]] = {}
        for row, score in sides:
            distinct.setdefault(tuple(row.examples[0].input_ids), (row.examples[0], score))
        examples, scores = map(list, zip(*distinct.values(), strict=True))
        if len(places := sorted(set(scores), reverse=True)) < 2:
            raise SetAside(EQUAL)
        start = min(map(_reply_start, examples))
        if any(example.input_ids[:start] != examples[0].input_ids[:start] for example in examples):
            raise SetAside(OTHER_PROMPTS)
        columns: dict[str, Any] = {"margin": record.margin} if record.margin else {}
        if len(places) < len(scores):
            columns["levels"] = [places.index(score) for score in scores]
        if self.job.objective.traits.trains_prompt:
            columns["prompt_labels"] = [max(_reply_start(example) - 1, 0) for example in examples[:-1]] + [0]
            examples[:-1] = map(_with_prompt_labels, examples[:-1])
        notes = [*record.notes, *(note for row, _ in sides for note in row.notes)]
        if len(examples) < len(sides):
            notes.append(_REPEATED)
        cut = len(sides) < len(record.sides) or any(row.cut for row, _ in sides)
        examples[0] = replace(examples[0], columns=columns)
        return EncodedRow(examples, cut, list(dict.fromkeys(notes)), one_group=True)

    def input_reader(self, columns: Columns) -> Callable[[dict[str, Any]], list[Encoded]]:
        return super().input_reader(columns.without("chosen", "rejected", "label", "score", "winner"))

    def example_names(self, group: Group) -> Sequence[str]:
        count = len(group.examples)
        if count < 3:
            return ("chosen", "rejected") if count == 2 else ("",)
        return [f"place {level + 1} of {count}" for level in group.columns.get("levels", range(count))]

    def split_notices(self, train: Split) -> list[str]:
        return length_notices(train)


class UnpairedEncoder(RankedEncoder):
    """Gives a group of one example for each reply. Its `desirable` column holds the verdict.

    Its `room` column is the most tokens that a reply to that prompt can have within the length limit.
    """

    known_columns = RankedEncoder.known_columns.union(VERDICT_COLUMNS)

    def row_format(self, columns: Columns) -> RowFormat:
        columns.only((*ROLES, "label"), f"objective={self.job.objective.name}")
        if "label" not in columns.given and (found := detect_ranked(columns)):
            return replace(found, notice=_TAKEN_APART)
        return detect_unpaired(columns)

    def encode(self, record: Any, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        if isinstance(record, UnpairedReply):
            row, verdicts = self.side(record.record, scored), [record.desirable]
        else:
            row = super().encode(record, label_ids, scored)
            levels = row.examples[0].columns.get("levels", range(len(row.examples)))
            verdicts = [level == 0 for level in levels]
        examples = [
            replace(
                example,
                details=example.details if desirable else {},  # A bad reply is no reference for `eval.hooks`.
                columns={"desirable": desirable, "room": self.max_length - max(_reply_start(example), 1)},
            )
            for example, desirable in zip(row.examples, verdicts, strict=True)
        ]
        return EncodedRow(examples, row.cut, row.notes)

    def example_names(self, group: Group) -> Sequence[str]:
        return ["desirable" if group.columns["desirable"] else "undesirable"]

    def split_notices(self, train: Split) -> list[str]:
        options = self.job.objective.options
        return balance_notices(train, options["desirable_weight"], options["undesirable_weight"])


@dataclass(frozen=True)
class _WholeRows:
    """Wraps a format for the user's objective, which sees every column, so a bad verdict must not set a row aside."""

    inner: RowFormat
    notice: str | None = None

    @property
    def kind(self) -> str:
        return self.inner.kind

    @property
    def columns(self) -> Roles:
        return self.inner.columns

    def _seen(self, row: dict[str, Any]) -> dict[str, Any]:
        return without_verdicts(row) | {
            name: row[name] for names in self.columns.values() for name in names if name in row
        }

    def read(self, row: dict[str, Any]) -> Any:
        return self.inner.read(self._seen(row))

    def fields(self, row: dict[str, Any], record: Any) -> RowFields:
        found = self.inner.fields(self._seen(row), record)
        if isinstance(record, Replies) and found.assumption:
            return found  # The function is promised the best reply first.
        return RowFields(dict.fromkeys(found.columns, True), found.message_keys)


class AnyRowEncoder(RankedEncoder):
    """For the user's objective: a row is one group, of its ranked replies or else of its supervised examples."""

    keeps_rows = True

    def row_format(self, columns: Columns) -> RowFormat:
        return _WholeRows(detect_ranked(columns) or CausalEncoder.row_format(self, columns))

    def encode(self, record: Any, label_ids: Mapping[str, int], scored: bool) -> EncodedRow:
        if isinstance(record, Replies):
            return super().encode(record, label_ids, scored)
        row = CausalEncoder.encode(self, record, label_ids, scored)
        return replace(row, one_group=not isinstance(record, Document))

    def example_names(self, group: Group) -> Sequence[str]:
        count = len(group.examples)
        return [f"{number} of {count}" if count > 1 else "" for number in range(1, count + 1)]

    def split_notices(self, train: Split) -> list[str]:
        return []


def _compared_format(columns: Columns) -> RowFormat:
    return detect_ranked(columns, rivals_in_columns=True) or detect_format(columns.without("label"))


def holds_compared_chats(job: Job) -> bool:
    """Whether any of the job's data needs a chat template, for a job whose rows may be ranked or unpaired."""
    return holds_chats(job, _compared_format)
