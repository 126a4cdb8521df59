"""Records how many rows of a split are tokenized, so that an interrupted preparation can continue from there."""

import json
import time
from contextlib import ExitStack
from pathlib import Path

from shardrun.trainer.data.prepare.store import SplitWriter
from shardrun.trainer.data.prepare.survey import KEPT, Survey
from shardrun.trainer.run.cache import read_sealed
from shardrun.trainer.run.checksums import sealed
from shardrun.trainer.run.files import discard_abandoned_drafts, write_text
from shardrun.trainer.run.ownership import print_note

SAVE_SECONDS = 2.0


class Bookmark(ExitStack):
    """Opens a writer for each split, after any intact earlier work. `names` maps `KEPT` and `HELD_OUT` to splits."""

    def __init__(self, folder: Path, survey: Survey, names: dict[int, str]) -> None:
        super().__init__()
        self._folder, self._survey, self._names = folder, survey, names
        self._file, self._saved_at = folder / f"{survey.purpose}.bookmark", time.monotonic()
        self.rows = 0
        """How many of the survey's used rows have been written."""
        self.writers = self._new_writers()
        discard_abandoned_drafts(self._file)
        if not (saved := read_sealed(self._file)):
            return
        if all(writer.resume(saved["writers"][name]) for name, writer in self.writers.items()):
            self.rows = saved["rows"]
            print_note(f"note: The first {self.rows:,} rows of data.{survey.purpose} were tokenized earlier.")
        else:
            self.writers = self._new_writers()

    def _new_writers(self) -> dict[str, SplitWriter]:
        return {
            name: self.enter_context(SplitWriter(self._folder / name, self._survey.summary(row_use == KEPT)))
            for row_use, name in self._names.items()
        }

    def advance(self, rows: int) -> None:
        """Counts more rows as written, and saves the bookmark every few seconds. Record the rows' events first."""
        self.rows += rows
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            writers = {name: writer.state() for name, writer in self.writers.items()}
            values = {"rows": self.rows, "writers": writers}
            write_text(self._file, json.dumps(sealed(values)))
            self._saved_at = time.monotonic()
