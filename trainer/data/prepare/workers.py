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
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

from shardrun.trainer.data.columns import ignored_fields
from shardrun.trainer.data.field_paths import without_fields
from shardrun.trainer.data.prepare.store import Block, Place, pack
from shardrun.trainer.data.readers.rows import RowError, SetAside, keyed
from shardrun.trainer.data.row_encoder import Encoded, EncodedRow, RowEncoder, RowFormat
from shardrun.trainer.data.row_sizes import characters
from shardrun.trainer.data.tokenizer import Tokenizer
from shardrun.trainer.util.errors import UserError

_CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 2**19
MOST_WORKERS = 8
# Starting workers takes longer than encoding this many chunks.
_FEW_CHUNKS = 4


class PendingRow(NamedTuple):
    """A row that is waiting to be encoded, with the split that it goes to."""

    values: dict[str, Any]
    row_format: RowFormat
    place: Place
    split: str
    part_name: str

    @property
    def origin(self) -> str:
        return f"{self.part_name}, {'line' if self.place.is_line else 'row'} {self.place.number}"


class RowEvent(NamedTuple):
    """A report for the user that one row was cut, set aside or changed."""

    split: str
    kind: str
    """`cut`, `set_aside` or `notes`."""
    reason: str
    origin: str


@dataclass(frozen=True)
class EncodedChunk:
    """What a worker returns for some rows: their examples, by split, and their events."""

    rows: int
    blocks: dict[str, Block]
    events: list[RowEvent]


def _unknown_notes(row: EncodedRow, tokenizer: Tokenizer) -> list[str]:
    """A note if the row's text has characters that the tokenizer turns into its unknown token."""
    if tokenizer.unknown_id is None:
        return []
    unknown = sum(example.input_ids.count(tokenizer.unknown_id) for example in row.examples)
    if not unknown:
        return []
    token = tokenizer.hf.unk_token
    frame = tokenizer.hf.num_special_tokens_to_add()
    if 2 * unknown < sum(len(example.input_ids) - frame for example in row.examples):
        return [f"the tokenizer lacks some characters, which the model sees as {token}"]
    return [
        f"most of the text is unknown to the tokenizer and becomes {token}, so it needs a model for its language"
    ]


def _encode_chunk(encoder: RowEncoder, label_ids: Mapping[str, int], items: list[PendingRow]) -> EncodedChunk:
    examples: dict[str, list[tuple[Encoded, Place, bytes]]] = {}
    events, ignored = [], ignored_fields(encoder.job)
    for item in items:
        scored = item.split != "train"
        try:
            visible, _ = without_fields(keyed(item.values), ignored)
            row = encoder.encode(item.row_format.read(visible), label_ids, scored)
        except SetAside as reason:
            events.append(RowEvent(item.split, "set_aside", str(reason), item.origin))
            continue
        except RowError as error:
            raise UserError(f"{item.origin}: {error}.") from None
        if row.cut:
            events.append(RowEvent(item.split, "cut", "", item.origin))
        notes = [*row.notes, *_unknown_notes(row, encoder.tokenizer)]
        events += [RowEvent(item.split, "notes", note, item.origin) for note in notes]
        for position, example in enumerate(row.examples):
            if encoder.keeps_rows and not (row.one_group and position):
                example = replace(example, columns={**example.columns, "row": item.values})
            values: dict[str, Any] = {"columns": example.columns} if example.columns else {}
            if scored:
                # A long document's windows would each repeat it.
                raw = item.values if example.details or not position else {}
                values |= {**example.details, "row": raw}
            details = json.dumps(values, default=str, skipkeys=True).encode() if values else b""
            place = replace(item.place, in_group=position) if row.one_group else item.place
            examples.setdefault(item.split, []).append((example, place, details))
    blocks = {split: pack(found, encoder.job.traits.encoder_decoder) for split, found in examples.items()}
    return EncodedChunk(len(items), blocks, events)


def _chunks(items: Iterable[PendingRow]) -> Iterator[list[PendingRow]]:
    chunk: list[PendingRow] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += characters(item.values)
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


_worker_state: tuple[RowEncoder, Mapping[str, int]]


def _start_worker(encoder: RowEncoder, label_ids: Mapping[str, int], parent: int) -> None:
    global _worker_state
    _worker_state = encoder, label_ids
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:
        # A worker that outlived a killed parent would hold the cache's lock for ever.
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(items: list[PendingRow]) -> EncodedChunk:
    return _encode_chunk(*_worker_state, items)


def default_workers(cores: int) -> int:
    return min(cores, MOST_WORKERS) if cores > 1 else 0


def worker_count(asked: int | str) -> int:
    """Returns how many workers to fork, or 0 where forking is unsafe. A fork need not import Transformers again."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    return asked if isinstance(asked, int) else default_workers(len(os.sched_getaffinity(0)))


def encode_rows(
    encoder: RowEncoder,
    label_ids: Mapping[str, int],
    items: Iterable[PendingRow],
) -> Iterator[EncodedChunk]:
    """Encodes the rows in chunks, and yields the chunks in order. No workers are started for only a few chunks."""
    rest = _chunks(items)
    first = list(islice(rest, _FEW_CHUNKS + 1))
    chunks = chain(first, rest)
    workers = worker_count(encoder.job.execution.data_workers)
    if not workers or len(first) <= _FEW_CHUNKS:
        yield from (_encode_chunk(encoder, label_ids, chunk) for chunk in chunks)
        return
    # Unless this is set, each forked worker warns that the tokenizer's own threads are off.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (encoder, label_ids, os.getpid()))
    pending: deque[Future[EncodedChunk]] = deque()
    try:
        for chunk in chunks:
            pending.append(pool.submit(_work, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
