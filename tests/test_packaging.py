import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from shardrun.launcher.cli import COMMANDS
from support.runs import BIN, shardrun

ROOT = Path(__file__).parents[1]
FOLDERS = ("launcher", "trainer", "ds_configs", "slurm")

# One process, because the libraries' imports are most of the cost. `--debug` trains in it too.
USE = """
import json, sys
from shardrun.launcher.cli import app
from shardrun.slurm.script import BatchScript, render

def shardrun(*words):
    assert not app([*words, "--model", sys.argv[1], "--data", sys.argv[2]], standalone_mode=False)

shardrun("plan", "execution.backend=zero2", "--hardware", "8xa100-80gb", "--out", "zero")
shardrun("train", "--debug", "output=run", "train.max_steps=2", "data.eval_size=0")
shardrun("sweep", "output=sweep", "lora.r=[2]", "train.max_steps=1", "data.eval_size=2")
app(["export", "sweep/run-1", "--merge", "--out", "merged"], standalone_mode=False)
app(["report", "run-debug", "--out", "page.html"], standalone_mode=False)
script = BatchScript(
    run="/runs/zero", options={"nodes": "2"}, python=sys.executable, workdir="/", setup=[], environment={},
    mounts=[], gpu_flag=None,
)
open("job.sbatch", "w").write(render(script))
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("shardrun.")]
json.dump(files, open("imported.json", "w"))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def test_help_is_quick_and_lists_every_command():
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    shown = shardrun("--help").stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime < 0.5
    assert all(f"\n  {name} " in shown for name in COMMANDS)
    imported = shardrun("--help", env=dict(os.environ, PYTHONPROFILEIMPORTTIME="1")).stderr
    packages = set(re.findall(r"\| +(\w+)", imported))
    assert "typer" in packages
    assert not packages & {"torch", "pydantic", "transformers", "numpy"}


def test_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert shardrun("--version").stdout == f"shardrun {version}\n"


@pytest.mark.parametrize(
    ("typed", "offered"), [("shardrun rep", "report"), ("shardrun plan --hard", "--hardware")]
)
def test_bash_completes_commands_and_options(typed, offered):
    script = shardrun(env=dict(os.environ, _SHARDRUN_COMPLETE="source_bash")).stdout
    ask = f'COMP_WORDS=({typed}); COMP_CWORD={typed.count(" ")}; _shardrun_completion "$0"; echo "${{COMPREPLY[@]}}"'
    assert run("bash", "-c", f"{script}\n{ask}", BIN / "shardrun").stdout.split() == [offered]


def test_the_wheel_is_whole_and_works_outside_the_checkout(tmp_path, tiny_llama, chats):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    expected = {f"shardrun/{file.relative_to(source)}" for file in source.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(
        sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')", cwd=source
    )
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
        assert any(name.endswith("/LICENSE") for name in archive.namelist())
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-compile",
        "--target",
        site,
        wheel,
    )

    work.mkdir()
    there = {"cwd": work, "env": dict(os.environ, PYTHONPATH=str(site))}
    assert run(site / "bin" / "shardrun", "--version", **there).stdout.startswith("shardrun ")
    run(sys.executable, "-c", USE, tiny_llama, chats, **there)
    imported = json.loads((work / "imported.json").read_text())
    assert {Path(file).relative_to(site / "shardrun").parts[0] for file in imported} == set(FOLDERS)
    assert (work / "run-debug/final/adapter_model.safetensors").is_file()
    assert (work / "merged/model.safetensors").is_file()
    assert "Training loss" in (work / "page.html").read_text()
    assert json.loads((work / "zero/deepspeed.json").read_text())["zero_optimization"]["stage"] == 2
    assert "\n#SBATCH --nodes=2\n" in (work / "job.sbatch").read_text()


@pytest.mark.slow
def test_training_from_jsonl_needs_no_reader_of_other_formats(tmp_path, tiny_llama, chats):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['datasets', 'openpyxl', 'nltk', 'pyarrow']))\n"
        "from shardrun.launcher import train\n"
        "keys = {'output': 'run', 'train.max_steps': 1, 'data.eval_size': 2}\n"
        "print(train(None, keys, model=sys.argv[1], data=sys.argv[2], debug=True)['state'])"
    )
    assert (
        run(sys.executable, "-c", program, tiny_llama, chats, cwd=tmp_path).stdout.split()[-1] == "finished"
    )
