"""Refuses a file in which an unread field may contradict how the rows are read.

Where a row does not say, a reader has to assume something: that a list of replies starts with the best, or that every
reply of a chat should be trained. It states that as a `fields.Assumption`. `field_shapes` then looks for unread fields
that could say otherwise, such as a number on each reply. The evidence is weighed over the whole file, since a field
that is the same in every row singles nothing out, and one that has the shape in only a few rows has it by chance.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from shardrun.trainer.data.chat.marked_parts import FLAGS
from shardrun.trainer.data.field_names import is_merit
from shardrun.trainer.data.field_paths import Field, as_flag, is_within, members, parsed
from shardrun.trainer.data.field_shapes import Shape, Sighting, pair_sightings, row_numbers, sightings
from shardrun.trainer.data.fields import MOST_FIELDS, Assumption, RowFields, is_harmless

_MINUS_SCORE = "(with a minus before a name whose lowest value is the best)"
_ADD_WINNER = "If it does, add a column with the best reply's letter or `tie`, in the role `winner`"
_KEPT_VALUES = 8
_ROW_NUMBERS = ("id", "idx", "index")
_KEPT_PROMPTS = 10_000
# Any file repeats a few prompts, so only a large share of them suggests rival replies.
_LEAST_RIVAL_SHARE = 0.2
# A list with a tag for each item is as long as the items in nearly every row. A list of topics is not.
_LEAST_TAGGED_SHARE = 0.9
_REJECTED = re.compile("rejected|dispreferred|non_preferred")


@dataclass
class _Evidence:
    """What all rows so far say on whether a field has a shape."""

    assumption: Assumption | None = None
    """The assumption of the first row in which the field has the shape."""
    origin: str = ""
    fits: int = 0
    misfits: int = 0
    ruled_out: bool = False
    needs_flags: bool = True
    values: dict[Any, None] = field(default_factory=dict)
    """The field's first few distinct values, in order."""

    @property
    def are_flags(self) -> bool:
        return all(value is None or as_flag(value) is not None for value in self.values)


def _is_telling_index(path: str, evidence: _Evidence, assumption: Assumption) -> bool:
    values = list(evidence.values)
    if not all(isinstance(value, int) for value in values) and assumption.about == "order":
        return values != [(0,)]
    if assumption.about == "turns":
        turns = [value for value in values if isinstance(value[-1], bool)]
        # A count or a grade is as often the number of a reply as of another turn. A constant 0 or 1 is a flag.
        is_flag = len(turns) == 1 and turns[0][0] < 2
        return len({is_reply for _, is_reply in turns}) < 2 and not is_flag
    if is_harmless(path):
        numbers_rows = values == list(range(values[0], values[0] + evidence.fits))
        if numbers_rows and (evidence.fits > 2 or path in _ROW_NUMBERS):
            return False
        if path.endswith("version"):
            return False
    return len(values) > 1 or (values != [0] and not assumption.stated)


def _quoted(paths: Sequence[str]) -> str:
    return ", ".join(map(repr, paths))


def _winner_advice(path: str, values: Collection[Any], count: int) -> str:
    """Returns advice on making shardrun read a field whose `values` point at the best of `count` replies."""
    if set(values) == {-1, 1}:
        return _ADD_WINNER
    if all(isinstance(value, tuple) for value in values):
        return f"If it names the best reply, set data.columns.winner={path}"
    first = int(0 not in values and count in values)
    advice = f"If it names the best reply, counting from {first}, set data.columns.winner={path}"
    if set(values) <= {0, 1} and count == 2:
        return f"{advice} (with a minus before the name if 1 or true means that the first is the best)"
    return advice


def _remedy(shape: Shape, paths: Sequence[str], evidence: _Evidence, has_mask: bool) -> str:
    """Says what goes wrong if the field matters, and how to make shardrun read it. A job can have only one mask."""
    path = paths[0] if len(paths) == 1 else f"[{','.join(paths)}]"
    if shape is Shape.NUMBERED_SPLITS:
        return (
            f"rows of every split may be mixed. To train on one, set data.columns.split={path} with its number, "
            f"as in data.train.split={min(evidence.values)}"
        )
    if shape is Shape.TREE:
        return "rival replies would be trained as one chat. Write each branch as a row, or the rivals as `responses`"
    if shape is Shape.CONTRARY:
        return (
            "the worse reply may be trained. Correct those rows or, with an objective that compares replies, rank by "
            f"data.columns.score={path} {_MINUS_SCORE}"
        )
    if shape is Shape.SIDE:
        return (
            "the worse reply may be trained. An objective that compares replies can read it if every row has it, "
            f"and takes the chosen reply as the first. {_winner_advice(path, evidence.values, 2)}"
        )
    if shape is Shape.SPLITS or evidence.assumption is None:
        return f"rows of every split would be mixed. To divide the file by it, set data.columns.split={path}"
    if evidence.assumption.about == "order":
        risk = "the replies' order may not be their rank."
        if shape is Shape.LEANING:
            return f"{risk} {_ADD_WINNER}"
        if shape is Shape.INDEX:
            return f"{risk} {_winner_advice(path, evidence.values, evidence.assumption.size)}"
        if shape is Shape.PERMUTATION:
            return (
                f"{risk} Such a list has more than one sense. If its first entry is the score or the rank of the "
                f"first reply, set data.columns.score={path} {_MINUS_SCORE}. If its first entry is the number of the "
                "best reply, no role reads it: put each row's replies in that order, and remove the list"
            )
        if shape in (Shape.TEXTS, Shape.TAGS):
            return f"{risk} If it judges them, write it as numbers, in a list named `scores`"
        advice = f"{risk} If it scores them, set data.columns.score={path} {_MINUS_SCORE}"
        if evidence.are_flags and shape is not Shape.COLUMNS:
            return (
                f"{advice}. If they are the steps of one answer, no objective learns from such stepwise data"
            )
        return advice
    risk = "text that it marks as bad would be trained."
    if shape is Shape.RIVALS and not evidence.are_flags:
        return f"{risk} To leave some out, add a column of true and false, and give it the role `mask`"
    if shape is not Shape.INDEX and evidence.are_flags and path not in FLAGS and not has_mask:
        advice = f"{risk} To train only where it is true or 1, set data.columns.mask={path}"
        return f"{advice} (with a minus before the name for the reverse)"
    marked = "its label -100" if evidence.assumption.about == "tokens" else "its message `weight: 0`"
    return f"{risk} To leave some out, give {marked}, and ignore this field"


class UnreadFields:
    """Collects the evidence on one source's unread fields. `ignored` is `data.ignore`, normalized."""

    def __init__(self, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._evidence: dict[tuple[Shape, tuple[str, ...]], _Evidence] = {}
        self._rows = 0
        self._rows_without_verdict = 0
        self._rows_with_items = 0
        self._pairs = 0
        self._first_answers: dict[int, tuple[int, dict[str, float]]] = {}
        """By the hash of a prompt: that of its first reply, and the numbers in that row."""

    def add(self, row: Mapping[str, Any], fields: RowFields, origin: str) -> None:
        """Adds one row's evidence. `fields` says which of its fields were read, and what was assumed."""
        assumption = fields.assumption
        self._rows += 1
        if assumption:
            self._rows_without_verdict += assumption.about == "turns" and not assumption.stated
            self._rows_with_items += bool(assumption.item_fields)
        names = [name for name, used in fields.columns.items() if not used and name in row]
        unread = [member for name in names for member in members(parsed(row[name]), name)]
        found = chain(sightings(unread, assumption), self._rivals(unread, assumption))
        rejected = [name for name, used in fields.columns.items() if used and _REJECTED.search(name)]
        if rejected and assumption is None:
            self._pairs += 1
            found = chain(found, pair_sightings(unread, parsed(row.get(rejected[0]))))
        for sighting in found:
            key = sighting.shape, sighting.paths
            if key not in self._evidence and len(self._evidence) >= len(Shape) * MOST_FIELDS:
                continue
            evidence = self._evidence.setdefault(key, _Evidence())
            evidence.ruled_out |= sighting.rules_out
            if not sighting.values:
                evidence.misfits += 1
                continue
            if not evidence.fits:
                evidence.assumption, evidence.origin = assumption, origin
            evidence.fits += 1
            evidence.needs_flags &= sighting.needs_flags
            if len(evidence.values) < _KEPT_VALUES:
                evidence.values.update(dict.fromkeys(sighting.values))

    def _rivals(self, unread: Sequence[Field], assumption: Assumption | None) -> Iterator[Sighting]:
        """Compares a row's numbers with those of an earlier row that has another reply to the same prompt."""
        if assumption is None or assumption.stated or not assumption.texts:
            return
        if not (numbers := row_numbers(unread)):
            return
        prompt, reply = hash(assumption.texts[:-1]), hash(assumption.texts[-1])
        if len(self._first_answers) < _KEPT_PROMPTS:
            self._first_answers.setdefault(prompt, (reply, numbers))
        first_reply, earlier = self._first_answers.get(prompt, (reply, numbers))
        for path, number in numbers.items():
            if reply != first_reply and earlier.get(path, number) != number:
                yield Sighting(Shape.RIVALS, (path,), [earlier[path], number])

    def _could_overturn(self, shape: Shape, paths: Sequence[str], evidence: _Evidence) -> bool:
        if evidence.ruled_out or evidence.fits <= evidence.misfits or is_within(paths[0], self._ignored):
            return False
        if evidence.needs_flags and not evidence.are_flags:
            return False
        if shape is Shape.INDEX and evidence.assumption:
            return _is_telling_index(paths[0], evidence, evidence.assumption)
        if shape is Shape.CONTRARY:
            # A number that always favours the rejected reply is a cost, unless its name says otherwise.
            return False in evidence.values and (True in evidence.values or is_merit(paths[0]))
        if shape is Shape.SPLITS and len(evidence.values) == 1:
            return "train" not in evidence.values and not evidence.misfits and evidence.fits < self._rows
        if shape is Shape.TREE:
            return True
        if shape is Shape.TAGS:
            is_for_each = evidence.fits >= _LEAST_TAGGED_SHARE * (evidence.fits + evidence.misfits)
            return is_for_each and 1 < len(evidence.values) < _KEPT_VALUES  # Topics would have many values.
        if shape is Shape.SIDE and (1,) in evidence.values:  # It names the rejected reply.
            return True
        if shape is Shape.RIVALS:
            return evidence.fits >= _LEAST_RIVAL_SHARE * min(self._rows_without_verdict, _KEPT_PROMPTS)
        # A mark that only some rows have singles them out, even if its value is always the same.
        rows = {
            Shape.VERDICT: self._rows_without_verdict,
            Shape.ON_EACH: self._rows_with_items,
            Shape.SIDE: self._pairs,
        }
        return len(evidence.values) > 1 or (evidence.are_flags and evidence.fits < rows.get(shape, 0))

    def refusal(self, given_roles: Mapping[str, str]) -> str | None:
        """Returns an error message if a field may contradict the reading. `given_roles` maps paths to their roles."""
        found = [
            (shape, paths, evidence)
            for (shape, paths), evidence in self._evidence.items()
            if self._could_overturn(shape, paths, evidence) and paths[0] not in given_roles
        ]
        if not {"score", "winner"}.isdisjoint(given_roles.values()):
            found = [each for each in found if each[0] not in (Shape.CONTRARY, Shape.SIDE)]
        if not found:
            return None
        shape, paths, evidence = min(found, key=lambda each: list(Shape).index(each[0]))
        alike = [each for other, each, _ in found if (other is Shape.SPLITS) == (shape is Shape.SPLITS)]
        every = list(dict.fromkeys(path for each in alike for path in each))
        others = [path for path in every if path not in paths]
        item = {"order": "reply", "turns": "turn", "tokens": "token"}
        said = shape.value.format(item=item[evidence.assumption.about] if evidence.assumption else "")
        return (
            f"{evidence.origin}: {_quoted(paths)} {said} and {'are' if len(paths) > 1 else 'is'} not read, so "
            f"{_remedy(shape, paths, evidence, 'mask' in given_roles.values())}. "
            + (f"The same doubt holds for {_quoted(others)}. " if others else "")
            + f"If {'they do' if len(every) > 1 else 'it does'} not matter, "
            f"set data.ignore=[{','.join([*self._ignored, *every])}]."
        )
