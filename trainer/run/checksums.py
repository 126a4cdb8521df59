"""Checksums of bytes, files and JSON objects. They are XXH3, which is faster than any disk and detects damage."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import xxhash

T = TypeVar("T")
R = TypeVar("R")

_BLOCK_BYTES = 2**20
_READERS = 8
_SEAL = "checksum"


def checksum(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def file_checksum(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as stream:
        while block := stream.read(_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest()


def map_files(read: Callable[[T], R], files: Iterable[T]) -> list[R]:
    """Call `read` on each file, several at a time, since one stream does not saturate a network disk."""
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(read, files))


def sealed(values: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON object with the checksum of its other keys added, whatever their order and spacing."""
    content = {key: value for key, value in values.items() if key != _SEAL}
    return content | {_SEAL: checksum(json.dumps(content, sort_keys=True).encode())}


def is_sealed(values: Any) -> bool:
    """Return whether this is a JSON object that came from `sealed` and has not changed since."""
    return isinstance(values, dict) and values.get(_SEAL) == sealed(values)[_SEAL]
