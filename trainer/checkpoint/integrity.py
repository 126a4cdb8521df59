"""Verifies a checkpoint's files against their checksums before any tensor is loaded.

The files are always read, since a disk can damage one without changing its size or times. They are divided among the
ranks, so each file is read only once.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from shardrun.trainer.checkpoint.folder import (
    CheckpointState,
    DamagedCheckpoint,
    none_is_sound,
    read_state,
)
from shardrun.trainer.checkpoint.index import WEIGHTS, read_index
from shardrun.trainer.run.checksums import file_checksum, map_files

if TYPE_CHECKING:
    from shardrun.trainer.distributed.ranks import Ranks


def _damage(folder: Path, state: CheckpointState, name: str) -> str | None:
    try:
        if checksum := state.files[name].checksum:
            return None if file_checksum(folder / name) == checksum else f"{name} fails its checksum"
        # Without a checksum, only a damaged header or a wrong length shows.
        with safe_open(folder / name, "numpy") as tensors:
            stored = set(tensors.keys())
        wanted = {entry for entry, file in state.tensors.items() if file == name}
        return None if stored == wanted else f"{name} holds other tensors than were saved"
    except FileNotFoundError:
        return f"{name} is missing"
    except (OSError, SafetensorError) as error:
        return f"{name} cannot be read ({getattr(error, 'strerror', None) or error})"


def verify(folder: Path, ranks: Ranks | None = None, weights_only: bool = False) -> CheckpointState:
    """Returns a checkpoint's state, or raises `DamagedCheckpoint`. With `ranks` it is a collective, and all raise."""
    state = read_state(folder)
    index = read_index(folder, state)
    of_weights = {file for name, pieces in index.items() if name.startswith(WEIGHTS) for file in pieces.files}
    names = sorted(of_weights if weights_only else state.files)
    mine = names[ranks.rank :: ranks.world_size] if ranks else names
    causes = map_files(partial(_damage, folder, state), mine)
    cause = next(filter(None, causes), None)
    if cause := ranks.first_found(cause) if ranks else cause:
        raise DamagedCheckpoint(folder, cause)
    return state


def newest_sound(
    folders: list[Path], ranks: Ranks | None = None, weights_only: bool = False
) -> tuple[Path, CheckpointState, dict[Path, str]]:
    """Returns the last checkpoint that passes `verify`, its state, and each later one's damage. Raises `UserError`."""
    findings: dict[Path, str] = {}
    for folder in reversed(folders):
        try:
            return folder, verify(folder, ranks, weights_only), findings
        except DamagedCheckpoint as damage:
            findings[folder] = damage.finding
    raise none_is_sound(list(findings.values()))
