"""YAML as people mean it: `2e-4` is a number, while `4:00:00`, `007` and `no` stay text."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

import yaml

from shardrun.trainer.config.errors import UserError


class _WrittenFloat(float):
    """Remembers its spelling, for keys that want text: `name: 1.10` is not `1.1`."""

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
    """Quotes text that either YAML version would read as something else."""


def _float(loader: _Loader, node: yaml.ScalarNode) -> float:
    value = _WrittenFloat(node.value)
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
    """A number in a place that wants text, as it was typed."""
    if isinstance(value, _WrittenFloat):
        return value.text
    return str(value) if isinstance(value, int | float | Path) and not isinstance(value, bool) else value


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UserError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}.") from None


def read_mapping(path: Path) -> dict[str, Any]:
    """The keys of a YAML or JSON file, in any encoding that editors save."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    text = _as_meant(text)
    try:
        values = json.loads(re.sub(r"(?m)^\s*//.*", "", text), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        values = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        found = "is empty" if values is None else "does not hold keys"
        raise UserError(f"{path} {found}. It should have lines such as `key: value`.")
    return values


def _as_meant(text: str) -> str:
    """Undoes what copying from a page or a chat does to a file's layout. Values are left as they are."""
    if fenced := re.fullmatch(r"(\s*)```\w*(\r?\n.*\n)```\s*", text, re.DOTALL):
        text = fenced[1] + fenced[2]
    text = re.sub(
        r"(?m)^[ \xa0]*(?:-[ \xa0]+)?(?:\w+:\xa0+)?", lambda match: match[0].replace("\xa0", " "), text
    )
    # Beside spaces, a tab's depth would be a guess.
    if not re.search(r"(?m)^\t* +\S", text):
        text = re.sub(r"(?m)^\t+", lambda match: "  " * len(match[0]), text)
    return text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("repeated key")  # The YAML parser then names it, with its line.
    return dict(pairs)


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
