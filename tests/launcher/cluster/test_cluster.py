"""Jobs on a real Slurm cluster. Two of them wait for their time limits while the other tests run."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest
from transformers import AutoConfig

from shardrun.launcher.cluster.submitting import submit
from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.runs.status import current_status, stop_run
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import UserError
from support.cluster import running_cluster, slurm
from support.models.workloads import CONFIGS, job_with
from support.runs import BIN, assert_same_curve, launch, shardrun, tiny_job
from support.tiny import write_chats

pytestmark = pytest.mark.slurm

STEPS = 90
SLOW_RANKS = Path(__file__).parents[2] / "support" / "slow_ranks"


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    with running_cluster(nodes=4), pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("OMP_NUM_THREADS", "1")
        # What DeepSpeed compiled for the other tests.
        extensions = Path("~/.cache/torch_extensions").expanduser()
        for built in extensions.glob("py*"):
            patch.setenv("TORCH_EXTENSIONS_DIR", os.environ.get("TORCH_EXTENSIONS_DIR", str(built)))
        yield folder


@pytest.fixture(scope="module")
def job(folder, tiny_llama):
    data = write_chats(folder / "chats.jsonl")

    def make(name, faults="", sbatch=(), **keys):
        setup = [f"export PYTHONPATH={SLOW_RANKS} STEP_FAULTS=${{STEP_FAULTS-'{faults}'}}"] if faults else []
        keys = {"train__max_steps": STEPS, "train__learning_rate": 1e-3, "checkpoint__every": 5, **keys}
        options = {"cpus-per-task": "1", "mem": "3G", **dict(sbatch)}
        return tiny_job(tiny_llama, data, folder / name, slurm__setup=setup, slurm__sbatch=options, **keys)

    return make


@pytest.fixture(scope="module")
def expected(job):
    return launch(job("one-process"))


@pytest.fixture(scope="module", autouse=True)
def head_start(request, folder):
    """The jobs of `short_of_time` take minutes. If a selected test needs them, they run beside the other tests."""
    if any("short_of_time" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("short_of_time")


@pytest.fixture(scope="module")
def short_of_time(job, folder):
    # Slurm may warn up to a minute early, and the second job must have reached its hang by then.
    minutes = {"slow": "1", "hang": "2"}
    jobs = [job(name, name, {"nodelist": "n1"}, slurm__time=minutes[name]) for name in minutes]
    runs = [submitted(each)[0] for each in jobs]
    for run in runs:
        until_step(run, 1)
    return runs


def submitted(job):
    return RunFolder.of(job), submit(job).job_id


def until(run, condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition(status := current_status(run)):
        assert status["state"] in ("queued", "running") and time.monotonic() < deadline, status
        time.sleep(0.5)
    return status


def until_step(run, step):
    return until(run, lambda status: len(run.events("step")) >= step)


def ended(run):
    return until(run, lambda status: status["state"] not in ("queued", "running"))


def finished(run, expected):
    status = ended(run)
    assert (status["state"], status["step"]) == ("finished", STEPS), status
    assert_same_curve(run, expected)
    return status


def job_field(job_id, name):
    return slurm("squeue", "-h", "-t", "all", "-j", job_id, "-O", name)


@pytest.mark.slow
def test_zero3_on_two_nodes(job, expected):
    run, _ = submitted(job("zero3", sbatch={"exclude": "n1"}, execution__nodes=2, execution__backend="zero3"))
    status = finished(run, expected)
    assert (status["backend"], status["world_size"]) == ("zero3", 2)
    assert "Setting accelerator to CPU" not in (run.logs / "slurm.log").read_text()


@pytest.mark.slow
def test_a_run_begun_on_two_nodes_finishes_on_one_in_an_awkward_folder(job, expected, folder, monkeypatch):
    name = """a b"c' %j $(touch ran) `touch ran` #;"""
    run, job_id = submitted(job(name, "slow", {"exclude": "n1"}, execution__nodes=2))
    status = until_step(run, 2)
    assert (status["backend"], status["world_size"]) == ("ddp", 2)
    assert stop_run(run, wait=True)["state"] == "stopped"
    assert (job_field(job_id, "RestartCnt"), job_field(job_id, "exit_code")) == ("0", str(3 << 8))
    assert 2 <= len(run.events("step")) < STEPS

    monkeypatch.setenv("STEP_FAULTS", "")
    again = slurm("sbatch", "--parsable", "--nodes=1", run.sbatch_file)
    while run.read_status()["slurm_job_id"] != again:
        assert job_field(again, "State") in ("PENDING", "RUNNING")
        time.sleep(0.2)
    assert finished(run, expected)["world_size"] == 1
    assert "--machine_rank 1" in (run.logs / "slurm.log").read_text()
    assert not list(folder.rglob("ran"))


def test_preemption_and_then_a_node_failure(job, expected):
    run, job_id = submitted(job("preempted", "slow slow", {"exclude": "n1"}))
    until_step(run, 2)
    slurm(
        "sbatch",
        "-p",
        "high",
        "-w",
        job_field(job_id, "NodeList"),
        "--exclusive",
        "-o",
        "/dev/null",
        "--wrap",
        "sleep 1",
    )
    until(run, lambda status: status["state"] == "queued")
    (requeue,) = run.events("requeue")
    assert (requeue["reason"], requeue["step"]) == ("preemption", len(run.events("step")))

    until_step(run, requeue["step"] + 2)
    slurm("scontrol", "update", f"nodename={job_field(job_id, 'NodeList')}", "state=down", "reason=test")
    until(run, lambda status: status["state"] == "queued")
    finished(run, expected)
    assert job_field(job_id, "RestartCnt") == "2"


@pytest.mark.slow
def test_a_cancelled_job_stays_cancelled_and_a_crash_shows_its_error(job):
    crashing, crashing_id = submitted(job("crashing", "crash", {"exclude": "n1"}))
    run, job_id = submitted(job("cancelled", "slow", {"exclude": "n1"}))
    until_step(run, 1)
    slurm("scancel", job_id)
    assert ended(run)["state"] == "stopped"
    assert ended(crashing)["state"] == "failed"
    assert "the optimizer caught fire" in shardrun("status", crashing.path).stdout
    assert "the optimizer caught fire" in shardrun("logs", "--follow", crashing.path).stdout
    states = [(job_field(each, "State"), job_field(each, "RestartCnt")) for each in (job_id, crashing_id)]
    assert states == [("CANCELLED", "0"), ("FAILED", "0")]


def test_a_waiting_job_says_why_and_is_not_submitted_twice(job):
    waiting = job("waiting", sbatch={"hold": True})
    run, job_id = submitted(waiting)
    status = json.loads(shardrun("status", run.path, "--json").stdout)
    assert (status["state"], status["slurm_job_id"]) == ("queued", job_id)
    assert "JobHeldUser" in shardrun("status", run.path).stdout
    assert "JobHeldUser" in shardrun("logs", run.path).stderr
    with pytest.raises(UserError, match=f"already queued as Slurm job {job_id}"):
        submit(waiting)
    assert "already queued" in shardrun("train", run.job_file).stderr
    assert shardrun("stop", run.path).returncode == 0
    assert (current_status(run)["state"], job_field(job_id, "State")) == ("stopped", "CANCELLED")


def test_a_failing_setup_line_is_shown(job):
    run, _ = submitted(job("setup").updated({"slurm.setup": ["load-the-missing-module"]}))
    assert "load-the-missing-module: command not found" in ended(run)["error"]


@pytest.mark.slow
def test_train_and_doctor_use_all_nodes_of_an_allocation(job, expected, folder):
    (folder / "job.json").write_text(json.dumps(job("salloc").to_dict()))
    salloc = ["salloc", "--nodes=2", "--exclude=n1", "--mem=3G"]
    slurm(*salloc, BIN / "shardrun", "train", "job.json")
    assert finished(RunFolder(folder / "salloc"), expected)["world_size"] == 2
    program = "from shardrun.launcher.diagnostics.all_reduce import *; print(*measure_all_reduce(1)[:3])"
    assert slurm(*salloc, BIN / "python", "-c", program) == "2 2 gloo"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"slurm__partition": "gpuu"}, "Did you mean gpu"),
        ({"slurm__time": "5:00:00"}, "above the 04:00:00 of partition low"),
        ({"slurm__gpus": 1}, "has no GPUs"),
        ({"slurm__partition": "gpu", "slurm__gpus": 17}, "at most 4 nodes of 4 GPUs"),
        ({"slurm__partition": "gpu", "slurm__constraint": "h100"}, "features are: 80gb, a100"),
        ({"execution__nodes": 5}, "at most 4 nodes"),
        ({"sbatch": {"mem": "900G"}}, "(?s)would not start.*--mem=900G"),
        ({"sbatch": {"no-such-option": "1"}}, "no-such-option"),
    ],
)
def test_a_request_that_can_never_start_is_refused(job, folder, keys, message):
    with pytest.raises(UserError, match=message):
        submit(job("never", **keys))
    assert not (folder / "never").exists()


def test_a_dry_run_for_an_8b_model(folder):
    AutoConfig.for_model(**CONFIGS["8b"]).save_pretrained(folder / "8b")
    before = slurm("squeue", "-h", "-t", "all", "-o", "%i")
    words = ["lora=false", "slurm.partition=gpu", "slurm.gpus=8", "output=dry"]
    done = submit(job_with(words, folder / "8b"), dry_run=True)
    assert (done.plan.nodes, done.plan.processes_per_node, done.plan.offload) == (2, 4, "none")
    assert "#SBATCH --gres=gpu:a100:4\n" in done.script.read_text()
    slurm("sbatch", "--test-only", done.script)
    subprocess.run([BIN / "shellcheck", done.script], check=True)
    assert sorted(slurm("squeue", "-h", "-t", "all", "-o", "%i").split()) == sorted(before.split())
    shardrun("hardware", "--partition", "gpu", "--out", "gpu.json", check=True)
    profile = load_hardware("gpu.json")
    assert (profile.nodes, [device.name for device in profile.devices]) == (4, ["a100-80gb"] * 4)


@pytest.mark.slow
def test_a_job_longer_than_its_time_limit_saves_and_requeues_itself(short_of_time, expected):
    run = short_of_time[0]
    finished(run, expected)
    requeue = run.events("requeue")[0]
    assert requeue["reason"] == "time limit"
    assert 0 < requeue["step"] < STEPS


@pytest.mark.slow
def test_a_job_that_misses_the_warning_resumes_from_its_last_checkpoint(short_of_time, expected):
    run = short_of_time[1]
    finished(run, expected)
    assert (run.events("requeue")[0]["reason"], run.events("requeue")[0]["step"]) == ("time limit", 5)
