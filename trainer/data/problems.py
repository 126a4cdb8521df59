"""Telling from a classifier's training labels whether they are classes, sets of classes or numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from shardrun.trainer.config.errors import UserError

SEPARATORS = "|;,"
"""What may stand between the labels in one cell. The first that is present is the one."""
SEVERAL = "\0several"
"""Stands for a cell that plainly holds several labels, such as a list."""
NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_MAYBE_DECIMAL_COMMA = re.compile(r"-?[0-9]+(,[0-9]+)?")


def separators_in(cells: Iterable[str]) -> str:
    """The one separator that these cells use or, if they have none, all that others may use."""
    text = "".join(cells)
    return next((each for each in SEPARATORS if each in text), SEPARATORS)


def split_labels(text: str, separators: str = SEPARATORS) -> list[str]:
    """The labels in a cell's text."""
    separator = next((each for each in separators if each in text), None)
    return [part.strip() for part in (text.split(separator) if separator else [text]) if part.strip()]


def _are_combinations(cells: Counter[str]) -> bool:
    """Whether most cells with a separator are made of labels that other cells have too, unlike `Food, Drink`."""
    separators = separators_in(cells)
    parts = {cell: set(split_labels(cell.casefold(), separators)) for cell in cells}
    uses = Counter(part for found in parts.values() for part in found)
    joined = [cell for cell, found in parts.items() if len(found) > 1]
    composed = [cell for cell in joined if all(uses[part] > 1 for part in parts[cell])]
    return 2 * sum(cells[cell] for cell in composed) > sum(cells[cell] for cell in joined)


def detect_problem(cells: Counter[str], names: Sequence[str], models_problem: str | None) -> str:
    """The value of `data.problem` for these label cells.

    `names` is `data.labels`, and `models_problem` is the problem of a model that is a classifier already.
    """
    if SEVERAL in cells:
        return "multi-label"
    if names:
        joined = any(len(split_labels(cell)) > 1 for cell in cells if cell not in names)
        return "multi-label" if joined else "single-label"
    if all(map(NUMBER.fullmatch, cells)):
        fractions = any(not float(cell).is_integer() for cell in cells)
        if fractions or models_problem == "regression":
            return "regression"
    elif all(map(_MAYBE_DECIMAL_COMMA.fullmatch, cells)):
        example = next(cell for cell in cells if "," in cell)
        raise UserError(
            f"The label {example!r} may be one number with a decimal comma, or two classes. "
            "Set data.problem to regression or to multi-label."
        )
    return "multi-label" if models_problem == "multi-label" or _are_combinations(cells) else "single-label"
