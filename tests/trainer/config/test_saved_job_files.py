"""A job file as people save or paste it is the same job."""

import json

import pytest

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.util.errors import UserError

CLEAN = (
    "task: seq2seq\nmodel:\n  name: org/Model\ndata:\n  train: rows.csv\n  prefix: 'Café:\u00a0'\n"
    "train:\n  schedule: linear\nreport_to: wandb\n"
)
AS_JSON = {
    "task": "seq2seq",
    "model": {"name": "org/Model"},
    "data": {"train": "rows.csv", "prefix": "Café:\u00a0"},
    "train": {"schedule": " linear "},
    "report_to": ["WandB"],
}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("  ", "\t").encode(),
        CLEAN.replace(" ", "\u00a0").encode(),
        f"```yaml\n{CLEAN}```\n".encode(),
        CLEAN.replace("linear", "LINEAR").replace("seq2seq", "Seq2Seq").replace("wandb", "WANDB").encode(),
        f"// Our job\n{json.dumps(AS_JSON, indent=2)}".encode(),
    ],
    ids=["mark", "utf-16", "windows-1252", "tabs", "no-break spaces", "fence", "letter case", "json"],
)
def test_it_is_the_same_job(tmp_path, content):
    (tmp_path / "clean.yaml").write_bytes(CLEAN.encode())
    (tmp_path / "job.yaml").write_bytes(content)
    job = load_job(tmp_path / "job.yaml")
    assert job == load_job(tmp_path / "clean.yaml")
    assert (job.data.prefix, job.model.name, job.lora is not None) == ("Café:\u00a0", "org/Model", True)


def test_tabs_among_spaces_are_refused_with_their_line(tmp_path):
    (tmp_path / "job.yaml").write_bytes(CLEAN.replace("  train", "\ttrain").encode())
    with pytest.raises(UserError, match="line 5"):
        load_job(tmp_path / "job.yaml")


def test_a_guessed_encoding_is_shown(tmp_path, capsys):
    (tmp_path / "job.yaml").write_bytes(CLEAN.encode("cp1252"))
    load_job(tmp_path / "job.yaml")
    assert "read as cp1252, which gives \"prefix: 'Café:" in capsys.readouterr().err


def test_a_damaged_byte_is_refused_with_its_line(tmp_path):
    (tmp_path / "job.yaml").write_bytes(CLEAN.encode() + b"# a remark\n" * 90 + b"name: caf\xe9s\n")
    with pytest.raises(UserError, match="line 100: the file is damaged"):
        load_job(tmp_path / "job.yaml")
