"""Runs side by side as text, one to a line."""

from collections.abc import Sequence

from shardrun.trainer.report.page import as_set, as_text
from shardrun.trainer.report.summary import Summary, differing, side_by_side

_MOST_SCORES = 6
_WIDEST = 40


def _fitted(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _WIDEST else "..." + text[3 - _WIDEST :]


def comparison_table(runs: Sequence[Summary]) -> str:
    scores = side_by_side([run.scores for run in runs])
    shown = [name for name in scores if not name.endswith(".examples")][:_MOST_SCORES]
    columns = [
        ["run", *(_fitted(run.name) for run in runs)],
        ["state", *(run.state for run in runs)],
        ["step", *(str(run.step) for run in runs)],
    ]
    for key, values in differing([run.keys for run in runs]).items():
        columns.append([key, *(_fitted(as_set(value)) for value in values)])
    columns += [[name, *map(as_text, scores[name])] for name in shown]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
