"""The runs under `tests/stored/`, whose files have `/STORED` in the place of their folder."""

import json
import os
import resource
import shutil
from pathlib import Path

from shardrun.trainer.config.job_file import RUN_RECORD_FILE
from shardrun.trainer.run.checksums import is_sealed, sealed
from shardrun.trainer.run.files import write_json
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.ownership import RECORD_FILE, Written, read_record, write_record
from support.commands import succeeds


def replace_path(folder, old, new):
    """Replaces a path in a stored run's files. Only a checksum that held before is brought up to date."""
    records = {
        file: read_record(file) for name in (RUN_RECORD_FILE, RECORD_FILE) for file in folder.rglob(name)
    }
    for file in (*folder.rglob("*.json*"), *folder.rglob("*.yaml")):
        if old not in (text := file.read_text(encoding="utf-8")):
            continue
        record_file = next((each for each in records if each.parent == file.parent), None)
        record = records.get(record_file)
        was_recorded = record and file.name in record.files and record.files[file.name].matches(file)
        file.write_text(text.replace(old, new), encoding="utf-8")
        if file.suffix == ".json" and is_sealed(json.loads(text)):
            write_json(file, sealed(json.loads(text.replace(old, new))))
        if was_recorded:
            record.files[file.name] = Written.of(file)
            write_record(record_file, record)


def copy_of_stored(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / name, tmp_path / "stored")
    replace_path(folder, "/STORED", str(folder))
    return folder


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))


def try_every_command(folder, cache):
    """Returns the commands that ran. Training is left to the caller, since it needs a process of its own."""
    cap_memory()
    os.environ["SHARDRUN_CACHE"] = str(cache)
    run = RunFolder.open(folder)
    run.logs.mkdir(exist_ok=True)
    run.rank_log(0).touch()  # The logs were not stored.
    ask = ["predict", folder, "the cat", "--max-new-tokens", 2]
    scored = ["eval", folder, "--data", run.read_job().data.train[0].path]
    commands = [
        *([name, folder] for name in ("status", "logs", "stop", "report", "export")),
        *([name, run.job_file] for name in ("plan", "data")),
        [
            "plan",
            run.job_file,
            "--hardware",
            "h100",
            "execution.backend=auto",
            "execution.processes_per_node=auto",
        ],
        *([*words, *flags] for words in (ask, scored) for flags in ([], ["--base"])),
        *([["eval", folder]] if run.read_job().data.eval_size else []),
        ["export", folder, "--merge"],
        ["export", folder, "--merge", "--dtype", "bf16"],
    ]
    for words in commands:
        succeeds(*words)
    return {words[0] for words in commands}
