"""Writes a checkpoint into a hidden folder, and renames the folder once every rank's files are on disk."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.checkpoint.folder import EVENTS_FILE, INDEX_FILE, CheckpointState, write_state
from shardrun.trainer.checkpoint.index import index_text
from shardrun.trainer.checkpoint.parts import own_parts, shards_of
from shardrun.trainer.checkpoint.retention import publish_checkpoint
from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.run.disk import disk_problem
from shardrun.trainer.run.events import Event
from shardrun.trainer.run.files import discard, draft_path, make_durable, to_json
from shardrun.trainer.run.ownership import Notify, Written
from shardrun.trainer.run.progress import counted


class SaveError(Exception):
    """The checkpoint could not be written. Earlier checkpoints are untouched."""


def _on_host(values: Tensor) -> Tensor:
    # safetensors refuses shared storage, and 8-bit moments share their small tables.
    return values.to("cpu", copy=values.nbytes <= 4096)


class Draft:
    """A checkpoint that is being written. Creating one is a collective. Call `write` and `publish`, from any thread.

    A disk error is raised only in `publish`, so that a rank whose disk has failed still joins that collective.
    """

    def __init__(self, backend: Backend, folder: Path) -> None:
        self._folder, self._ranks = folder, backend.ranks
        self._hidden = backend.ranks.broadcast(draft_path(folder))
        shards = shards_of(backend)
        self._shapes = {name: shard.shape for name, shard in shards.items()}
        self.parts = own_parts(shards)
        """What this rank writes."""
        self._names = [f"part-{at:04d}-{self._ranks.rank:04d}.safetensors" for at in range(len(self.parts))]
        self._written: dict[str, Written] = {}
        self._error: str | None = None

    def _attempt(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            if self._error is None:
                action(*arguments)
        except (OSError, SafetensorError) as error:
            self._error = disk_problem(error) or str(error)

    def _write_file(self, name: str, contents: Mapping[str, Tensor] | str) -> None:
        """Writes and syncs a file, and takes its checksum while it is still in the page cache."""
        self._hidden.mkdir(parents=True, exist_ok=True)
        if isinstance(contents, str):
            (self._hidden / name).write_text(contents, encoding="utf-8")
        else:
            save_file(dict(contents), self._hidden / name)
        make_durable(self._hidden / name)
        self._written[name] = Written.of(self._hidden / name)
        self._ranks.beat()

    def write(self, copies: Iterable[Mapping[str, Tensor]] | None = None) -> None:
        """Writes this rank's files one at a time, from host `copies` of its `parts` or else from the live shards."""
        live = ({name: _on_host(piece.values()) for name, piece in part.items()} for part in self.parts)
        contents = iter(live if copies is None else copies)
        # Copies are written in the background, while the screen shows other work.
        for name in counted(self._names, len(self._names), "files") if copies is None else self._names:
            self._attempt(self._write_file, name, next(contents))

    def publish(self, ranks: Ranks, state: CheckpointState, events: list[Event], notify: Notify) -> None:
        """Has rank 0 finish and rename the checkpoint. A collective. If any disk has failed, all raise `SaveError`."""
        held = {
            file: {name: piece.elements for name, piece in part.items()}
            for file, part in zip(self._names, self.parts, strict=True)
        }
        reports = ranks.gather((self._error, self._written, held))
        if ranks.is_main:
            self._error = next((error for error, _, _ in reports if error), None)
            self._written = {name: file for _, files, _ in reports for name, file in files.items()}
            contents = {file: ranges for _, _, files in reports for file, ranges in files.items()}
            self._attempt(self._write_file, INDEX_FILE, index_text(self._shapes, contents))
            self._attempt(self._write_file, EVENTS_FILE, to_json({"events": events}))
            self._attempt(write_state, self._hidden, state.model_copy(update={"files": self._written}))
            self._attempt(publish_checkpoint, self._hidden, self._folder, notify)
            discard(self._hidden)
        if error := ranks.broadcast(self._error):
            raise SaveError(
                f"Cannot save {self._folder}: {error}. The earlier checkpoints are intact: "
                "free some disk space, then run the same command to resume."
            )
