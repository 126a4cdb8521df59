"""What can be shown to be shardrun's in a folder that has no record, such as one from an earlier release.

A file counts if it was last modified while the run's events say that shardrun was writing it or, for the job and
the plan, before the last event and in exactly shardrun's form. An edit or a plain copy gives it a later time.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from shardrun.trainer.config.job_file import STORED_JOB_HEADER
from shardrun.trainer.run.events import Event
from shardrun.trainer.run.files import to_json
from shardrun.trainer.run.ownership import Written
from shardrun.trainer.util.yaml_text import dump_yaml

EXPORT_MARK = "training_config.json"
"""The file that every export has."""

# Names that Transformers, PEFT or shardrun would read as a part of an export.
_EXPORT_FILE = re.compile(
    r"(adapter_|generation_|tokenizer_|training_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors"
    r"|(model\.safetensors\.index|tokenizer|added_tokens|special_tokens_map|metrics)\.json|chat_template\.jinja"
)
_ROUNDING_SECONDS = 0.001
# The scores are written just before the export begins, and a file's clock lags a little.
_LEAD_SECONDS = 1.0


def _written_in_stage(path: Path, events: Sequence[Event], stage: str) -> Written | None:
    if path.is_symlink() or not path.is_file():
        return None
    written = Written.of(path, read=False)
    for event in events:
        if event["event"] == "stage" and event["name"] == stage:
            before_end = event["time"] - written.mtime_ns / 1e9
            if -_ROUNDING_SECONDS <= before_end <= event["seconds"] + _LEAD_SECONDS:
                return written
    return None


def _as_dumped(path: Path, events: Sequence[Event]) -> Written | None:
    """Describe job.yaml, or a JSON file, if it is older than the last event and dumping its values gives its text."""
    with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            dumped = to_json(json.loads(text), indent=2) + "\n"
        else:
            dumped = STORED_JOB_HEADER + dump_yaml(yaml.safe_load(text))
        last = max((event["time"] for event in events), default=0)
        return Written.of(path) if text == dumped and path.stat().st_mtime <= last else None
    return None


def run_files(folder: Path, events: Sequence[Event]) -> dict[str, Written | None]:
    """Return the files directly in a run folder that can be shown to be shardrun's."""
    names = ("job.yaml", "plan.json", "fallback.json", "trackers.json")
    files = {name: _as_dumped(folder / name, events) for name in names}
    for split in ("eval", "test"):
        for name, stage in ((f"{split}_predictions.jsonl", split), (f"{split}_results.json", "export")):
            files[name] = _written_in_stage(folder / name, events, stage)
    return {name: written for name, written in files.items() if written}


def export_files(folder: Path, events: Sequence[Event] = ()) -> dict[str, Written | None]:
    """Return the files of the export in a folder, if it holds one. For `final/`, pass its run's events."""
    if not (folder / EXPORT_MARK).is_file():
        return {}
    return {
        path.name: _written_in_stage(path, events, "export")
        for path in sorted(folder.iterdir())
        if _EXPORT_FILE.fullmatch(path.name) or path.name == "README.md"
    }
