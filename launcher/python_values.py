"""Turns the Python objects in a job into what a job file can hold, so that the ranks and a resume can read them.

Rows become a file that is named after its contents, and a function becomes the name that it is imported by.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from shardrun.trainer.config.data import Source
from shardrun.trainer.config.job_file import JobSource, Overrides, parsed_overrides
from shardrun.trainer.data.readers.chat_keys import is_chat
from shardrun.trainer.run.checksums import file_checksum
from shardrun.trainer.run.disk import writing_to
from shardrun.trainer.run.files import discard, draft_path
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.yaml_text import read_mapping

Rows = Any
"""A path or a Hub id, a `datasets.Dataset`, a pandas DataFrame or Series, or a list of dicts or of chats."""

_SPLITS = ("data.train", "data.eval", "data.test")
_FIND_MODULE = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1]).origin)"


def _is_a(value: Any, module: str, name: str) -> bool:
    """Test `isinstance` without importing the module. If it is not imported yet, no instance can exist."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_table(value: Any) -> bool:
    return _is_a(value, "datasets", "Dataset") or _is_a(value, "pandas", "DataFrame")


def _is_chat(value: Any) -> bool:
    """Return whether the value is a list or an array of dicts, like the messages of one chat."""
    is_list = isinstance(value, list | tuple) or _is_a(value, "numpy", "ndarray")
    return is_list and len(value) > 0 and isinstance(value[0], Mapping)


def _is_rows(value: Any) -> bool:
    """Return whether the value is a list of rows, as opposed to sources such as `{"path": ..., "weight": 2}`."""
    if not isinstance(value, list | tuple) or not value:
        return _is_a(value, "pandas", "Series")
    if not isinstance(value[0], Mapping):
        return _is_chat(value[0]) and is_chat(list(value[0]))
    return not ("path" in value[0] and value[0].keys() <= Source.model_fields.keys())


def _is_short_float(dtype: Any) -> bool:
    return str(dtype).lower() in ("float16", "float32")


def _as_json(value: Any) -> Any:
    if _is_short_float(getattr(value, "dtype", None)):  # 0.1, and not 0.10000000149011612.
        return value.astype(str).astype(float).tolist()
    for method in ("tolist", "isoformat"):  # Arrays and NumPy's scalars; dates.
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a {type(value).__name__}")


def _write_rows(rows: Iterable[Any], file: Path) -> None:
    with file.open("w", encoding="utf-8") as lines:
        for number, row in enumerate(rows, 1):
            try:
                row = {"messages": row} if _is_chat(row) else row
                if not isinstance(row, Mapping):
                    raise TypeError(f"it is a {type(row).__name__}")
                print(json.dumps(dict(row), default=_as_json), file=lines)
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"Row {number} cannot be stored: {error}. A row is a dict of texts, numbers, lists and dicts."
                ) from None


def _frame_rows(frame: Any) -> Iterable[dict[str, Any]]:
    """Yield a DataFrame's rows, with None for missing values. A named index counts as a column."""
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    if not frame.columns.is_unique:
        raise UserError(
            f"The DataFrame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}."
        )
    columns = [_column_values(column) for _, column in frame.items()]
    return (dict(zip(frame.columns, values, strict=True)) for values in zip(*columns, strict=True))


def _column_values(column: Any) -> list[Any]:
    """Return a Series' values without pandas' type conversions, and with None for missing values."""
    values = column.astype(object).where(column.notna(), None).tolist()
    if column.dtype.kind != "f":
        return values
    if _is_short_float(column.dtype):
        short = column.to_numpy(str(column.dtype).lower(), na_value=0)
        values = [value and number for value, number in zip(values, _as_json(short), strict=True)]
    # pandas turns a column of whole numbers into floats as soon as one is missing.
    if None in values and all(value is None or value.is_integer() for value in values):
        return [None if value is None else int(value) for value in values]
    return values


def _plain_rows(rows: Rows) -> Iterable[Any]:
    if not _is_a(rows, "pandas", "Series"):
        return _frame_rows(rows) if is_table(rows) else rows
    values = _column_values(rows)
    return (each if isinstance(each, Mapping) or _is_chat(each) else {"text": each} for each in values)


def store_rows(rows: Rows, folder: Path) -> Path:
    """Write rows to a file in the folder, and return it. The same rows always give the same file."""
    is_dataset = _is_a(rows, "datasets", "Dataset")
    if is_dataset and rows.format["type"] == "custom":
        raise UserError("A Dataset's transform cannot be stored with it. Apply it with .map() instead.")
    draft = draft_path(folder / "rows")
    with writing_to(folder, "Free some space, or set `output` to a folder that can be written to."):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            if is_dataset:  # Parquet keeps the names of its classes.
                rows.to_parquet(draft)
            else:
                _write_rows(_plain_rows(rows), draft)
            return draft.replace(
                folder / f"rows-{file_checksum(draft)[:16]}.{'parquet' if is_dataset else 'jsonl'}"
            )
        finally:
            discard(draft)


def function_name(function: Callable[..., Any]) -> str:
    """Return the `module:function` or `file.py:function` that another process can load, or raise `UserError`."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    name, file = getattr(function, "__qualname__", type(function).__name__), getattr(module, "__file__", None)
    if (
        module is None
        or module.__name__ == "__main__"
        or not file
        or getattr(module, name, None) is not function
    ):
        raise UserError(
            f"The ranks are other processes, and cannot import {name}. Define it at the top of a .py file of its own "
            "(in a notebook, with %%writefile), and import it from there."
        )
    found = subprocess.run(
        [sys.executable, "-c", _FIND_MODULE, module.__name__], capture_output=True, text=True, check=False
    )
    is_found = found.stdout.strip().endswith(file)
    # A file's path holds from any folder that the run is resumed in. A package's modules need their package.
    if not module.__package__ and (not is_found or Path(file).parent == Path.cwd()):
        return f"{file}:{name}"
    if not is_found:
        raise UserError(
            f"The ranks would not find the module {module.__name__}. Install it, or set PYTHONPATH."
        )
    return f"{module.__name__}:{name}"


def plain_value(value: Any, key: str, folder: Path) -> Any:
    """Return the value of the dotted `key`, with rows replaced by files in `folder` and functions by their names."""
    if is_table(value) or (key.removesuffix(".path") in _SPLITS and _is_rows(value)):
        return str(store_rows(value, folder))
    if _is_a(value, "datasets", "DatasetDict") or _is_a(value, "datasets", "IterableDataset"):
        raise UserError(
            f"{key} cannot be a {type(value).__name__}. Give one Dataset for each of data.train, data.eval and "
            "data.test."
        )
    if _is_a(value, "pandas", "Series"):
        value = _column_values(value)
    if isinstance(value, Mapping):
        return {
            name: plain_value(inner, f"{key}.{name}".lstrip("."), folder) for name, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain_value(each, key, folder) for each in value]
    if isinstance(value, Path):
        return str(value)
    if callable(value):
        return function_name(value)
    return value.tolist() if _is_a(value, "numpy", "ndarray") or _is_a(value, "numpy", "generic") else value


def plain_overrides(overrides: Overrides, folder: Path) -> Overrides:
    return plain_value(overrides, "", folder) if isinstance(overrides, Mapping) else overrides


def _rows_folder(job: JobSource, overrides: Overrides) -> Path:
    """Return `data` in the job's output folder, or `runs/data` if the output will be named after the rows' file."""
    given = overrides if isinstance(overrides, Mapping) else dict(parsed_overrides(overrides))
    output, base = given.get("output"), Path.cwd()
    if not output and isinstance(job, Mapping):
        output = job.get("output")
    elif not output and isinstance(job, str | Path):
        output, base = read_mapping(Path(job)).get("output"), Path(job).absolute().parent
    return base / Path(str(output)).expanduser() / "data" if output else Path.cwd() / "runs" / "data"


def plain_job(job: JobSource, overrides: Overrides, data: Rows) -> tuple[JobSource, Overrides, Any]:
    """Return these arguments of `load_job` with each Python object replaced by what a job file can hold."""
    folder = _rows_folder(job, overrides)
    return (
        plain_value(job, "", folder) if isinstance(job, Mapping) else job,
        plain_overrides(overrides, folder),
        plain_value(data, "data.train", folder),
    )
