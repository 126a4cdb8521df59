"""The runs under `tests/stored/`, whose files have `/STORED` in the place of their folder."""

import json
import shutil
from pathlib import Path

from shardrun.trainer.config.job_file import RUN_RECORD_FILE
from shardrun.trainer.run.checksums import is_sealed, sealed
from shardrun.trainer.run.files import write_json
from shardrun.trainer.run.ownership import Written, read_record, write_record


def replace_path(folder, old, new):
    """Replaces a path in a stored run's files. Only a checksum that held before is brought up to date."""
    records = {file: read_record(file) for file in folder.rglob(RUN_RECORD_FILE)}
    for file in (*folder.rglob("*.json*"), *folder.rglob("*.yaml")):
        if old not in (text := file.read_text(encoding="utf-8")):
            continue
        record = records.get(file.with_name(RUN_RECORD_FILE))
        was_recorded = record and file.name in record.files and record.files[file.name].matches(file)
        file.write_text(text.replace(old, new), encoding="utf-8")
        if file.suffix == ".json" and is_sealed(json.loads(text)):
            write_json(file, sealed(json.loads(text.replace(old, new))))
        if was_recorded:
            record.files[file.name] = Written.of(file)
            write_record(file.with_name(RUN_RECORD_FILE), record)


def copy_of_stored(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored" / name, tmp_path / "stored")
    replace_path(folder, "/STORED", str(folder))
    return folder
