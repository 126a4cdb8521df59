"""Parquet files, the Arrow files of `save_to_disk`, and data sets on the Hub."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardrun.trainer.config.data import Source
from shardrun.trainer.data.readers.rows import Row, listing
from shardrun.trainer.util.errors import UserError, one_line
from shardrun.trainer.util.packages import require_package
from shardrun.trainer.util.yaml_text import WrittenNumber

_BATCH_ROWS = 256


def _plain(value: Any, feature: Any) -> Any:
    """Undoes Arrow's encoding of a value: gives class labels by name, and drops the null keys that other rows added."""
    kind = feature.get("_type") if isinstance(feature, dict) else None
    if kind == "ClassLabel" and isinstance(value, int):
        return feature["names"][value] if 0 <= value < len(feature["names"]) else None
    if kind == "Json" and isinstance(value, str):
        return json.loads(value)
    if isinstance(value, list):
        inner = feature[0] if isinstance(feature, list) else feature.get("feature") if kind else None
        if inner is None and value and isinstance(value[0], int | str):
            return value
        if value and isinstance(value[0], tuple):
            return {key: _plain(item, None) for key, item in value}
        return [_plain(item, inner) for item in value]
    if isinstance(value, dict):
        fields = feature if isinstance(feature, dict) and not kind else {}
        return {key: _plain(item, fields.get(key)) for key, item in value.items() if item is not None}
    return value


def _with_short_floats(batch: Any) -> list[dict[str, Any]]:
    """A batch's rows. A 32-bit float keeps its value, and is spelled with the fewest digits that give it."""
    import pyarrow as pa

    rows = batch.to_pylist()
    for name in (field.name for field in batch.schema if pa.types.is_float32(field.type)):
        for row in rows:
            value = row[name]
            if value is not None and (text := repr(float(str(np.float32(value))))) != repr(value):
                row[name] = WrittenNumber(value)
                row[name].text = text
    return rows


def _rows(batches: Iterable[Any], features: dict[str, Any]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            for values in _with_short_floats(batch.slice(start, _BATCH_ROWS)):
                number += 1
                plain = {key: _plain(item, features.get(key)) for key, item in values.items()}
                yield Row(plain, number, "row")


def _features(schema: Any) -> dict[str, Any]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features") or {}


def read_arrow(path: Path) -> Iterator[Row]:
    """Streams a Parquet or Arrow file, whose format is told from its first bytes."""
    import pyarrow as pa
    import pyarrow.parquet as parquet

    try:
        with pa.OSFile(str(path)) as stream:
            start = stream.read(6)
            stream.seek(0)
            if start.startswith(b"PAR1"):
                table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                batches, schema = table.iter_batches(_BATCH_ROWS, use_threads=False), table.schema_arrow
            elif start == b"ARROW1":
                table = pa.ipc.open_file(stream)
                batches, schema = map(table.get_batch, range(table.num_record_batches)), table.schema
            else:
                batches = pa.ipc.open_stream(stream)
                schema = batches.schema
            yield from _rows(batches, _features(schema))
    except pa.ArrowException as error:
        raise UserError(
            f"{path} is damaged or cut short ({str(error)[:120]}). Copy or write it again."
        ) from None


def choose_split(name: str, present: Sequence[str], wanted: Sequence[str]) -> str:
    """The first of the `wanted` splits that is present. Raises `UserError` if there is none."""
    for split in wanted:
        if split in present:
            return split
    raise UserError(
        f"{name} has no split named {wanted[0]!r}; it has {listing(present)}. Name one as the source's `split`."
    )


def read_hub(source: Source, commit: str | None, split_names: Sequence[str]) -> Iterator[Row]:
    """Streams a Hub data set at that commit: the source's own `split`, or else the first of `split_names` it has."""
    require_package("datasets", f"{source.path} is not a file or folder here, and reading it from the Hub")
    import datasets

    try:
        data = datasets.load_dataset(source.path, source.subset, split=source.split, revision=commit)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{source.path} is not a file or folder here, and the Hub did not give it as a data set: "
            f"{one_line(error)}.\nCheck the name, `subset` and `split`; for a private or gated data set, set HF_TOKEN."
        ) from None
    if source.split is None:
        data = data[choose_split(source.path, list(data), split_names)]
    yield from _rows(data.with_format("arrow").iter(_BATCH_ROWS), data.features.to_dict())
