"""The set of classes or tags that a model predicts, and how rows name them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from shardrun.trainer.data.examples import IGNORED
from shardrun.trainer.data.readers.rows import RowError, as_text, listing
from shardrun.trainer.data.row_encoder import RowEncoder
from shardrun.trainer.util.errors import UserError

RESPELLED = "a label differs from a more common one only in letter case, and is read as that one"
_WHOLE = re.compile(r"(-?\d+)\.0*")


def written_label(value: Any, column: str) -> str:
    """Reads a label without what spreadsheets add to it: spaces around it, or `.0` after a whole number."""
    text = unicodedata.normalize("NFC", as_text(value, repr(column)).strip())
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _is_number(label: str) -> bool:
    return label.isascii() and label.removeprefix("-").isdigit()


class ClassEncoder(RowEncoder):
    """The base class of row encoders whose labels come from a fixed set of classes or tags."""

    own_keys: ClassVar[tuple[str, ...]] = ("labels",)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "model_labels": self._model_labels()}

    def _model_labels(self) -> list[str]:
        """The classes of a model that is already a classifier."""
        names = [str(name) for _, name in sorted((self.config.id2label or {}).items())]
        return [] if all(name.startswith("LABEL_") for name in names) else names

    def order(self, name: str) -> tuple[Any, ...]:
        """The sort key that gives the classes their ids: numbers by value, then names."""
        return (0, int(name)) if _is_number(name) else (1, name)

    def label_names(self, seen: Counter[str]) -> list[str]:
        if given := self.job.data.labels:
            if len(set(given)) < max(2, len(given)):
                raise UserError("data.labels should name at least two labels, each once.")
            return list(given)
        spellings: dict[str, str] = {}
        for name, _ in seen.most_common():
            spellings.setdefault(name.casefold(), name)
        names = sorted(spellings.values(), key=self.order)
        known = self._model_labels()
        # A trained head keeps its meaning only if its classes keep their places.
        if known and (set(names) <= set(known) or names == [str(index) for index in range(len(known))]):
            return known
        if len(names) < 2:
            raise UserError(
                f"Every row of data.train has the label {listing(names)}, so there is nothing to learn. "
                "Check data.columns, or list all the labels in data.labels."
            )
        if len(names) > max(100, 0.9 * seen.total()):
            raise UserError(
                f"Almost every row of data.train has a label of its own ({listing(names, 3)}). "
                "Check which column holds the labels, and name it in data.columns. "
                "If they are amounts, set data.problem=regression."
            )
        return names

    def label_notices(self, names: Sequence[str]) -> list[str]:
        """Names the classes that differ only in closing punctuation or in the width of their letters."""
        if self.job.data.labels:
            return []
        alike: dict[str, list[str]] = {}
        for name in names:
            alike.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(".,;:"), []).append(name)
        return [
            f"The labels {listing(group)} look alike, and are read as different classes. If they are one, "
            "correct the rows."
            for group in alike.values()
            if len(group) > 1
        ]

    def label_name(self, written: str, label_ids: Mapping[str, int]) -> str:
        if written in label_ids:
            return written
        names = list(label_ids)
        if _is_number(written) and 0 <= int(written) < len(names) and not any(map(_is_number, names)):
            return names[int(written)]
        return next((name for name in names if name.casefold() == written.casefold()), written)

    def label_id(self, name: str, label_ids: Mapping[str, int], scored: bool) -> int:
        """Returns a class's id. An unknown one raises `RowError` or, if `scored`, is `IGNORED` and counts as missed."""
        if name not in label_ids and not scored:
            raise RowError(f"the label {name!r} is not in data.labels ({listing(label_ids)}). Add it there")
        return label_ids.get(name, IGNORED)
