"""Decoding a user's text files: chardet guesses the encoding, and decoding is then strict."""

import io
import re
import sys
from functools import cache, partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import IO, NamedTuple

import chardet

from shardrun.trainer.util.errors import UserError

# Windows-1252 is the only Latin code page here: beside the others, a short file's £ or ñ is misread.
_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be",
    "cp1252", "cp1251", "koi8-r", "koi8-u", "cp1253", "cp1255", "cp1256", "cp874",
    "cp932", "euc_jis_2004", "gb18030", "big5hkscs", "cp949",
)  # fmt: skip
# The sample is short, so that damage further on in a UTF-8 file is reported and not taken for a code page.
_BLOCK_BYTES, _SAMPLE_BLOCKS = 128, 4


class EncodingGuess(NamedTuple):
    """The encoding that chardet finds in a file."""

    encoding: str
    excerpt: str
    """The first text that is not ASCII, as this encoding reads it. Empty for a file of plain ASCII."""

    @property
    def is_unicode(self) -> bool:
        return self.encoding.startswith("utf")

    def notice(self, path: Path, remedy: str) -> str:
        """Return the message that tells the user which encoding was assumed for `path`."""
        return (
            f"{path} is not valid UTF-8, so it is read as {self.encoding}, which gives {self.excerpt!r}. "
            f"If that is wrong, {remedy}."
        )


def guess_encoding(stream: IO[bytes]) -> EncodingGuess:
    """Ask chardet about the first bytes that are not plain ASCII, however late in the stream they come."""
    blocks = iter(partial(stream.read, _BLOCK_BYTES), b"")
    telling = dropwhile(lambda block: block.isascii() and 0 not in block, blocks)
    # The block beyond `max_bytes` tells chardet that the sample may end inside a character.
    sample = b"".join(islice(telling, _SAMPLE_BLOCKS + 1))
    found = chardet.detect(
        sample,
        max_bytes=_BLOCK_BYTES * _SAMPLE_BLOCKS,
        include_encodings=_ENCODINGS,
        no_match_encoding=None,
        compat_names=False,
    )["encoding"]
    encoding = found if found and found != "ascii" else "utf-8"
    excerpt = re.search(r".{0,20}[^\x00-\x7f].{0,20}", sample.decode(encoding, "replace"))
    return EncodingGuess(encoding, excerpt[0].strip() if excerpt else "")


@cache
def print_once(notice: str) -> None:
    """Print a notice to stderr, once for a file that is read several times."""
    print(f"note: {notice}", file=sys.stderr)


def read_text(path: Path) -> str:
    """Read the whole of a small file, such as a job or a template. Every line end becomes a line feed."""
    content = path.read_bytes()
    guess = guess_encoding(io.BytesIO(content))
    if not guess.is_unicode:
        print_once(guess.notice(path, "save the file with UTF-8 as its encoding"))
    try:
        return io.TextIOWrapper(io.BytesIO(content), guess.encoding).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UserError(
            f"{path}, line {line}: the file is damaged or mixes encodings. Save it as UTF-8."
        ) from None
