"""Converting another tool's job file to a validated job, with a report of what became of each key."""

import json
import textwrap
from pathlib import Path
from typing import Any

from shardrun.launcher.importing import axolotl, llamafactory, objectives, trl
from shardrun.launcher.importing.translation import Translation
from shardrun.trainer.config.job import Job
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.run.files import write_text
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.yaml_text import dump_yaml, read_mapping

_TOOLS = {"axolotl": axolotl, "LLaMA-Factory": llamafactory, "TRL": trl}
_LLAMAFACTORY_KEYS = ("stage", "finetuning_type", "template", "cutoff_len", "dataset")
_LLAMAFACTORY_V1_KEYS = ("model_class", "peft_config", "train_dataset", "kernel_config", "dist_config")


def _tool_of(t: Translation) -> str:
    if t.get("base_model"):
        return "axolotl"
    if t.get("model_name_or_path"):
        return "LLaMA-Factory" if any(key in t.source for key in _LLAMAFACTORY_KEYS) else "TRL"
    if "model" in t.source and any(key in t.source for key in _LLAMAFACTORY_V1_KEYS):
        raise t.refusal(
            "this is a job of LLaMA-Factory's v1 trainer, which is not supported. Import a file of its "
            "classic trainer, which has model_name_or_path, or write the job from `shardrun schema`."
        )
    if "model" in t.source and "data" in t.source:
        raise t.refusal("this is a shardrun job already. Give it to `shardrun train`.")
    raise t.refusal(
        "this is not a job of axolotl, LLaMA-Factory or TRL: it names no base_model or model_name_or_path. "
        "If that was given on the command line, add it to the file."
    )


def convert(
    file: Path,
    gpus: int | None = None,
    example_tokens: int | None = None,
    out: Path | None = None,
    trainer: str | None = None,
) -> Translation:
    """Translate a file, without writing anything. Raises `UserError` if it gives no valid job.

    `gpus` and `example_tokens` determine the global batch size. `out` is where the job will be written, which its
    relative paths depend on. `trainer` names the TRL trainer that the file is for.
    """
    source = {str(key): value for key, value in read_mapping(file).items()}
    t = Translation(file, source, gpus, example_tokens, out, trainer)
    t.tool = _tool_of(t)
    if trainer and _TOOLS[t.tool] is not trl:
        raise t.refusal(
            f"--trainer is for TRL's files, and this is {t.tool}'s, which says what it trains. Drop it."
        )
    _TOOLS[t.tool].translate(t)
    objectives.finish(t)
    t.close()
    if not t.job["data"].get("train"):
        raise t.refusal(
            "it names no training data. If that was given on the command line, add it to the file."
        )
    # The JSON round trip turns the YAML reader's floats, which remember their spelling, into plain ones.
    t.job = json.loads(json.dumps({key: t.job[key] for key in Job.model_fields if key in t.job}, default=str))
    try:
        load_job(t.job)
    except UserError as error:
        raise t.refusal(f"its values do not make a valid job. {error}") from None
    return t


def _by_reason(account: dict[str, str]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for key, reason in account.items():
        groups.setdefault(reason, []).append(key)
    return [f"{', '.join(keys)}: {reason}." for reason, keys in groups.items()]


def _section(title: str, items: list[str]) -> list[str]:
    lines = [
        line
        for item in items
        for line in textwrap.wrap(item, 106, initial_indent="  ", subsequent_indent="    ")
    ]
    return ["", title, *lines] if lines else []


def account_text(t: Translation, brief: bool = False) -> str:
    """Format the report: keys that are not needed (unless `brief`), keys not carried over, and things to check."""
    name = " ".join(t.file.name.split())
    lines = [
        f"Imported from {name} ({t.tool}): {len(t.carried)} of its {len(t.source)} keys are carried over."
    ]
    if not brief:
        lines += _section("Not needed here:", _by_reason(t.unnecessary))
    lines += _section("Not carried over:", _by_reason(t.not_carried))
    return "\n".join(lines + _section("To check:", t.notes))


def job_text(t: Translation) -> str:
    """Return the job as YAML, under the brief report as a comment."""
    comments = "".join(f"# {line}".rstrip() + "\n" for line in account_text(t, brief=True).splitlines())
    return comments + dump_yaml(t.job)


def as_values(t: Translation) -> dict[str, Any]:
    """Return what `shardrun import --json` prints."""
    names = ("tool", "job", "carried", "unnecessary", "not_carried", "notes")
    return {name: getattr(t, name) for name in names}


def write_job(t: Translation, out: Path) -> None:
    """Write the job and its side files, or raise `UserError` if any of them exists."""
    texts = t.side_files | {out: json.dumps(t.job, indent=2) + "\n" if out.suffix == ".json" else job_text(t)}
    for path in texts:
        if path.exists():
            raise UserError(f"{path} exists. Delete it, or give --out another name.")
    for path, text in texts.items():
        try:
            write_text(path, text)
        except OSError as error:
            raise UserError(f"Cannot write {path}: {error.strerror}. Give --out another file.") from None
