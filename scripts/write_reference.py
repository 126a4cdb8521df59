"""Writes job.schema.json and docs/job.md from trainer/config/job.py. Run it after changing a key."""

import json
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from shardrun.trainer.config import data
from shardrun.trainer.config import job as schema
from shardrun.trainer.config.job_file import dotted_keys
from shardrun.trainer.config.job_schema import job_schema
from shardrun.trainer.config.objective import FrozenModel
from shardrun.trainer.run.files import to_json

ROOT = Path(__file__).parents[1]
INTRODUCTION = """\
<!-- Written by scripts/write_reference.py from trainer/config/job.py. -->
# The job

```sh
shardrun train examples/quickstart.yaml train.epochs=3 lora.r=32
```

A job is a YAML or JSON file, and the command line can override any key. Only `model.name` and `data.train` are
required. With `--model` and `--data`, which set those, you need no file.

Paths in a file are relative to that file, and paths on the command line to the working directory. A blank key
takes its default.

For completion and checks in an editor, save the schema with `shardrun schema > job.schema.json` and start the
job with this line:

```yaml
# yaml-language-server: $schema=job.schema.json
```

`shardrun --install-completion` completes commands and options in bash, zsh and fish.
"""


def choices(annotation: object) -> list[str]:
    """Return the values of a key that takes only named values, or an empty list for any other key."""
    return list(typing.get_args(annotation)) if typing.get_origin(annotation) is typing.Literal else []


def row(key: str, field: FieldInfo) -> str:
    default = field.default
    if field.is_required():
        shown = "required"
    elif default in (None, "", [], {}) or isinstance(default, BaseModel):
        shown = ""
    else:
        shown = f"`{default if isinstance(default, str) else json.dumps(default)}`"
    meaning = field.description or ""
    if any(f"`{name}`" not in meaning for name in choices(field.annotation)):
        meaning += f" One of {', '.join(f'`{name}`' for name in choices(field.annotation))}."
    return f"| `{key}` | {shown} | {meaning} |"


def table(title: str, keys: list[tuple[str, FieldInfo]], lead: str = "") -> str:
    head = [f"## {title}", "", *([lead, ""] if lead else []), "| key | default | meaning |", "|---|---|---|"]
    return "\n".join([*head, *(row(key, field) for key, field in keys)]) + "\n"


def own_keys(section: type[BaseModel]) -> list[tuple[str, FieldInfo]]:
    return list(section.model_fields.items())


def reference() -> str:
    keys = dict(dotted_keys())
    sections = [name for name in schema.Job.model_fields if any(key.startswith(f"{name}.") for key in keys)]
    parts = [
        INTRODUCTION,
        table("Top level", [pair for pair in own_keys(schema.Job) if pair[0] not in sections]),
    ]
    lists = ("data.train.", "data.eval.", "data.test.", "eval.hooks.")
    lists += ("objective.reference.", "objective.teacher.")
    for name in sections:
        inner = [
            pair for pair in keys.items() if pair[0].startswith(f"{name}.") and not pair[0].startswith(lists)
        ]
        parts.append(table(f"`{name}`", inner, keys[name].description or ""))
    roles = ", ".join(f"`{role}`" for role in typing.get_args(data.Role))
    source = "An entry of `data.train`, `data.eval` or `data.test`: a path, or these keys."
    parts.append(table("A source", own_keys(data.Source), f"{source}\n\nThe roles in `columns` are {roles}."))
    parts.append(table("A hook", own_keys(schema.Hook), "An entry of `eval.hooks`: a name, or these keys."))
    second = "`objective.teacher` or `objective.reference`: a name, or these keys."
    parts.append(table("A second model", own_keys(FrozenModel), second))
    return "\n".join(parts)


def generated() -> dict[Path, str]:
    return {
        ROOT / "job.schema.json": to_json(job_schema(), indent=2) + "\n",
        ROOT / "docs/job.md": reference(),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path.relative_to(ROOT)}")
