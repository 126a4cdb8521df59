"""A split's examples on disk: flat arrays that are appended to once, and then mapped into memory."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from shardrun.trainer.data.encoding import Encoded
from shardrun.trainer.data.examples import Example

_STREAMS = {"tokens": "<i4", "labels": "<i4", "types": "u1", "details": "u1"}
_INDEX = np.dtype(
    [
        *((f"{stream}_end", "<i8") for stream in _STREAMS),
        ("length", "<i8"),
        ("label_count", "<i8"),
        ("source", "<i8"),
        ("row", "<i8"),
        ("part", "<i4"),
        ("is_line", "<i4"),
        ("number", "<i8"),
        ("digest", "<u8"),
        ("prompt_digest", "<u8"),
    ]
)


@dataclass(frozen=True)
class Place:
    """Where a row came from."""

    source: int
    row: int
    part: int
    is_line: bool
    number: int


@dataclass
class Tally:
    """The rows to which one thing happened."""

    rows: int
    first: str


@dataclass
class Summary:
    source_names: list[str]
    source_weights: list[float]
    part_names: list[str]
    shapes: list[str] = field(default_factory=list)
    """For each source, how its columns were read."""
    cut: Tally | None = None
    set_aside: dict[str, Tally] = field(default_factory=dict)
    notes: dict[str, Tally] = field(default_factory=dict)
    fingerprint: str = ""


@dataclass(frozen=True)
class Block:
    """Some examples as the bytes that are stored, with the index's ends counted from the block's start."""

    index: np.ndarray
    streams: dict[str, bytes]


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def pack(examples: Sequence[tuple[Encoded, Place, bytes]], labels_are_tokens: bool) -> Block:
    """Each example comes with its place and its details."""
    tokens = np.fromiter(chain.from_iterable(item.input_ids for item, _, _ in examples), "<i4").tobytes()
    labels = np.fromiter(chain.from_iterable(item.labels for item, _, _ in examples), "<i4").tobytes()
    types = b"".join(bytes(item.token_type_ids or ()) for item, _, _ in examples)
    entries, ends = [], [0, 0, 0, 0]
    for item, place, details in examples:
        sizes = (len(item.input_ids), len(item.labels), len(item.token_type_ids or ()), len(details))
        own_tokens = tokens[4 * ends[0] : 4 * (ends[0] + sizes[0])]
        own_labels = labels[4 * ends[1] : 4 * (ends[1] + sizes[1])]
        ends = [end + size for end, size in zip(ends, sizes, strict=True)]
        length = sizes[0] + sizes[1] * labels_are_tokens
        digests = (
            _digest(own_tokens + own_labels),
            _digest(own_tokens[: 4 * (item.prompt_length or sizes[0])]),
        )
        origin = (place.source, place.row, place.part, place.is_line, place.number)
        entries.append((*ends, length, item.label_count, *origin, *digests))
    streams = {
        "tokens": tokens,
        "labels": labels,
        "types": types,
        "details": b"".join(e[2] for e in examples),
    }
    return Block(np.array(entries, _INDEX), streams)


class SplitWriter(ExitStack):
    def __init__(self, folder: Path, summary: Summary) -> None:
        super().__init__()
        folder.mkdir()
        self.summary = summary
        self.examples = 0
        self._folder = folder
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in (*_STREAMS, "index")}
        self._ends = dict.fromkeys(_STREAMS, 0)
        self._hash = hashlib.sha256()

    def append(self, block: Block) -> None:
        index = block.index.copy()
        for name, kind in _STREAMS.items():
            index[f"{name}_end"] += self._ends[name]
            self._ends[name] += len(block.streams[name]) // np.dtype(kind).itemsize
            self._files[name].write(block.streams[name])
        self._files["index"].write(index.tobytes())
        self._hash.update(np.stack([index["digest"], index["source"].astype("<u8")], axis=1).tobytes())
        self.examples += len(index)

    def finish(self) -> None:
        self.summary.fingerprint = self._hash.hexdigest()
        (self._folder / "summary.json").write_text(json.dumps(asdict(self.summary)))


def _mapped(path: Path, kind: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, kind, "r")) if path.stat().st_size else np.zeros(0, kind)


class StoredSplit:
    """The `Split` of prepared data. It holds no position, so any thread may read it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        values = json.loads((folder / "summary.json").read_text())
        for name in ("set_aside", "notes"):
            values[name] = {reason: Tally(**tally) for reason, tally in values[name].items()}
        self.summary = Summary(**{**values, "cut": values["cut"] and Tally(**values["cut"])})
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

    @property
    def source_names(self) -> Sequence[str]:
        return self.summary.source_names

    @property
    def source_weights(self) -> Sequence[float]:
        return self.summary.source_weights

    @property
    def digests(self) -> np.ndarray:
        """Equal for examples of the same tokens and labels."""
        return self._index["digest"]

    @property
    def prompt_digests(self) -> np.ndarray:
        """Equal for examples that pose the same problem, whatever their answers."""
        return self._index["prompt_digest"]

    @property
    def all_labels(self) -> np.ndarray:
        return self._streams["labels"]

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

    def origin(self, index: int) -> str:
        entry = self._index[index]
        return f"{self.summary.part_names[entry['part']]}, {'line' if entry['is_line'] else 'row'} {entry['number']}"

    def details(self, index: int) -> dict[str, Any]:
        return json.loads(self._slice("details", index).tobytes() or b"{}")
