import json
import runpy
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

from shardrun.launcher.cli import app
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.util.errors import UserError
from shardrun.trainer.util.yaml_text import parse_yaml

ROOT = Path(__file__).parents[3]
BASE = {"model": {"name": "a/b"}, "data": {"train": "c/d"}}


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*.yaml")), ids=lambda file: file.stem)
def test_examples_are_valid_in_both_yaml_versions_and_once_filled_in(validator, file):
    text = file.read_text()
    for values in (yaml.safe_load(text), parse_yaml(text, file.name), load_job(file).to_dict()):
        validator.validate(values)


@pytest.mark.parametrize(
    "line",
    [
        "lora: true", "lora:", "train:", "model: a/b", "name: 7", "$schema: job.schema.json", "report_to: wandb",
        "train: {learning_rate: 2e-4, epochs: , betas: [0.9, 0.95]}", "eval: {hooks: [bleu, {name: pass@k, k: 5}]}",
        "data: {train: [a/b, {path: c/d, weight: 2, columns: {prompt: [x, y]}}], eval_size: 0.1, labels: [0, 1]}",
        "slurm: {time: 4:00:00, setup: module load cuda, sbatch: {exclusive: true, nice: 5}}",
        "execution: {memory_limit: 40GB, backend: zero3}",
    ],
)  # fmt: skip
def test_what_the_loader_takes_is_valid(validator, line):
    load_job(BASE | parse_yaml(line, "job"))
    validator.validate(BASE | yaml.safe_load(line))


@pytest.mark.parametrize(
    "line",
    [
        "trian: {}", "train: {epoch: 3}", "train: {epochs: many}", "train: {global_batch_size: 0}", "task: dpo",
        "lora: {dropout: 2}", "data: {eval_size: 5}", "model: {name: }", "execution: {backend: zero4}",
        "data: {train: a/b, columns: {promt: x}}", "report_to: [neptune]",
    ],
)  # fmt: skip
def test_what_the_loader_refuses_is_not(validator, line):
    with pytest.raises(UserError):
        load_job(BASE | yaml.safe_load(line))
    assert not validator.is_valid(BASE | yaml.safe_load(line))


def test_the_written_schema_and_reference_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["generated"]().items():
        assert path.read_text() == text, "run scripts/write_reference.py"
