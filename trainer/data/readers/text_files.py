"""Streaming a file as text, whatever its compression, encoding and line ends."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from shardrun.trainer.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Reading, Row
from shardrun.trainer.util.decoding import guess_encoding
from shardrun.trainer.util.errors import UserError

LAST_PASSAGE = "ends_the_file"
"""The column in which `read_passages` marks a file's last passage, which alone gets an EOS token."""
_BUFFER_BYTES = 2**16
_SET_ENCODING = "name its `encoding`, as in data.encoding=cp1250"


class _Contents(io.RawIOBase):
    """A decompressed stream whose failures are all `OSError`s. Each decompressor has a type of its own."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)
        except Exception as error:  # From a decompressor, whose types are not documented.
            raise OSError(str(error) or type(error).__name__) from error


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file's contents, decompressing gzip, bzip2, xz and Zstandard."""
    # Given no name, xopen goes by the contents. A download often keeps its `.gz` after it is unpacked.
    with (
        path.open("rb") as file,
        open(file.fileno(), "rb", closefd=False) as nameless,
        xopen(nameless, "rb", threads=0) as stream,
    ):
        yield io.BufferedReader(_Contents(stream), _BUFFER_BYTES)


def choose_encoding(path: Path, declared: str | None, reading: Reading) -> str:
    """Return the encoding that the job declares, or else chardet's guess. A guess other than Unicode gets a notice."""
    if declared:
        return declared
    with open_bytes(path) as stream:
        guess = guess_encoding(stream)
    if not guess.is_unicode:
        reading.notify(guess.notice(path, _SET_ENCODING))
    return guess.encoding


def _undecodable_line(path: Path, encoding: str) -> int:
    """Find the first line that reads differently when bad bytes are replaced and when they are left out."""
    line = 1
    with open_bytes(path) as one, open_bytes(path) as other, suppress(UnicodeError):
        replaced = io.TextIOWrapper(one, encoding, "replace")
        ignored = io.TextIOWrapper(other, encoding, "ignore")
        while (piece := replaced.readline(_BUFFER_BYTES)) and piece == ignored.readline(_BUFFER_BYTES):
            line += piece.endswith("\n")
    return line


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Open a file as text without its byte-order mark. Every kind of line end is read as a line feed."""
    try:
        with open_bytes(path) as stream:
            text = io.TextIOWrapper(stream, encoding)
            if stream.peek()[:4].decode(encoding, "ignore").startswith("\ufeff"):
                text.read(1)
            yield text
    except UnicodeError:
        raise UserError(
            f"{path}, line {_undecodable_line(path, encoding)}: this is not {encoding} text. The file is damaged, "
            f"mixes encodings or is in another one. Save it as UTF-8, or {_SET_ENCODING}."
        ) from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Streams a file's lines with their line ends. Raises `UserError` for a line longer than a row may be."""
    with open_text(path, encoding) as stream:
        number = 0
        while line := stream.readline(MAX_ROW_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(f"{path}, line {number}: {TOO_LARGE}.")
            # Files that were joined with `cat` keep their byte-order marks.
            yield line.removeprefix("\ufeff")


def read_passages(path: Path, encoding: str, reading: Reading) -> Iterator[Row]:
    """Streams a text file as passages of a few context windows each, so that some of it can be held out."""
    size, line = reading.passage_characters, 1
    with open_text(path, encoding) as stream:
        text = stream.read(2 * size)
        while text[size:].strip() or (more := stream.read(size)):
            if not text[size:].strip():
                text += more
                if len(text) > MAX_ROW_CHARACTERS:
                    raise UserError(f"{path}, line {line}: {TOO_LARGE}.")
                continue
            cut = _break_before(text, size)
            yield Row({"text": text[:cut], LAST_PASSAGE: False}, line, "line")
            line += text.count("\n", 0, cut)
            text = text[cut:] + stream.read(cut)
    if text.strip():
        ending = "\n" if "\n" in text[len(text.rstrip()) :] else ""
        yield Row({"text": text.rstrip() + ending, LAST_PASSAGE: True}, line, "line")


def _break_before(text: str, limit: int) -> int:
    for separator in ("\n\n", "\n"):
        if (found := text.rfind(separator, limit // 2, limit)) >= 0:
            return found + len(separator)
    # Tokenizers join a space to the word after it.
    return found if (found := text.rfind(" ", limit // 2, limit)) > 0 else limit
