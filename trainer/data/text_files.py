"""Opening a file as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from shardrun.trainer.config.errors import UserError
from shardrun.trainer.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, Reading, Row

LAST_PASSAGE = "ends_the_file"
_BLOCK_BYTES = 2**20
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
_NON_ASCII_RUN = re.compile(rb"[\x80-\xff]+")
_NOT_IN_WINDOWS_1252 = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")


def open_bytes(path: Path) -> Any:
    with path.open("rb") as stream:
        start = stream.read(10)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if start.startswith(b"BZh") and start[4:] == b"1AY&SY":
        return bz2.open(path)
    return lzma.open(path) if start.startswith(b"\xfd7zXZ") else path.open("rb")


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as stream:
        while block := stream.read(_BLOCK_BYTES):
            yield block


def _first_line_not_in(encoding: str, path: Path) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for block in _blocks(path):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    return None


def _is_windows_1252(path: Path) -> bool:
    """Western text has its accented letters one or two at a time, unlike Cyrillic, Chinese or damaged UTF-8."""
    total = foreign = as_utf8 = 0
    for block in _blocks(path):
        if _NOT_IN_WINDOWS_1252.search(block):
            return False
        for run in _NON_ASCII_RUN.findall(block):
            total += len(run)
            foreign += len(run) if len(run) > 3 else 0
            as_utf8 += sum(map(len, _UTF8_CHARACTER.findall(run)))
    return foreign * 3 < total and as_utf8 * 10 < total


def detect_encoding(path: Path, reading: Reading) -> str:
    with open_bytes(path) as stream:
        start = stream.read(4096)
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and start.count(0) * 5 > len(start):
        encoding = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    line = _first_line_not_in(encoding, path)
    if line is None:
        return encoding
    if encoding == "utf-8-sig" and not start.startswith(codecs.BOM_UTF8) and _is_windows_1252(path):
        reading.notify(f"{path} is not UTF-8 (line {line}), so it is read as Windows-1252.")
        return "cp1252"
    raise UserError(
        f"{path}, line {line}: the file is damaged, mixes encodings, or is in one other than UTF-8, UTF-16 "
        "and Windows-1252. Save it as UTF-8."
    )


def open_text(path: Path, encoding: str) -> IO[str]:
    """Every kind of line end is read as a line feed."""
    return io.TextIOWrapper(open_bytes(path), encoding=encoding, newline=None)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as stream:
        number = 0
        while line := stream.readline(MAX_ROW_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(f"{path}, line {number}: {TOO_LARGE}.")
            # Files that were joined with `cat` keep their byte-order marks.
            yield line.removeprefix("\ufeff")


def read_passages(path: Path, encoding: str, reading: Reading) -> Iterator[Row]:
    """A document in pieces of a few windows each, so that some of it can be held out."""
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
        text = text.rstrip() + "\n" * ("\n" in text[len(text.rstrip()) :])
        yield Row({"text": text, LAST_PASSAGE: True}, line, "line")


def _break_before(text: str, limit: int) -> int:
    for separator in ("\n\n", "\n"):
        if (found := text.rfind(separator, limit // 2, limit)) >= 0:
            return found + len(separator)
    # Tokenizers join a space to the word after it.
    return found if (found := text.rfind(" ", limit // 2, limit)) > 0 else limit
