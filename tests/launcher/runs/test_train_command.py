"""`shardrun train` as people type it."""

import contextlib
import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest
import yaml

from shardrun import launcher
from shardrun.launcher.runs.starting_point import start_from
from shardrun.trainer.checkpoint.folder import checkpoint_path, saved_steps
from shardrun.trainer.run.folder import RunFolder
from support.hub import fake_hub
from support.runs import BIN, assert_same_curve, curve, free_port, launch, shardrun, tiny_job, wait_for
from support.tiny import make_model, write_rows


def job_file(job):
    file = Path(f"{job.output}.yaml")
    file.write_text(json.dumps(job.to_dict()))
    return file


@pytest.fixture(scope="module")
def job_in(tiny_llama, chats):
    return lambda output, **keys: tiny_job(tiny_llama, chats, output, **{"train__max_steps": 6, **keys})


@pytest.fixture(scope="module")
def whole(job_in, tmp_path_factory):
    return launch(job_in(tmp_path_factory.mktemp("whole") / "run", checkpoint__every=2, checkpoint__keep=3))


@pytest.mark.slow
def test_a_stopped_run_goes_on_by_the_printed_command(job_in, whole, tmp_path):
    job = job_in(tmp_path / "a run's folder", execution__backend="zero3", execution__processes_per_node=2)
    first = shardrun("train", job_file(job), "--stop-at-step", 2)
    assert first.returncode == 3, first.stderr
    status = json.loads(shardrun("status", job.output, "--json").stdout)
    assert [status[key] for key in ("state", "step", "total_steps", "backend", "world_size")] == [
        "stopped",
        2,
        6,
        "zero3",
        2,
    ]
    command = next(line for line in first.stdout.splitlines() if line.startswith("$ "))
    subprocess.run(shlex.split(command)[1:-2], check=True, capture_output=True)
    assert "finished, step 6 of 6" in shardrun("status", job.output).stdout
    assert "Resuming from step 2" in shardrun("logs", job.output, "--rank", 1).stdout
    assert_same_curve(RunFolder.of(job), whole)


@pytest.mark.slow
def test_two_runs_share_a_machine_and_stop_when_asked(job_in, tmp_path):
    keys = {"train__max_steps": 10**6, "execution__processes_per_node": 2}
    jobs = [job_in(tmp_path / "ddp", **keys), job_in(tmp_path / "fsdp", execution__backend="fsdp", **keys)]
    screen, terminal = pty.openpty()
    first, second = (
        subprocess.Popen([BIN / "shardrun", "train", job_file(job)], stdout=output, start_new_session=True)
        for job, output in zip(jobs, (terminal, subprocess.DEVNULL), strict=True)
    )
    runs = [RunFolder.of(job) for job in jobs]
    try:
        os.set_blocking(screen, False)
        shown = bytearray()

        def both_are_training():
            with contextlib.suppress(BlockingIOError):
                shown.extend(os.read(screen, 2**16))
            return all(run.read_status().get("step", 0) > 2 for run in runs)

        wait_for(both_are_training, 300)
        os.killpg(first.pid, signal.SIGINT)
        wait_for(lambda: both_are_training() and first.poll() is not None)
        assert b"tokens/s" in shown
        assert b"\x1b[2K" in shown, "on a terminal, one line is drawn again and again"
        assert "still going" in shardrun("train", job_file(jobs[1])).stderr
        assert "stopped" in shardrun("stop", runs[1].path).stdout
        assert [first.wait(), second.wait(60)] == [3, 3]
    finally:
        first.kill(), second.kill()
    assert [run.read_status()["backend"] for run in runs] == ["ddp", "fsdp"]
    assert all(saved_steps(run) == [len(curve(run))] for run in runs)


def test_debug_runs_a_few_steps_in_the_callers_process_and_a_folder_of_its_own(job_in, whole, tmp_path):
    job = job_in(tmp_path / "run", train__max_steps=100, execution__processes_per_node=2)
    program = (
        "import sys, torch; from shardrun.launcher.cli import main\n"
        "hook = torch.nn.modules.module.register_module_forward_hook("
        "lambda *_: hook.remove() or breakpoint())\n"
        f"sys.argv[1:] = ['train', {str(job_file(job))!r}, '--debug']; main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], input="p 6 * 7\nc\n", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "(Pdb) 42" in result.stdout
    run = RunFolder(tmp_path / "run-debug")
    assert (len(curve(run)), run.read_status()["world_size"]) == (5, 1)
    assert curve(run)[0] == pytest.approx(curve(whole)[0])
    assert not (tmp_path / "run").exists()


def test_the_api_starts_from_another_runs_checkpoint(job_in, whole, tmp_path):
    status = launcher.train(job_in(tmp_path / "run").to_dict(), checkpoint=checkpoint_path(whole, 4))
    run = RunFolder(Path(status["output"]))
    assert (status["state"], run.events("start")[-1]["step"]) == ("finished", 4)
    assert_same_curve(run, whole)


def test_going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside(whole, tmp_path):
    run = RunFolder(shutil.copytree(whole.path, tmp_path / "run"))
    start_from(run, checkpoint_path(run, 2))
    assert saved_steps(run) == [2]
    assert len(list(run.checkpoints.glob("superseded-*/step-*"))) == 2


@pytest.mark.slow
def test_a_sharded_run_that_runs_out_of_memory_starts_again_on_a_leaner_plan(job_in, whole, tmp_path):
    # Python runs sitecustomize as it starts, which gives the ranks, and them alone, a small device.
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'LOCAL_RANK' in os.environ:\n"
        "    from support.ranks import faults\n    faults.small_device(60, after=4)\n"
    )
    keys = {"execution__backend": "fsdp", "execution__processes_per_node": 2, "checkpoint__every": 1}
    job = job_in(tmp_path / "run", execution__micro_batch_tokens=100, **keys)
    paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])])
    result = shardrun("train", job_file(job), env=os.environ | {"PYTHONPATH": paths})
    assert result.returncode == 0, result.stderr
    run = RunFolder.of(job)
    assert json.loads(run.fallback_file.read_text())["instead"] == {"gradient_checkpointing": True}
    assert_same_curve(run, whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "alignment-handbook-ddp",
        "alignment-handbook-zero3",
        "llamafactory-fsdp2_config",
        "alignment-handbook-fsdp",
    ],
)
def test_other_projects_accelerate_configs(test_data, job_in, whole, tmp_path, name):
    config = yaml.safe_load((test_data / f"configs/accelerate/{name}.yaml").read_text())
    config |= {
        "num_processes": 2,
        "mixed_precision": "no",
        "main_process_ip": "127.0.0.1",
        "main_process_port": free_port(),
    }
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(config))
    job = job_in(tmp_path / "run")
    command = [
        BIN / "accelerate",
        "launch",
        "--config_file",
        tmp_path / "own.yaml",
        "-m",
        "shardrun.trainer",
        job_file(job),
    ]
    result, run = subprocess.run(command, capture_output=True, text=True), RunFolder.of(job)
    if name.endswith("fsdp"):
        assert "fsdp_version: 2" in result.stderr
        return
    assert result.returncode == 0, result.stderr
    assert run.read_status()["backend"] in name
    assert_same_curve(run, whole)


def test_a_mistyped_key_exits_2_without_importing_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from shardrun.launcher.cli import main; main()"
    words = ["train", "--model", "a/b", "--data", "c.jsonl", "train.epoch=2"]
    result = subprocess.run(
        [sys.executable, "-c", program, *words], capture_output=True, text=True, cwd=tmp_path
    )
    assert (result.returncode, result.stderr) == (
        2,
        "error: Unknown key train.epoch. Did you mean train.epochs?\n",
    )
    assert not list(tmp_path.iterdir())


def test_a_folder_that_holds_another_job_or_someones_files_is_refused(job_in, whole, tmp_path):
    with pytest.raises(launcher.UserError, match=r"another job: lora\.r \(was 16, now 4\)"):
        launcher.train(whole.job_file, ["lora.r=4"])
    (tmp_path / "job.yaml").write_text("my own notes")
    with pytest.raises(launcher.UserError, match="would overwrite"):
        launcher.train(job_in(tmp_path).to_dict(), restart=True)
    assert (tmp_path / "job.yaml").read_text() == "my own notes"


def test_too_little_disk_is_refused_before_anything_is_written(job_in, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100_000))
    with pytest.raises(launcher.UserError, match=r"will write .* 97\.7 KiB free"):
        launcher.train(job_in(tmp_path / "run").to_dict())
    assert not (tmp_path / "run").exists()


def test_a_gated_model_names_hf_token(chats, tmp_path):
    with fake_hub() as hub:
        result = shardrun(
            "train", "--model", "org/gated", "--data", chats, cwd=tmp_path, env=os.environ | hub.variables
        )
    assert result.returncode == 2
    assert "org/gated is gated" in result.stderr
    assert "HF_TOKEN" in result.stderr


@pytest.mark.slow
def test_a_tight_memory_limit_is_kept_and_changes_nothing(tmp_path):
    model = make_model(tmp_path / "model", hidden_size=64, intermediate_size=4096, num_hidden_layers=12)
    data = write_rows(
        tmp_path / "long.jsonl",
        [{"input_ids": [(row + i * i) % 400 for i in range(1600)]} for row in range(2)],
    )
    keys = {"train__max_steps": 2, "train__global_batch_size": 1}
    free = launch(tiny_job(model, data, tmp_path / "free", **keys))
    limit = max(curve(free, "peak_memory")) // 2
    held = launch(tiny_job(model, data, tmp_path / "held", execution__memory_limit=f"{limit}B", **keys))
    assert held.events("memory")[-1]["measured"] <= limit
    assert not held.events("out_of_memory"), "the plan itself fits"
    assert_same_curve(held, free)


@pytest.mark.slow
def test_a_short_soak():
    script = Path(__file__).parents[3] / "scripts/soak.py"
    result = subprocess.run(
        [sys.executable, script, "--kills", "2", "--seed", "1"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "{'save': 1, 'step': 1}" in result.stdout
