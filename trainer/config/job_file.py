"""Loading a job from a file and overrides, with validation and absolute paths."""

import copy
import difflib
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from shardrun.trainer.config.data import Role
from shardrun.trainer.config.identity import job_fingerprint
from shardrun.trainer.config.job import Job, set_dotted
from shardrun.trainer.config.other_names import OUR_KEYS
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.yaml_text import check_size, parse_yaml, read_mapping

JobSource = str | Path | Mapping[str, Any] | None
Overrides = Sequence[str] | Mapping[str, Any]

STORED_JOB_HEADER = "# Written by shardrun: the job of this run, with its defaults filled in.\n"
RUN_RECORD_FILE = ".shardrun-run.json"

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILE_NAME = re.compile(
    r".*\.(jsonl?|ndjson|gz|bz2|xz|zst|csv|tsv|parquet|txt|md|xlsx|conll|arrow|jinja2?|j2)", re.I
)
# Overrides of these keys are prose or names, where `a: b` or `#1` is not YAML.
FREE_TEXT = ("data.system", "data.prefix", "output", "name", "model.name", "model.base", "objective.name")


def load_job(
    file: JobSource = None,
    overrides: Overrides = (),
    *,
    model: str | None = None,
    data: str | None = None,
) -> Job:
    """Load and validate a job, or raise a `UserError` that lists its first problems.

    `file` is a YAML or JSON file, or a mapping of its keys. `model` and `data` set `model.name` and
    `data.train`, and `overrides` are applied last. Paths in the file are relative to the file, and all others
    to the working directory. The result has absolute paths, and its `output` and `name` filled in.
    """
    values: dict[str, Any] = {}
    if isinstance(file, Mapping):
        values = copy.deepcopy(dict(file))
    elif file is not None:
        values = read_mapping(Path(file))
        folder = Path(file).absolute().parent
        if _is_stored_job(Path(file)):
            values["output"] = "."
        _make_paths_absolute(values, folder)
    values.pop("$schema", None)
    if isinstance(values.get("model"), str):
        values["model"] = {"name": values["model"]}
    shortcuts = {key: value for key, value in {"model.name": model, "data.train": data}.items() if value}
    for key, value in [*shortcuts.items(), *parsed_overrides(overrides)]:
        set_dotted(values, key, value)
    check_size(values, "The job")
    _make_paths_absolute(values, Path.cwd())
    try:
        job = _validated(values)
    except ValidationError as error:
        origin = f"{file}: " if isinstance(file, str | Path) else ""
        raise UserError("\n".join(origin + line for line in _problems(error)[:5])) from None
    output = job.output or default_output(job)
    return job.updated({"output": output, "name": job.name or Path(output).name})


def default_output(job: Job) -> str:
    """Return the run folder of a job that names none."""
    return str(Path.cwd() / "runs" / f"train_{job.task}_{job_fingerprint(job)[:8]}")


def _is_stored_job(file: Path) -> bool:
    """Return whether this is a run folder's own job, which means that folder wherever it was copied or moved."""
    if file.name != "job.yaml":
        return False
    if file.with_name(RUN_RECORD_FILE).exists():
        return True
    beside_a_run = any(file.with_name(name).exists() for name in ("status.json", "plan.json"))
    return beside_a_run and file.read_bytes().startswith(STORED_JOB_HEADER.encode())


def _validated(values: dict[str, Any]) -> Job:
    """Validate the values, accepting a choice such as `schedule: Linear` in any case and with spaces around it."""
    try:
        return Job.model_validate(values)
    except ValidationError as error:
        for problem in error.errors():
            if problem["type"] in ("literal_error", "value_error") and isinstance(problem["input"], str):
                # For a single value given in place of a list, the error's location has an index that `values` lacks.
                with suppress(LookupError, TypeError):
                    holder: Any = values
                    for key in problem["loc"]:
                        if isinstance(holder[key], str):
                            holder[key] = holder[key].strip().lower()
                            break
                        holder = holder[key]
    return Job.model_validate(values)


def parsed_overrides(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    """Yield each override's dotted key and its value."""
    if isinstance(overrides, Mapping):
        yield from copy.deepcopy(dict(overrides)).items()
        return
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UserError(f"{override!r} is not an override. Write key=value, such as train.epochs=3.")
        if key in FREE_TEXT and text not in ("", "null") and not re.fullmatch(r"(['\"]).*\1", text):
            yield key, text
        else:
            yield key, parse_yaml(text, f"The value of {key}")


def _make_paths_absolute(values: dict[str, Any], base: Path) -> None:
    """Resolve the paths in a job's raw values against `base`, in place. Hub ids stay as they are."""

    def text_at(holder: Any, key: str | int) -> str:
        if isinstance(holder, dict):
            value = holder.get(key)
        else:
            value = holder[key] if isinstance(holder, list) and isinstance(key, int) else None
        return str(value) if isinstance(value, str | Path) else ""

    def absolute(holder: Any, key: str | int, may_be_on_hub: bool) -> None:
        if not (text := text_at(holder, key)):
            return
        path = os.path.normpath(base / Path(text).expanduser())
        named_like_hub = _HUB_ID.fullmatch(text) and not _FILE_NAME.fullmatch(text)
        holder[key] = text if may_be_on_hub and named_like_hub and not os.path.lexists(path) else path

    def absolute_function(holder: Any, key: str | int) -> None:
        file, _, function = text_at(holder, key).rpartition(":")
        if file.endswith(".py"):
            holder[key] = f"{os.path.normpath(base / Path(file).expanduser())}:{function}"

    def absolute_hook(holder: Any, key: str | int) -> None:
        """A hook's file is looked for in the working directory first, as its module would be."""
        file = Path(text_at(holder, key).rpartition(":")[0])
        if base == Path.cwd() or (os.path.lexists(base / file) and not os.path.lexists(file)):
            absolute_function(holder, key)

    absolute_function(values, "objective")
    if isinstance(objective := values.get("objective"), dict):
        absolute_function(objective, "name")
        for second in ("teacher", "reference"):
            absolute(objective, second, True)
            absolute(objective.get(second), "name", True)
    absolute(values, "output", False)
    absolute(values.get("execution"), "deepspeed_config", False)
    absolute(values, "model", True)
    absolute(values.get("model"), "name", True)
    absolute(values.get("model"), "base", True)
    model, slurm, data, scoring = (values.get(key) for key in ("model", "slurm", "data", "eval"))
    if isinstance(scoring, dict):
        hooks = scoring.get("hooks")
        absolute_hook(scoring, "hooks")
        absolute_hook(hooks, "name")
        for index, hook in enumerate(hooks if isinstance(hooks, list) else []):
            absolute_hook(hooks, index)
            absolute_hook(hook, "name")
    if isinstance(model, dict) and model.get("chat_template") != "chatml":
        absolute(model, "chat_template", True)
    if isinstance(slurm, dict) and re.fullmatch(r"[^:#]*\.(sif|sqsh)", str(slurm.get("container"))):
        absolute(slurm, "container", False)
    for split in ("train", "eval", "test"):
        sources = data.get(split) if isinstance(data, dict) else None
        absolute(data, split, True)
        absolute(sources, "path", True)
        for index, source in enumerate(sources if isinstance(sources, list) else []):
            absolute(sources, index, True)
            absolute(source, "path", True)


def dotted_keys(section: type[BaseModel] = Job, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every dotted key of the schema with its pydantic field, each section before its own keys."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                yield from dotted_keys(inner, f"{prefix}{name}.")


def _nearest_key(key: str) -> str | None:
    known = [name for name, _ in dotted_keys()]
    parent, _, leaf = key.lower().rpartition(".")
    if leaf in OUR_KEYS:
        return OUR_KEYS[leaf]

    def score(name: str) -> float:
        other_parent, _, other_leaf = name.rpartition(".")
        alike = difflib.SequenceMatcher(None, leaf, other_leaf).ratio()
        initials = "".join(word[0] for word in other_leaf.split("_"))
        if leaf == initials or (len(leaf) > 3 and leaf in other_leaf):
            alike = max(alike, 0.8)
        return alike + 0.15 * (parent == other_parent)

    best = max(known, key=score)
    return best if score(best) >= 0.7 else None


def _problems(error: ValidationError) -> list[str]:
    lines = []
    # A mistyped key often explains a missing one, so it comes first.
    for problem in sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden"):
        key = ".".join(str(part) for part in problem["loc"] if isinstance(part, str) and part != "[key]")
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] == "extra_forbidden":
            nearest = _nearest_key(key)
            advice = f"Did you mean {nearest}?" if nearest else "`shardrun schema` lists the keys."
            lines.append(f"Unknown key {key}. {advice}")
        elif problem["type"] == "missing":
            key = {"model": "model.name", "data": "data.train"}.get(key, key)
            flag = {"model.name": ", or pass --model", "data.train": ", or pass --data"}.get(key, "")
            lines.append(f"{key} is missing. Set it in the job{flag}.")
        elif "[key]" in problem["loc"] and "columns" in problem["loc"]:
            lines.append(f"Unknown role {key}. The roles are: {', '.join(typing.get_args(Role))}.")
        elif problem["type"] == "model_type":
            lines.append(f"{key} should hold keys of its own, not {problem['input']!r}.")
        elif key:
            lines.append(f"{key} {message[0].lower()}{message[1:]}, not {problem['input']!r}.")
        else:
            lines.append(f"{message}.")
    return lines
