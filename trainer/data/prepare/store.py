"""Stores a split's examples as 1-D arrays and an index, which are written once and then memory-mapped."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.data.row_encoder import Encoded

_COUNTED_AT_ONCE = 2**22
_HASHED_AT_ONCE = 2**16
_STREAMS = {"tokens": "<i4", "labels": "<i4", "types": "u1", "details": "u1"}
_INDEX = np.dtype(
    [
        *((f"{stream}_end", "<i8") for stream in _STREAMS),
        ("length", "<i8"),
        ("label_count", "<i8"),
        ("source", "<i8"),
        ("row", "<i8"),
        ("in_group", "<i8"),  # The example's position in its group.
        ("part", "<i4"),
        ("is_line", "<i4"),
        ("number", "<i8"),
        ("digest", "<u8"),
        ("prompt_digest", "<u8"),
    ]
)
_FILES: dict[str, Any] = {**_STREAMS, "index": _INDEX}


@dataclass(frozen=True)
class Place:
    """Where an example came from: its source, file and row, and its position in its group."""

    source: int
    row: int
    """The row's index among all the rows of the split's sources."""
    part: int
    """The index of its file in `SplitSummary.part_names`."""
    is_line: bool
    number: int
    """The line or row number in that file, as `is_line` says."""
    in_group: int = 0


@dataclass
class RowCount:
    """How many rows one notice applies to, and where the first of them is."""

    rows: int
    first: str


@dataclass
class SplitSummary:
    """What is stored beside a split's examples: their sources, and the rows that were cut or set aside."""

    source_names: list[str]
    source_weights: list[float]
    part_names: list[str]
    formats: list[str] = field(default_factory=list)
    """For each source, how its columns were read."""
    cut: RowCount | None = None
    set_aside: dict[str, RowCount] = field(default_factory=dict)
    notes: dict[str, RowCount] = field(default_factory=dict)
    fingerprint: str = ""


@dataclass(frozen=True)
class Block:
    """Some examples in their stored form. The end offsets in `index` count from the block's start."""

    index: np.ndarray
    streams: dict[str, bytes]


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def pack(examples: Sequence[tuple[Encoded, Place, bytes]], labels_are_tokens: bool) -> Block:
    """Serializes examples with their places and JSON details. With `labels_are_tokens`, labels add to the length."""
    encoded = [example for example, _, _ in examples]
    tokens = np.fromiter(chain.from_iterable(each.input_ids for each in encoded), "<i4").tobytes()
    labels = np.fromiter(chain.from_iterable(each.labels for each in encoded), "<i4").tobytes()
    types = b"".join(bytes(each.token_type_ids or ()) for each in encoded)
    entries, ends = [], [0, 0, 0, 0]
    for example, place, details in examples:
        sizes = (len(example.input_ids), len(example.labels), len(example.token_type_ids or ()), len(details))
        own_tokens = tokens[4 * ends[0] : 4 * (ends[0] + sizes[0])]
        own_labels = labels[4 * ends[1] : 4 * (ends[1] + sizes[1])]
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
        length = sizes[0] + sizes[1] if labels_are_tokens else sizes[0]
        columns = json.dumps(example.columns, default=str, skipkeys=True) if example.columns else ""
        digests = (
            _digest(own_tokens + own_labels + columns.encode()),
            _digest(own_tokens[: 4 * (example.prompt_length or sizes[0])]),
        )
        origin = (place.source, place.row, place.in_group, place.part, place.is_line, place.number)
        entries.append((*ends, length, example.label_count, *origin, *digests))
    all_details = b"".join(details for _, _, details in examples)
    streams = {"tokens": tokens, "labels": labels, "types": types, "details": all_details}
    return Block(np.array(entries, _INDEX), streams)


def _read_summary(values: dict[str, Any]) -> SplitSummary:
    counts: dict[str, Any] = {
        name: {reason: RowCount(**counted) for reason, counted in values[name].items()}
        for name in ("set_aside", "notes")
    }
    counts["cut"] = values["cut"] and RowCount(**values["cut"])
    return SplitSummary(**values | counts)


class SplitWriter(ExitStack):
    """Appends blocks of examples to a split's files until `finish`. A later writer can `resume` from its `state`."""

    def __init__(self, folder: Path, summary: SplitSummary) -> None:
        super().__init__()
        folder.mkdir(exist_ok=True)
        self.summary = summary
        self._folder = folder
        for name in _FILES:
            (folder / name).touch()
        self._files = {name: self.enter_context((folder / name).open("r+b")) for name in _FILES}
        self._checksums = {name: xxhash.xxh3_128() for name in _FILES}

    def _count(self, name: str) -> int:
        return self._files[name].tell() // np.dtype(_FILES[name]).itemsize

    @property
    def examples(self) -> int:
        return self._count("index")

    def append(self, block: Block) -> None:
        index = block.index.copy()
        for name in _STREAMS:
            index[f"{name}_end"] += self._count(name)
        for name, data in (block.streams | {"index": index.tobytes()}).items():
            self._files[name].write(data)
            self._checksums[name].update(data)

    def state(self) -> dict[str, Any]:
        for file in self._files.values():
            file.flush()
        files = {name: [file.tell(), self._checksums[name].hexdigest()] for name, file in self._files.items()}
        return {"files": files, "summary": asdict(self.summary)}

    def resume(self, state: dict[str, Any]) -> bool:
        """Continues from a saved `state`. If the files differ from it, returns False and becomes unusable."""
        for name, (size, checksum) in state["files"].items():
            file = self._files[name]
            while data := file.read(min(_COUNTED_AT_ONCE, size - file.tell())):
                self._checksums[name].update(data)
            if self._checksums[name].hexdigest() != checksum:
                return False
        self.summary = _read_summary(state["summary"])
        return True

    def finish(self) -> None:
        for file in self._files.values():
            file.flush()
            file.truncate()  # An interrupted writer may have come further than it recorded.
        index, fingerprint = _mapped(self._folder / "index", _INDEX), hashlib.sha256()
        for start in range(0, len(index), _HASHED_AT_ONCE):
            part = index[start : start + _HASHED_AT_ONCE]
            digests = part["digest"] + part["in_group"].astype("<u8")
            fingerprint.update(np.stack([digests, part["source"].astype("<u8")], axis=1).tobytes())
        self.summary.fingerprint = fingerprint.hexdigest()
        (self._folder / "summary.json").write_text(json.dumps(asdict(self.summary)))


def _mapped(path: Path, kind: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, kind, "r")) if path.stat().st_size else np.zeros(0, kind)


class StoredSplit:
    """The `Split` that reads a `SplitWriter`'s folder. It has no read position, so any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = _read_summary(json.loads((folder / "summary.json").read_text()))
        self._index = _mapped(folder / "index", _INDEX)
        self._streams = {name: _mapped(folder / name, kind) for name, kind in _STREAMS.items()}

    @cached_property
    def lengths(self) -> np.ndarray:
        return self._index["length"].copy()

    @cached_property
    def label_counts(self) -> np.ndarray:
        return self._index["label_count"].copy()

    @cached_property
    def sources(self) -> np.ndarray:
        return self._index["source"].copy()

    @cached_property
    def rows(self) -> np.ndarray:
        return self._index["row"].copy()

    @cached_property
    def group_starts(self) -> np.ndarray:
        return np.append(np.flatnonzero(self._index["in_group"] == 0), len(self))

    @property
    def source_names(self) -> Sequence[str]:
        return self.summary.source_names

    @property
    def source_weights(self) -> Sequence[float]:
        return self.summary.source_weights

    @property
    def digests(self) -> np.ndarray:
        """A hash of each example's tokens and labels, by which duplicates are found."""
        return self._index["digest"]

    @property
    def prompt_digests(self) -> np.ndarray:
        """A hash of each example's prompt, whatever its answer."""
        return self._index["prompt_digest"]

    def class_counts(self, classes: int) -> np.ndarray:
        labels, counts = self._streams["labels"], np.zeros(classes, np.int64)
        for start in range(0, len(labels), _COUNTED_AT_ONCE):
            part = labels[start : start + _COUNTED_AT_ONCE]
            counts += np.bincount(part[part != IGNORED], minlength=classes)
        return counts

    def __len__(self) -> int:
        return len(self._index)

    def _slice(self, stream: str, index: int) -> np.ndarray:
        index = range(len(self))[index]
        ends = self._index[f"{stream}_end"]
        return self._streams[stream][ends[index - 1] if index else 0 : ends[index]]

    def __getitem__(self, index: int) -> Example:
        tokens, labels, types = (
            self._slice(name, index).astype(np.int64) for name in ("tokens", "labels", "types")
        )
        return Example(tokens, labels, types if len(types) else None)

    def copy_rows(self, rows: np.ndarray, folder: Path) -> "StoredSplit":
        """Writes the examples of some of `self.rows` to a new split in `folder`."""
        with SplitWriter(folder, replace(self.summary)) as writer:
            for index in np.flatnonzero(np.isin(self.rows, rows)).tolist():
                entry, streams = self._index[index : index + 1].copy(), {}
                for name in _STREAMS:
                    values = self._slice(name, index)
                    entry[f"{name}_end"] = len(values)
                    streams[name] = values.tobytes()
                writer.append(Block(entry, streams))
            writer.finish()
        return StoredSplit(folder)

    def origin(self, index: int) -> str:
        entry = self._index[index]
        return f"{self.summary.part_names[entry['part']]}, {'line' if entry['is_line'] else 'row'} {entry['number']}"

    def details(self, index: int) -> dict[str, Any]:
        return json.loads(self._slice("details", index).tobytes() or b"{}")
