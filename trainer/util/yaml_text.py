"""Reading and writing YAML without YAML 1.1's surprises.

`2e-4` is a number, while `4:00:00`, `007` and `no` stay text. A repeated key is an error, and so is a
document that is nested too deeply or grows too large once its aliases are written out.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from shardrun.trainer.util.decoding import read_text
from shardrun.trainer.util.errors import UserError, first_line

MAX_NESTING = 100
"""The deepest that a job, or a row of data, may be nested."""
_MAX_FILE_BYTES = 4 * 2**20
_MAX_VALUES = 200_000
_MAX_CHARACTERS = 64 * 2**20
_TOO_DEEP = (
    f"it is nested more than {MAX_NESTING} levels deep, or an alias is inside its own anchor. Flatten it"
)


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, yaml.MappingNode):
        return (node for pair in value.value for node in pair)
    if isinstance(value, yaml.SequenceNode):
        return value.value
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def check_size(document: Any, origin: str) -> None:
    """Refuse parsed values, or YAML nodes, beyond the limits. An alias counts in full each time that it is used."""
    pending, values, characters = [(document, 0)], 0, 0
    while pending:
        value, depth = pending.pop()
        members = list(_members(value))
        values += len(members)
        characters += len(value.value) if isinstance(value, yaml.ScalarNode) else 0
        if depth > MAX_NESTING:
            raise UserError(f"{origin}: {_TOO_DEEP}.")
        if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
            raise UserError(
                f"{origin}: with its aliases written out, it has over {_MAX_VALUES:,} values or "
                f"{_MAX_CHARACTERS:,} characters. Check that this is the file that you meant."
            )
        pending += [(member, depth + 1) for member in members]


class WrittenNumber(float):
    """A float that remembers its spelling, so that `1.10` does not become `1.1` where text is wanted."""

    text: str


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"the key {key.value!r} is given twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes any string which YAML 1.1 or `_Loader` would read as another type."""


def _float(loader: _Loader, node: yaml.ScalarNode) -> float:
    value = WrittenNumber(node.value)
    value.text = node.value
    return value


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(?:0|[1-9][0-9]*(?:_[0-9]{3})*)",
    "float": r"-?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:float", _float)


def as_written(value: Any) -> Any:
    """Turn a number or a path into text, spelled as it was typed. Other values pass unchanged."""
    if isinstance(value, WrittenNumber):
        return value.text
    return str(value) if isinstance(value, int | float | Path) and not isinstance(value, bool) else value


def parse_yaml(text: str, origin: str) -> Any:
    """Parse YAML text, or raise a `UserError` that names `origin` and the line."""
    try:
        loader = _Loader(text)
        document = loader.get_single_node()
        check_size(document, origin)
        return document and loader.construct_document(document)
    except RecursionError:
        raise UserError(f"{origin}: {_TOO_DEEP}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin}: not valid YAML: {first_line(error)}.") from None


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON file that holds a mapping, in any encoding that editors save."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise UserError(
                f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, too large for a file of settings. "
                "If it holds data, give it with --data."
            )
        text = _repair_pasted(read_text(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        values = json.loads(re.sub(r"(?m)^\s*//.*", "", text), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        values = parse_yaml(text, str(path))
    check_size(values, str(path))
    if not isinstance(values, dict):
        found = "is empty" if values is None else "does not hold keys"
        raise UserError(f"{path} {found}. It should have lines such as `key: value`.")
    return values


def _repair_pasted(text: str) -> str:
    """Removes the code fences, and repairs the indentation, of text that was pasted from a web page or a chat."""
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL):
        text = fenced[1] + fenced[2]
    text = re.sub(
        r"(?m)^[ \xa0]*(?:-[ \xa0]+)?(?:\w+:\xa0+)?", lambda match: match[0].replace("\xa0", " "), text
    )
    # If spaces indent too, a tab's width is ambiguous, so tabs are left for the parser to refuse.
    if not re.search(r"(?m)^\t* +\S", text):
        text = re.sub(r"(?m)^\t+", lambda match: "  " * len(match[0]), text)
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("repeated key")  # The YAML parser then names it, with its line.
    return dict(pairs)


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
