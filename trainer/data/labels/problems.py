"""Detects from a classifier's training labels whether they are classes, sets of classes or numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from shardrun.trainer.util.errors import UserError

SEPARATORS = "|;,"
"""The characters that may separate the labels in one cell. The first of them that occurs is used."""
SEVERAL = "\0several"
"""Stands for a cell that plainly holds several labels, such as a list."""
NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
# Class numbers with spaces between them, and not one number with spaces between its thousands.
_SPACED_NUMBERS = re.compile(r"(?![1-9][0-9]{0,2}( [0-9]{3})+$)[0-9]+( +[0-9]+)+")
_AMOUNTS_PER_OTHER = 4
_MAYBE_DECIMAL_COMMA = re.compile(r"-?[0-9]+(,[0-9]+)?")


def _spaced_names(cells: Counter[str]) -> str | None:
    """Returns an example such as `late rude`, if most cells with a space consist of words that are also whole cells."""
    spaced = [cell for cell in cells if len(cell.split()) > 1]
    composed = [cell for cell in spaced if all(word in cells for word in cell.split())]
    is_usual = 2 * sum(cells[cell] for cell in composed) > sum(cells[cell] for cell in spaced)
    return composed[0] if is_usual else None


def are_vectors(cells: Sequence[Sequence[str]]) -> bool:
    """Whether the cells are equally long vectors of amounts. Fractions or repeats show that they are not class ids."""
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
    """Returns the separator that the cells use, or all `SEPARATORS` if they use none. `names` are known classes."""
    counts = Counter(cells)
    if found := next((each for each in SEPARATORS if any(each in cell for cell in counts)), None):
        return found
    are_words = not any(" " in name for name in names)
    return " " if are_words and _spaced_names(counts + Counter(names)) else SEPARATORS


def split_labels(text: str, separators: str = SEPARATORS) -> list[str]:
    separator = (
        " " if _SPACED_NUMBERS.fullmatch(text) else next((each for each in separators if each in text), None)
    )
    return [part.strip() for part in (text.split(separator) if separator else [text]) if part.strip()]


def _are_combinations(cells: Counter[str]) -> bool:
    """Whether most joined cells have parts that occur in other cells too. If not, `Food, Drink` is one class."""
    separators = separators_in(cells)
    parts = {cell: set(split_labels(cell.casefold(), separators)) for cell in cells}
    uses = Counter(part for found in parts.values() for part in found)
    joined = [cell for cell, found in parts.items() if len(found) > 1]
    composed = [cell for cell in joined if all(uses[part] > 1 for part in parts[cell])]
    return 2 * sum(cells[cell] for cell in composed) > sum(cells[cell] for cell in joined)


def _are_mostly_amounts(cells: Counter[str]) -> bool:
    """Whether nearly all cells are numbers with some fractions, so that a stray `n/a` does not make them classes."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    fractions = sum(not float(cell).is_integer() for cell in numbers)
    return fractions > 2 and len(numbers) >= _AMOUNTS_PER_OTHER * (len(cells) - len(numbers))


def detect_problem(cells: Counter[str], names: Sequence[str], models_problem: str | None) -> str:
    """Decides `data.problem`. `names` is `data.labels`, and `models_problem` is that of a trained classifier."""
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
        return "regression"  # Its encoder then reports the first row that has no number.
    elif all(map(_MAYBE_DECIMAL_COMMA.fullmatch, cells)):
        example = next(cell for cell in cells if "," in cell)
        raise UserError(
            f"The label {example!r} may be one number with a decimal comma, or two classes. "
            "Set data.problem to regression or to multi-label."
        )
    return "multi-label" if models_problem == "multi-label" or _are_combinations(cells) else "single-label"
