"""The JSON Schema of a job file. It accepts the shorthands that the loader does, so it is looser than `Job`."""

from typing import Any, get_args

from shardrun.trainer.config.job import Job

Schema = dict[str, Any]

# YAML 1.1 tools read `2e-4` as text, and `4:00:00` or `1.10` as numbers.
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_NOTES = ("description", "default")


def _forms(schema: Schema) -> list[Schema]:
    """Flatten a value's nested `anyOf` alternatives into one list."""
    schema = {_BOUNDS.get(key, key): value for key, value in schema.items() if key not in ("title", *_NOTES)}
    if "anyOf" in schema:
        return [form for option in schema["anyOf"] for form in _forms(option)]
    return [schema, _NUMBER_AS_TEXT] if schema.get("type") == "number" else [schema]


def _key(schema: Schema, required: bool, also: list[Schema]) -> Schema:
    """Build one key's schema, with `also` as extra alternatives. An optional key may be null, for its default."""
    forms = _forms(schema) + also + ([] if required else [{"type": "null"}])
    notes = {note: schema[note] for note in _NOTES if schema.get(note) not in (None, "", {})}
    if isinstance(notes.get("default"), dict):
        del notes["default"]
    return notes | {"anyOf": [form for index, form in enumerate(forms) if form not in forms[:index]]}


def job_schema() -> Schema:
    schema = Job.model_json_schema()
    number, text = {"type": "number"}, {"type": "string"}
    also: dict[str, list[Schema]] = {
        "Job.model": [text], "Job.lora": [{"type": "boolean"}], "Job.name": [number], "Model.revision": [number],
        "Source.revision": [number], "Slurm.time": [number], "Slurm.account": [number],
        "Data.labels": [{"type": "array", "items": {"type": ["string", "number"]}}],
        "Slurm.sbatch": [{"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}}],
    }  # fmt: skip
    for name, section in {"Job": schema, **schema["$defs"]}.items():
        section["properties"] = {
            key: _key(value, key in section.get("required", ()), also.get(f"{name}.{key}", []))
            for key, value in section["properties"].items()
        }
    tracker = {"enum": list(get_args(get_args(Job.model_fields["report_to"].annotation)[0]))}
    trackers = {"type": "array", "items": tracker}
    schema["properties"]["report_to"]["anyOf"] = [tracker, trackers, {"type": "null"}]
    schema["properties"]["$schema"] = text
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "shardrun job"}
