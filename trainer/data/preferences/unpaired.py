"""Reads rows that hold one reply, marked good or bad. Only what follows the user's last message is scored."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from shardrun.trainer.data.causal.detection import detect_format
from shardrun.trainer.data.causal.formats import CausalFormat, whole_numbers
from shardrun.trainer.data.causal.preferences import VERDICTS
from shardrun.trainer.data.causal.records import Chat, Record
from shardrun.trainer.data.chat.marked_parts import flag_value
from shardrun.trainer.data.columns import Columns
from shardrun.trainer.data.fields import RowFields, column_uses
from shardrun.trainer.data.preferences.ranked import replying, scoring_from
from shardrun.trainer.data.readers.rows import RowError, SetAside, is_filled
from shardrun.trainer.data.row_encoder import Roles

VERDICT_COLUMNS = (*VERDICTS, "desirable")
_ID_COLUMNS = {"prompt": ("prompt_ids",), "response": ("completion_ids",)}


class UnpairedReply(NamedTuple):
    """A causal-lm record in which only the last turn is trained, and whether that turn is a good one."""

    record: Record
    desirable: bool


def without_verdicts(row: dict[str, Any], *others: str) -> dict[str, Any]:
    """Removes the verdict columns from a row, so that the causal-lm readers do not set a bad reply aside."""
    return {name: value for name, value in row.items() if name not in (*VERDICTS, *others)}


@dataclass(frozen=True)
class UnpairedFormat:
    """The `RowFormat` of a file of replies with verdicts."""

    verdict: str
    """The verdict's column."""
    reply_format: CausalFormat | None
    """How the rest of a row is read. None for `prompt_ids` and `completion_ids`."""
    notice: str | None = None

    @property
    def kind(self) -> str:
        return f"unpaired {self.reply_format.kind if self.reply_format else 'token ids'}"

    @property
    def columns(self) -> Roles:
        return {**(self.reply_format.columns if self.reply_format else _ID_COLUMNS), "label": (self.verdict,)}

    def read(self, row: dict[str, Any]) -> UnpairedReply:
        if not is_filled(written := row.get(self.verdict)):
            raise SetAside("the label is empty")
        if (verdict := flag_value(written)) not in (0, 1):
            raise RowError(
                f"the label in {self.verdict!r} is {written!r:.40}. "
                "Write true or 1 for a good reply, and false or 0 for a bad one"
            )
        if self.reply_format is None:
            record: Record = replying(whole_numbers(row, "prompt_ids"), whole_numbers(row, "completion_ids"))
        else:
            record = self.reply_format.read(without_verdicts(row, self.verdict))
        if isinstance(record, Chat):
            asked = [index for index, message in enumerate(record.messages) if message["role"] == "user"]
            record = scoring_from(record, max(asked, default=0))
        return UnpairedReply(record, bool(verdict))

    def fields(self, row: dict[str, Any], record: UnpairedReply) -> RowFields:
        if self.reply_format is None:
            return RowFields(column_uses(row, {self.verdict, "prompt_ids", "completion_ids"}))
        found = self.reply_format.fields(without_verdicts(row, self.verdict), record.record)
        return RowFields({**column_uses(row, ()), **found.columns, self.verdict: True}, found.message_keys)


def detect_unpaired(columns: Columns) -> UnpairedFormat:
    """The format of a file whose rows each hold a reply and a verdict. Raises `RowError`."""
    (verdict, *_), given = columns.require("label", VERDICT_COLUMNS), columns.without("label").given
    if {"prompt_ids", "completion_ids"} <= set(columns.names) and not given:
        return UnpairedFormat(verdict, None)
    found = detect_format(Columns([without_verdicts(row, verdict) for row in columns.rows], given))
    if found.kind == "text":
        raise RowError(
            "a verdict needs a prompt and a reply, and these rows are plain text. "
            "Name the columns, as in data.columns.prompt=NAME data.columns.response=NAME"
        )
    return UnpairedFormat(verdict, found)
