"""Writing and reading a checkpoint's tensors. Each is stored whole, so any layout can take its slice."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from shardrun.trainer.backends.base import WEIGHT, Backend
from shardrun.trainer.checkpoint.folder import STATE_FILE, State
from shardrun.trainer.config.errors import UserError
from shardrun.trainer.config.run_folder import write_json

# The most that a rank holds on the host at once while saving, unless one tensor is larger.
_FILE_BYTES = 2**28


class SaveError(Exception):
    """The checkpoint could not be written. Those before it are untouched."""


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


class _Attempt:
    """A rank whose disk fails must still join the remaining collectives, so the error is kept for later."""

    def __init__(self) -> None:
        self.error: str | None = None

    def __call__(self, action: Callable[[], object]) -> None:
        try:
            if self.error is None:
                action()
        except (OSError, SafetensorError) as error:
            self.error = str(error)


def _write_tensors(backend: Backend, folder: Path, attempt: _Attempt) -> dict[str, str]:
    """Deals the tensors out to the ranks, which write side by side in rounds."""
    ranks, index, round_number = backend.ranks, {}, 0
    mine: dict[str, Tensor] = {}
    held_bytes = [0] * ranks.world_size

    def file_of(rank: int) -> str:
        return f"part-{round_number:04d}-{rank:04d}.safetensors"

    def flush() -> None:
        if mine:
            attempt(lambda: save_file(mine, folder / file_of(ranks.rank)))
            attempt(lambda: _sync(folder / file_of(ranks.rank)))
        mine.clear()

    for name, key in backend.state():
        values, owner = backend.read(name, key), held_bytes.index(min(held_bytes))
        if held_bytes[owner] + values.nbytes > _FILE_BYTES and held_bytes[owner]:
            flush()
            round_number, held_bytes, owner = round_number + 1, [0] * ranks.world_size, 0
        held_bytes[owner] += values.nbytes
        index[f"{key}/{name}"] = file_of(owner)
        if owner == ranks.rank:
            # safetensors refuses shared storage, and 8-bit moments share their small tables.
            mine[f"{key}/{name}"] = values.to("cpu", copy=values.nbytes <= 4096).contiguous()
        ranks.beat()
    flush()
    return index


def save_checkpoint(backend: Backend, folder: Path, state: State) -> None:
    """On every rank. The folder appears complete, or not at all."""
    ranks, partial, attempt = backend.ranks, folder.with_name(f".{folder.name}.partial"), _Attempt()
    attempt(lambda: partial.mkdir(parents=True, exist_ok=True))
    state = state.model_copy(update={"tensors": _write_tensors(backend, partial, attempt)})
    attempt.error = next(filter(None, ranks.gather(attempt.error)), None)
    if ranks.is_first:
        attempt(lambda: write_json(partial / STATE_FILE, state.model_dump()))
        attempt(lambda: _sync(partial / STATE_FILE))
        attempt(lambda: _sync(partial))
        attempt(lambda: partial.rename(folder))
        attempt(lambda: _sync(folder.parent))
        shutil.rmtree(partial, ignore_errors=True)
    if error := ranks.from_first(attempt.error):
        raise SaveError(
            f"Cannot save {folder}: {error}. The earlier checkpoints are whole: "
            "free some disk space, then run the same command to resume."
        )


def stored_tensors(folder: Path, state: State, weights: bool) -> Iterator[tuple[str, str, Tensor]]:
    """The weights, or else the optimizer's state, as (name, key, values) mapped from their files."""
    wanted = [entry for entry in state.tensors if entry.startswith(f"{WEIGHT}/") == weights]
    for file, entries in groupby(
        sorted(wanted, key=state.tensors.__getitem__), key=state.tensors.__getitem__
    ):
        try:
            with safe_open(folder / file, "pt") as tensors:
                for entry in entries:
                    key, _, name = entry.partition("/")
                    yield name, key, tensors.get_tensor(entry)
        except SafetensorError as error:
            raise UserError(
                f"{folder / file} is damaged ({error}). Delete {folder} to resume from the checkpoint before it."
            ) from None


def check_fits(folder: Path, state: State, trained_names: set[str]) -> None:
    stored = {entry.partition("/")[2] for entry in state.tensors if entry.startswith(f"{WEIGHT}/")}
    if stored != trained_names:
        raise UserError(
            f"{folder} and this model do not train the same weights, such as {min(stored ^ trained_names)}. "
            "Check that the files of model.name have not changed."
        )


def restore(backend: Backend, folder: Path, state: State, weights: bool) -> None:
    check_fits(folder, state, set(backend.shapes))
    for name, key, values in stored_tensors(folder, state, weights):
        backend.write(name, key, values)
        backend.ranks.beat()
