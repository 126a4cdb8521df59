"""Tells shardrun's own output from the user's files, in a folder of data that also holds runs or exports."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardrun.trainer.run.folder import RECORDED_FILES, RUN_FOLDERS, RunFolder
from shardrun.trainer.run.ownership import RECORD_FILE
from shardrun.trainer.util.errors import UserError

_RUN_NAMES = frozenset(
    (*RECORDED_FILES, *RUN_FOLDERS, "status.json", "metrics.jsonl", "logs", "exports", "kept")
)


def _is_run(folder: Path) -> bool:
    with suppress(UserError, OSError):  # The user's own status.json need not be a JSON object.
        return RunFolder(folder).holds_a_run()
    return False


def without_outputs(paths: Iterable[Path]) -> list[Path]:
    """Drops the paths that belong to a run or an export.

    If that would drop them all, as for `runs/*/eval_predictions.jsonl`, the user meant them, and all are returned.
    """

    @cache
    def is_output(path: Path) -> bool:
        folder = path.parent
        if folder == path:
            return False
        is_runs = path.name in _RUN_NAMES and _is_run(folder)
        return is_runs or is_export(folder) or is_output(folder)

    is_export = cache(lambda folder: (folder / RECORD_FILE).is_file())
    paths = list(paths)
    return [path for path in paths if not is_output(path)] or paths
