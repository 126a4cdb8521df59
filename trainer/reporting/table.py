"""A text table that compares runs by their state, the job keys that differ, and every score."""

import textwrap
from collections.abc import Sequence

from shardrun.trainer.reporting.page import as_exact_text, as_text
from shardrun.trainer.reporting.summary import RunSummary, differing, side_by_side
from shardrun.trainer.util.text_table import format_table

_GAP = 2
_NARROWEST_COLUMN = 16
_MOST_LINES_IN_A_CELL = 4


def _facts(runs: Sequence[RunSummary]) -> list[list[str]]:
    """Each fact's name, followed by its value in each run."""
    facts = [
        ["run", *(run.name for run in runs)],
        ["state", *(run.state for run in runs)],
        ["step", *(str(run.step) for run in runs)],
    ]
    for key, values in differing([run.keys for run in runs]).items():
        facts.append([key, *map(as_exact_text, values)])
    for name, values in side_by_side([run.scores for run in runs]).items():
        if not name.endswith(".examples"):
            facts.append([name, *map(as_text, values)])
    return [[" ".join(cell.split()) for cell in fact] for fact in facts]


def _wrapped(text: str, width: int) -> str:
    """Folds a cell. A very long one loses its middle, since paths and prompts tend to differ at their ends."""
    if len(text) > (most := width * _MOST_LINES_IN_A_CELL):
        text = f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"
    return textwrap.fill(text, width, break_on_hyphens=False)


def comparison_table(runs: Sequence[RunSummary], width: int) -> str:
    """Gives each run a line if that fits in `width`, and otherwise a column, in as many tables as it takes."""
    facts = _facts(runs)
    by_line = format_table(zip(*facts, strict=True))
    if max(map(len, by_line.splitlines())) <= width:
        return by_line
    name_width = min(max(len(fact[0]) for fact in facts), width // 2)
    at_once = min(len(runs), max(1, (width - name_width) // (_NARROWEST_COLUMN + _GAP)))
    cell_width = max(_NARROWEST_COLUMN, (width - name_width) // at_once - _GAP)
    tables = []
    for first in range(0, len(runs), at_once):
        rows = [
            [
                _wrapped(name, name_width),
                *(_wrapped(cell, cell_width) for cell in cells[first : first + at_once]),
            ]
            for name, *cells in facts
        ]
        tables.append(format_table(rows))
    return "\n\n".join(tables)
