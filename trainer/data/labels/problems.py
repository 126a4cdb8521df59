"""Telling from a classifier's training labels whether they are classes, sets of classes or numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from shardrun.trainer.util.errors import UserError

SEPARATORS = "|;,"
"""What may stand between the labels in one cell. The first that is present is the one."""
SEVERAL = "\0several"
"""Stands for a cell that plainly holds several labels, such as a list."""
NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
# Class numbers with spaces between them, and not one number with spaces between its thousands.
_SPACED_NUMBERS = re.compile(r"(?![1-9][0-9]{0,2}( [0-9]{3})+$)[0-9]+( +[0-9]+)+")
_AMOUNTS_PER_OTHER = 4
_MAYBE_DECIMAL_COMMA = re.compile(r"-?[0-9]+(,[0-9]+)?")


def _spaced_names(cells: Counter[str]) -> str | None:
    """A cell such as `late rude`, if most cells with a space are made of words that are also whole cells."""
    spaced = [cell for cell in cells if len(cell.split()) > 1]
    composed = [cell for cell in spaced if all(word in cells for word in cell.split())]
    is_usual = 2 * sum(cells[cell] for cell in composed) > sum(cells[cell] for cell in spaced)
    return composed[0] if is_usual else None


def are_vectors(cells: Sequence[Sequence[str]]) -> bool:
    """Whether each cell is as many numbers, which are amounts: some are fractions, or repeat within a cell."""
    if not cells or not all(len(cell) == len(cells[0]) > 1 for cell in cells):
        return False
    if not all(NUMBER.fullmatch(item) for cell in cells for item in cell):
        return False
    rows = [[float(item) for item in cell] for cell in cells]
    are_flags = all(number in (0, 1) for row in rows for number in row)
    return not are_flags and any(
        len(set(row)) < len(row) or not all(map(float.is_integer, row)) for row in rows
    )


def separators_in(cells: Iterable[str], names: Sequence[str] = ()) -> str:
    """The one separator that these cells use or, if they have none, all that others may use.

    `names` are classes that are known to exist.
    """
    counts = Counter(cells)
    if found := next((each for each in SEPARATORS if any(each in cell for cell in counts)), None):
        return found
    are_words = not any(" " in name for name in names)
    return " " if are_words and _spaced_names(counts + Counter(names)) else SEPARATORS


def split_labels(text: str, separators: str = SEPARATORS) -> list[str]:
    """The labels in a cell's text."""
    separator = (
        " " if _SPACED_NUMBERS.fullmatch(text) else next((each for each in separators if each in text), None)
    )
    return [part.strip() for part in (text.split(separator) if separator else [text]) if part.strip()]


def _are_combinations(cells: Counter[str]) -> bool:
    """Whether most cells with a separator are made of labels that other cells have too, unlike `Food, Drink`."""
    separators = separators_in(cells)
    parts = {cell: set(split_labels(cell.casefold(), separators)) for cell in cells}
    uses = Counter(part for found in parts.values() for part in found)
    joined = [cell for cell, found in parts.items() if len(found) > 1]
    composed = [cell for cell in joined if all(uses[part] > 1 for part in parts[cell])]
    return 2 * sum(cells[cell] for cell in composed) > sum(cells[cell] for cell in joined)


def _are_mostly_amounts(cells: Counter[str]) -> bool:
    """Whether the cells are fractions but for a few, such as `n/a`, which must not make classes of them all."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    fractions = sum(not float(cell).is_integer() for cell in numbers)
    return fractions > 2 and len(numbers) >= _AMOUNTS_PER_OTHER * (len(cells) - len(numbers))


def detect_problem(cells: Counter[str], names: Sequence[str], models_problem: str | None) -> str:
    """The value of `data.problem` for these label cells.

    `names` is `data.labels`, and `models_problem` is the problem of a model that is a classifier already.
    """
    if SEVERAL in cells:
        return "multi-label"
    if names:
        others = [cell for cell in cells if cell not in names]
        joined = any(len(split_labels(cell)) > 1 or set(cell.split()) <= set(names) for cell in others)
        return "multi-label" if joined else "single-label"
    if any(map(_SPACED_NUMBERS.fullmatch, cells)) and all(cell.replace(" ", "").isdigit() for cell in cells):
        return "multi-label"
    if models_problem is None and separators_in(cells) == " ":
        raise UserError(
            f"The label {_spaced_names(cells)!r} may be one class, or several with spaces between them. "
            "Set data.problem to single-label or to multi-label."
        )
    if all(map(NUMBER.fullmatch, cells)):
        fractions = any(not float(cell).is_integer() for cell in cells)
        if fractions or models_problem == "regression":
            return "regression"
    elif _are_mostly_amounts(cells):
        return "regression"  # Which then names the first row that has no number.
    elif all(map(_MAYBE_DECIMAL_COMMA.fullmatch, cells)):
        example = next(cell for cell in cells if "," in cell)
        raise UserError(
            f"The label {example!r} may be one number with a decimal comma, or two classes. "
            "Set data.problem to regression or to multi-label."
        )
    return "multi-label" if models_problem == "multi-label" or _are_combinations(cells) else "single-label"
