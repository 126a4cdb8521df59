"""Writes the job's template arguments into the chat template of a GGUF file.

Ollama runs that template but passes it no arguments of the user's, and turns `enable_thinking` on by itself.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def _literal(value: Any) -> str:
    """Return the value as a Jinja literal, which is JSON except that null is `none`."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def fix_arguments(model: Path, arguments: Mapping[str, Any]) -> None:
    """Prepend statements that set these variables to each chat template in a model's folder."""
    if not (names := [name for name in arguments if name.isidentifier()]):
        return
    head = "".join(f"{{% set {name} = {_literal(arguments[name])} %}}" for name in names)
    for file in (*model.glob("chat_template.jinja"), *model.glob("additional_chat_templates/*.jinja")):
        # Jinja drops one line break after a tag, so the template's own first line stays as it is.
        file.write_text(f"{head}\n{file.read_text(encoding='utf-8')}", encoding="utf-8")
