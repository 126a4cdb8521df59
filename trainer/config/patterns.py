"""How `lora.targets` and `model.freeze` name the parts of a model.

A path is dotted, such as `model.layers.3.mlp.up_proj`. A plain name (`up_proj`) or a glob (`layers.[0-3].*`) matches
the end of a path. A pattern with regex syntax is a regular expression, and must match the whole path, as in PEFT.
"""

import re
from fnmatch import fnmatchcase

_NAME = re.compile(r"[\w.-]+")
_REGULAR_EXPRESSION = re.compile(r"[\\(|^$+{]|^\.\*")


def is_name(pattern: str) -> bool:
    return bool(_NAME.fullmatch(pattern))


def matches(path: str, pattern: str) -> bool:
    if is_name(pattern):
        return path == pattern or path.endswith(f".{pattern}")
    if _REGULAR_EXPRESSION.search(pattern):
        return bool(re.fullmatch(pattern, path))
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"*.{pattern}")


def check_pattern(key: str, pattern: str) -> None:
    """Raise `ValueError` for a regular expression that does not compile."""
    try:
        matches("", pattern)
    except re.error as error:
        raise ValueError(f"{key}: {pattern!r} is not a regular expression ({error}). Correct it") from None
