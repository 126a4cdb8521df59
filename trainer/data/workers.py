"""Encoding rows on several cores, in order, with only a few chunks in memory."""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.data.encoding import Encoded, Encoding, Shape
from shardrun.trainer.data.rows import RowError, SetAside, keyed
from shardrun.trainer.data.store import Block, Place, pack

_CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 2**19
_MOST_AUTO_WORKERS = 8
# Starting workers takes longer than encoding this many chunks.
_FEW_CHUNKS = 4


class Item(NamedTuple):
    values: dict[str, Any]
    shape: Shape
    place: Place
    split: str
    part_name: str

    @property
    def origin(self) -> str:
        return f"{self.part_name}, {'line' if self.place.is_line else 'row'} {self.place.number}"


class Event(NamedTuple):
    split: str
    kind: str
    """`cut`, `set_aside` or `notes`."""
    reason: str
    origin: str


@dataclass(frozen=True)
class Result:
    rows: int
    blocks: dict[str, Block]
    events: list[Event]


def _encode_chunk(encoding: Encoding, label_ids: Mapping[str, int], items: list[Item]) -> Result:
    examples: dict[str, list[tuple[Encoded, Place, bytes]]] = {}
    events = []
    for item in items:
        scored = item.split != "train"
        try:
            row = encoding.encode(item.shape.read(keyed(item.values)), label_ids, scored)
        except SetAside as reason:
            events.append(Event(item.split, "set_aside", str(reason), item.origin))
            continue
        except RowError as error:
            raise UserError(f"{item.origin}: {error}.") from None
        events += [Event(item.split, "cut", "", item.origin)] * row.cut
        events += [Event(item.split, "notes", note, item.origin) for note in row.notes]
        for example in row.examples:
            details = b""
            if scored:
                # A long document's windows would each repeat it.
                raw = item.values if example.details or example is row.examples[0] else {}
                details = json.dumps({**example.details, "row": raw}, default=str).encode()
            examples.setdefault(item.split, []).append((example, item.place, details))
    blocks = {split: pack(found, encoding.labels_are_tokens) for split, found in examples.items()}
    return Result(len(items), blocks, events)


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list):
        return sum(map(_size, value)) if value and not isinstance(value[0], int) else 4 * len(value)
    return len(value) if isinstance(value, str) else 4


def _chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += _size(item.values)
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


_worker_state: tuple[Encoding, Mapping[str, int]]


def _start_worker(encoding: Encoding, label_ids: Mapping[str, int], parent: int) -> None:
    global _worker_state
    _worker_state = encoding, label_ids
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:
        # A worker that outlived a killed parent would hold the cache's lock for ever.
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(items: list[Item]) -> Result:
    return _encode_chunk(*_worker_state, items)


def worker_count(asked: int | str) -> int:
    """Workers are forked, which spares each the seconds of importing transformers, and is safe on Linux."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    cores = len(os.sched_getaffinity(0))
    return asked if isinstance(asked, int) else min(cores, _MOST_AUTO_WORKERS) * (cores > 1)


def encode_rows(encoding: Encoding, label_ids: Mapping[str, int], items: Iterable[Item]) -> Iterator[Result]:
    rest = _chunks(items)
    first = list(islice(rest, _FEW_CHUNKS + 1))
    chunks = chain(first, rest)
    workers = worker_count(encoding.job.execution.data_workers)
    if not workers or len(first) <= _FEW_CHUNKS:
        yield from (_encode_chunk(encoding, label_ids, chunk) for chunk in chunks)
        return
    # Unless this is set, each forked worker warns that the tokenizer's own threads are off.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (encoding, label_ids, os.getpid()))
    pending: deque[Future[Result]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(_work, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
