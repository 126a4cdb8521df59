"""A checkpoint's `index.json`, which says in which files the pieces of each tensor are.

A piece is a contiguous range of a tensor's flattened elements. In its file it has the tensor's name,
`<key>/<parameter>`, and is flat unless it is the whole tensor. The index is apart from `state.json` because it grows
with the number of ranks, and only a load needs it.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardrun.trainer.checkpoint.folder import INDEX_FILE, CheckpointState, DamagedCheckpoint
from shardrun.trainer.run import migrations
from shardrun.trainer.run.checksums import checksum

WEIGHTS = "weight/"
"""The prefix of each weight's name. All other tensors are optimizer state."""


class Pieces(NamedTuple):
    """Where one tensor is stored."""

    shape: tuple[int, ...]
    starts: list[int]
    """The first element of each piece, in order. A piece ends where the next one starts."""
    files: list[str]


def _pieces(name: str, shape: tuple[int, ...], written: list[tuple[range, str]]) -> Pieces:
    written = sorted(written, key=lambda piece: piece[0].start)
    starts = [elements.start for elements, _ in written]
    if [0, *(elements.stop for elements, _ in written)] != [*starts, math.prod(shape)]:
        raise RuntimeError(f"The ranks' shards of {name} have gaps or overlaps: {written}.")
    return Pieces(shape, starts, [file for _, file in written])


def index_text(shapes: Mapping[str, tuple[int, ...]], contents: Mapping[str, Mapping[str, range]]) -> str:
    """Returns the text of `index.json`. Raises `RuntimeError` unless each element is in exactly one file's range."""
    written: dict[str, list[tuple[range, str]]] = {name: [] for name in shapes}
    for file, ranges in contents.items():
        for name, elements in ranges.items():
            written[name].append((elements, file))
    numbers, tensors = {file: number for number, file in enumerate(contents)}, {}
    for name, shape in shapes.items():
        pieces = _pieces(name, shape, written[name])
        tensors[name] = pieces._asdict() | {"files": [numbers[file] for file in pieces.files]}
    return json.dumps({"files": list(numbers), "tensors": tensors}, separators=(",", ":"))


def _stored_index(folder: Path, state: CheckpointState) -> dict[str, Any]:
    if state.tensors:
        return migrations.index_of_whole_tensors(folder, state.tensors)
    try:
        text = (folder / INDEX_FILE).read_bytes()
    except FileNotFoundError:
        raise DamagedCheckpoint(folder, f"{INDEX_FILE} is missing") from None
    except OSError as error:
        raise DamagedCheckpoint(folder, f"{INDEX_FILE} cannot be read ({error.strerror})") from None
    if INDEX_FILE not in state.files or checksum(text) != state.files[INDEX_FILE].checksum:
        raise DamagedCheckpoint(folder, f"{INDEX_FILE} fails its checksum")
    return json.loads(text)


def read_index(folder: Path, state: CheckpointState) -> dict[str, Pieces]:
    """Returns the pieces of each tensor of a checkpoint, or raises `DamagedCheckpoint`."""
    index = _stored_index(folder, state)
    files = index["files"]
    if not state.files.keys() >= set(files):
        raise DamagedCheckpoint(folder, f"{INDEX_FILE} names a file that is not the checkpoint's")
    return {
        name: Pieces(tuple(tensor["shape"]), tensor["starts"], [files[number] for number in tensor["files"]])
        for name, tensor in index["tensors"].items()
    }
