"""A text table that compares runs, one run per line."""

from collections.abc import Sequence

from shardrun.trainer.config.text_table import format_table
from shardrun.trainer.reporting.page import as_exact_text, as_text
from shardrun.trainer.reporting.summary import RunSummary, differing, side_by_side

_MOST_SCORES = 6


def _one_line(text: str) -> str:
    return " ".join(text.split())


def comparison_table(runs: Sequence[RunSummary]) -> str:
    """Tabulate each run's state and step, the job keys that differ, and the first few metrics."""
    scores = side_by_side([run.scores for run in runs])
    shown = [name for name in scores if not name.endswith(".examples")][:_MOST_SCORES]
    columns = [
        ["run", *(_one_line(run.name) for run in runs)],
        ["state", *(run.state for run in runs)],
        ["step", *(str(run.step) for run in runs)],
    ]
    for key, values in differing([run.keys for run in runs]).items():
        columns.append([key, *(_one_line(as_exact_text(value)) for value in values)])
    columns += [[name, *map(as_text, scores[name])] for name in shown]
    return format_table(zip(*columns, strict=True))
