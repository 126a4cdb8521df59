"""CoNLL files: a token and its tag on each line, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from pathlib import Path

from shardrun.trainer.data.readers.rows import Row, column_key
from shardrun.trainer.data.readers.text_files import read_lines
from shardrun.trainer.util.errors import UserError

_TAG = re.compile(r"O|[BIESLU]-\S+|[A-Z$#]+")
_HEADERS = {(token, tag) for token in ("token", "word") for tag in ("tag", "label", "ner", "ner_tag")}


def _is_comment(line: str, fields: list[str], width: int) -> bool:
    """Whether a line is a comment. A hashtag or `#` can be a token, so a line that has a tag is not one."""
    if not line.startswith("#"):
        return False
    if re.match(r"#\s*[\w.]+(?: [\w.]+)? = ", line) or line.startswith("# id "):
        return True
    return "\t" not in line and not (len(fields) == (width or len(fields)) > 1 and _TAG.fullmatch(fields[-1]))


def read_conll(path: Path, encoding: str) -> Iterator[Row]:
    """Streams each sentence as a row of `tokens` and `tags`. The tag is the last column, or UPOS in CoNLL-U."""
    tokens: list[str] = []
    tags: list[str] = []
    start = width = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        line = line.strip(" \n")
        fields = [field.strip(" ") for field in re.split("\t+" if "\t" in line else " +", line.rstrip())]
        if not line.strip() or fields[0] == "-DOCSTART-":
            if tokens:
                yield Row({"tokens": tokens, "tags": tags}, start, "line")
            tokens, tags = [], []
            continue
        if not tokens and _is_comment(line, fields, width):
            continue
        if not width and (column_key(fields[0]), column_key(fields[-1])) in _HEADERS:
            continue
        width = width or max(2, len(fields))
        if len(fields) != width:
            raise UserError(
                f"{path}, line {number}: {line[:60]!r} should have {width} columns, a token first and its tag "
                "last. Fix the line; a blank one ends a sentence."
            )
        if width == 10 and re.fullmatch(r"\d+[-.]\d+", fields[0]):
            continue
        start = start if tokens else number
        token, tag = (
            (fields[1], fields[3]) if width == 10 and fields[0].isdigit() else (fields[0], fields[-1])
        )
        tokens.append(token)
        tags.append(tag)
    if tokens:
        yield Row({"tokens": tokens, "tags": tags}, start, "line")
