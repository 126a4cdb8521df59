"""Finds a source's files and picks their readers. Runs and exports are skipped, so `output` may be among the data."""

import difflib
import glob
import json
import os
import re
import time
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from shardrun.trainer.config.data import Source
from shardrun.trainer.data.readers.arrow_files import choose_split, read_arrow, read_hub
from shardrun.trainer.data.readers.conll import read_conll
from shardrun.trainer.data.readers.json_files import holds_json_lines, read_json
from shardrun.trainer.data.readers.rows import Reading, Row
from shardrun.trainer.data.readers.tables import known_header_names, read_delimited, read_workbook
from shardrun.trainer.data.readers.text_files import choose_encoding, open_bytes, open_text, read_passages
from shardrun.trainer.run.cache import file_digest, recall, remember
from shardrun.trainer.run.outputs import without_outputs
from shardrun.trainer.util.decoding import print_once
from shardrun.trainer.util.errors import UserError

_SPLIT_NAMES = {
    "train": ("train", "training", "train_sft"),
    "eval": ("validation", "valid", "val", "dev", "eval", "test", "test_sft"),
    "test": ("test", "test_sft"),
}
_SPLIT_WORDS = {
    **dict.fromkeys(
        ("train", "training", "trn", "entrenamiento", "entraînement", "treino", "训练", "訓練"), "train"
    ),
    **dict.fromkeys(
        ("validation", "validate", "valid", "val", "dev", "development", "eval", "evaluation"), "eval"
    ),
    **dict.fromkeys(("validación", "validacion", "validação", "validierung", "验证", "検証"), "eval"),
    **dict.fromkeys(("tst", "held_out", "hold_out", "prueba", "teste", "测试", "テスト"), "test"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
_SPLIT_NAME = re.compile(
    rf"(?:[a-z]+[_.]|public|private)?({'|'.join(_SPLIT_WORDS)})(?:(?:[_.][a-z0-9]+){{1,2}}|\d|[ab]| ?set|集)?"
)
_FORMATS = {
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("csv", "tsv", "tab"), "table"),
    **dict.fromkeys(("parquet", "pq", "arrow", "feather"), "arrow"),
    **dict.fromkeys(("xlsx", "xlsm"), "workbook"),
    **dict.fromkeys(("conll", "conllu", "iob", "iob2", "bio"), "conll"),
    **dict.fromkeys(("txt", "text", "md", "rst"), "text"),
}
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|dataset_infos?\.json|[._~].*", re.IGNORECASE)
_HUB_RECHECK_SECONDS = 3600


def split_kind(name: str) -> str | None:
    """Returns `train`, `eval` or `test` for a split's name such as `dev` or `test_sft`, and None for any other name."""
    if len(name) >= 40:
        return None
    normal = unicodedata.normalize("NFKC", name).strip().casefold().rstrip(".").replace("-", "_")
    found = _SPLIT_NAME.fullmatch(normal)
    return _SPLIT_WORDS[found[1]] if found else None


def _suffix(path: Path) -> str:
    return re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower()).rpartition(".")[2]


@dataclass(frozen=True)
class Part:
    """One file of a source, or the whole of a data set on the Hub."""

    source: Source
    split_names: tuple[str, ...]
    path: Path | None = None
    commit: str | None = None
    encoding: str | None = None
    """The encoding that the job gives for this file. None leaves it to be detected."""

    @property
    def name(self) -> str:
        return str(self.path or self.source.path)

    @property
    def form(self) -> str | None:
        """The format that the file's extension shows, such as `json` or `table`, or `hub`. None if it is unknown."""
        return _FORMATS.get(_suffix(self.path)) if self.path else "hub"

    @property
    def is_chosen_split(self) -> bool:
        """Whether the source's `split` selects this part or its sheet, as in a folder, a workbook or on the Hub."""
        return self.form in ("hub", "workbook") or Path(self.source.path).is_dir()

    @cached_property
    def checksum(self) -> str | None:
        """The file's checksum, or the commit of a data set on the Hub."""
        try:
            return file_digest(self.path) if self.path else self.commit
        except OSError as error:
            raise UserError(f"Cannot read {self.name}: {error.strerror}. Check its permissions.") from None

    def identity(self) -> list[Any]:
        """This part's entry in the cache key, which changes whenever its rows may have."""
        return [self.name, self.checksum, self.source.subset, self.split_names, self.encoding]

    def rows(self, reading: Reading) -> Iterator[Row]:
        if self.path is None:
            yield from read_hub(self.source, self.commit, self.split_names)
            return
        try:
            yield from self._file_rows(self.path, reading)
        except OSError as error:
            cause = error.strerror or error
            raise UserError(f"Cannot read {self.name}: {cause}. Check that the file is whole.") from None

    def _file_rows(self, path: Path, reading: Reading) -> Iterator[Row]:
        with open_bytes(path) as stream:
            start = stream.read(64)
        suffix = _suffix(path)
        form = _FORMATS.get(suffix)
        if not start:
            return iter(())
        if start.startswith(b"version https://git-lfs"):
            raise UserError(
                f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
            )
        if form == "arrow" or (form is None and start.startswith((b"PAR1", b"ARROW1"))):
            return read_arrow(path)
        if form == "workbook" or (start.startswith(b"PK\x03\x04") and form == "table"):
            return read_workbook(path, reading, self.source.subset, self.split_names)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-")):
            raise _unknown_format(path)
        encoding = choose_encoding(path, self.encoding, reading)
        if form == "json" or (form in (None, "text") and _looks_like_json(path, encoding)):
            return read_json(path, encoding, reading)
        if reading.plain_text == "conll" and (form is None or form == "text" or suffix == "tsv"):
            form = "table" if _holds_tag_lists(path, encoding, reading) else "conll"
        if form == "conll":
            return read_conll(path, encoding)
        if form == "text" and reading.plain_text == "passages":
            return read_passages(path, encoding, reading)
        if form is None and not known_header_names(path, encoding, reading):
            raise _unknown_format(path)
        return read_delimited(path, encoding, reading, "," if suffix == "csv" else "\t")


def _unknown_format(path: Path) -> UserError:
    return UserError(
        f"{path} is in no format that can be read. Save it as .jsonl, .json, .csv, .tsv, .xlsx, .parquet, "
        ".conll or .txt; all but .xlsx and .parquet may be compressed as .gz, .bz2, .xz or .zst."
    )


def _looks_like_json(path: Path, encoding: str) -> bool:
    with open_text(path, encoding) as stream:
        start = stream.read(256)
    return bool(re.match(r'\s*\[\s*\{\s*"', start)) or (
        start.startswith("{") and holds_json_lines(path, encoding)
    )


def _holds_tag_lists(path: Path, encoding: str, reading: Reading) -> bool:
    with open_text(path, encoding) as stream:
        first = stream.readline(2**16).lower()
    return "tokens" in first and known_header_names(path, encoding, reading) > 1


def _folder_files(folder: Path, split_names: Sequence[str], named: bool) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        splits = json.loads((folder / "dataset_dict.json").read_text())["splits"]
        folder /= choose_split(str(folder), splits, split_names)
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        listed = json.loads((folder / "state.json").read_text())["_data_files"]
        return [folder / item["filename"] for item in listed]
    files = without_outputs(
        path
        for path in sorted(folder.rglob("*"))
        if _suffix(path) in _FORMATS
        and path.is_file()
        and not any(_NOT_DATA.fullmatch(name) for name in path.relative_to(folder).parts)
    )

    def marked(split: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
        return [path for path in files if word.search(str(path.relative_to(folder)).lower())]

    # A folder that holds several splits gives only the one asked for, so that no one trains on test rows.
    present = {split: marked(split) for names in (*_SPLIT_NAMES.values(), split_names) for split in names}
    present = {split: paths for split, paths in present.items() if paths}
    groups = {tuple(paths) for paths in present.values()}
    if named or (len(groups) > 1 and set().union(*groups) == set(files)):
        return present[choose_split(str(folder), list(present), split_names)]
    if len(groups) > 1 and "train" in present:
        raise UserError(
            f"Some files in {folder} are named after splits and others are not. Say which to read with a glob "
            f"such as {folder}/train*, or with the source's `split`."
        )
    return files


def _hub_commit(source: Source) -> str | None:
    """Returns the commit to read. Ranks and compute nodes reuse the launcher's answer, so they need no network."""
    if re.fullmatch(r"[0-9a-f]{40}", source.revision or ""):
        return source.revision
    key = ["hub", source.path, source.revision]
    known = recall(key)
    launched = "RANK" in os.environ or "SLURM_JOB_ID" in os.environ
    if known and (launched or time.time() - known["time"] < _HUB_RECHECK_SECONDS):
        return known["commit"]
    from huggingface_hub import HfApi

    try:
        commit = HfApi().dataset_info(source.path, revision=source.revision, timeout=10).sha
    except Exception as error:  # Its HTTP client, and so the types of its errors, differ between releases.
        # `datasets` may still have a copy, and otherwise says why not.
        print_once(f"The Hub did not say whether {source.path} has changed ({type(error).__name__}).")
        return known["commit"] if known else source.revision
    remember(key, {"commit": commit, "time": time.time()})
    return commit


def find_parts(source: Source, purpose: str, encoding: str | None = None) -> list[Part]:
    """Lists a source's files, or its one data set on the Hub. The source's own encoding overrides `encoding`.

    `purpose` is train, eval or test. It picks the split if the source has several and names none.
    """
    split_names = (source.split,) if source.split else _SPLIT_NAMES[purpose]
    path = Path(source.path)
    if path.is_dir():
        files = _folder_files(path, split_names, source.split is not None)
    elif path.is_file():
        files = [path]
    elif path.exists():
        raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save the data to a file.")
    elif glob.has_magic(source.path):
        matches = map(Path, sorted(glob.glob(source.path, recursive=True)))  # noqa: PTH207
        files = without_outputs(match for match in matches if match.is_file())
    elif path.is_absolute():
        raise UserError(f"data.{purpose}: {path} does not exist.{_similar_file(path)}")
    else:
        return [Part(source, split_names, commit=_hub_commit(source))]
    if not files:
        raise UserError(
            f"data.{purpose}: {path} holds no data files. Check the path and the files' extensions."
        )
    return [Part(source, split_names, file, encoding=source.encoding or encoding) for file in files]


def _similar_file(path: Path) -> str:
    names = [other.name for other in path.parent.glob("*")] if path.parent.is_dir() else []
    nearest = difflib.get_close_matches(path.name, names, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else " Check the path."
