"""The decisions at each start and end of a Slurm job, which would take many minutes to reach on a cluster."""

import pytest

from shardrun.launcher import requeueing, slurm_steps
from shardrun.launcher.hardware import detect_hardware
from shardrun.launcher.requeueing import PlannedFor, Record
from shardrun.slurm.script import Next
from shardrun.trainer.config.errors import Exit
from shardrun.trainer.config.failure import Failure, report_failure
from shardrun.trainer.config.run_folder import RunFolder
from support.runs import tiny_job
from support.tiny import write_chats

RUNNING, PREEMPTED = "RUNNING N/A None", "RUNNING 2026-01-01T10:00:00 None"


@pytest.fixture
def run(tmp_path, tiny_llama, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    job = tiny_job(tiny_llama, write_chats(tmp_path / "chats.jsonl"), tmp_path / "run")
    run = RunFolder.of(job)
    run.write_job(job)
    assert slurm_steps.begin(run) == Exit.DONE
    return run


@pytest.mark.parametrize(
    ("state", "signal", "seen", "outcome", "afterwards"),
    [
        ("finished", "USR1", RUNNING, Exit.DONE, "finished"),
        ("stopped", "USR1", RUNNING, Next.REQUEUE, "queued"),
        ("stopped", "none", PREEMPTED, Next.REQUEUE, "queued"),
        ("running", "none", PREEMPTED, Next.REQUEUE, "queued"),
        ("running", "TERM", "COMPLETING N/A TimeLimit", Next.REQUEUE, "queued"),
        ("stopped", "none", RUNNING, Exit.STOPPED, "stopped"),
        ("stopped", "USR1", "COMPLETING N/A None", Exit.STOPPED, "stopped"),
        ("stopped", "TERM", "COMPLETING 2026-01-01T10:00:00 None", Exit.STOPPED, "stopped"),
        ("running", "none", RUNNING, Exit.FAILED, "failed"),
        ("failed", "USR1", RUNNING, Exit.FAILED, "failed"),
    ],
)
def test_what_follows_a_start(run, state, signal, seen, outcome, afterwards):
    run.update_status(state=state)
    assert (slurm_steps.end(run, signal, seen), run.read_status()["state"]) == (outcome, afterwards)


def reach_the_limit(run):
    run.update_status(state="stopped")
    outcome = slurm_steps.end(run, "USR1", RUNNING)
    return outcome if outcome != Next.REQUEUE else slurm_steps.begin(run)


def test_time_limits_without_progress_end_the_job_and_progress_forgives_them(run):
    assert [reach_the_limit(run) for _ in range(2)] == [Exit.DONE] * 2
    run.record("eval", step=0, loss=1.0)
    assert [reach_the_limit(run) for _ in range(4)] == [Exit.DONE] * 3 + [Exit.FAILED]
    assert "3 times without progress" in run.read_status()["error"]


def test_slurms_own_requeues_are_capped_too(run):
    assert [slurm_steps.begin(run) for _ in range(10)] == [Exit.DONE] * 9 + [Exit.FAILED]


def test_running_out_of_memory_starts_again_on_a_leaner_plan(run):
    before = run.read_plan()
    report_failure(run, Failure(kind="memory", message="Out of memory."))
    assert slurm_steps.end(run, "none", RUNNING) == Next.AGAIN
    assert run.read_plan().memory.peak < before.memory.peak


def test_a_gpu_job_does_not_quietly_train_on_the_cpu(run):
    planned = PlannedFor.of(detect_hardware())
    if planned.kind.startswith("cuda"):
        pytest.skip("needs a machine without a GPU")
    requeueing.write_record(run, Record(planned_for=planned.model_copy(update={"kind": "cuda"})))
    assert slurm_steps.begin(run) == Exit.REFUSED
    assert "torch finds none" in run.read_status()["error"]
