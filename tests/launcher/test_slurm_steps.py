"""The decisions at each start and end of a Slurm job, which would take many minutes to reach on a cluster."""

import threading
import time

import pytest

from shardrun.launcher import slurm_steps
from shardrun.launcher.cluster import requeueing
from shardrun.launcher.cluster.requeueing import PlannedFor, RequeueRecord
from shardrun.launcher.cluster.warning import keep_time
from shardrun.launcher.hardware import detect_hardware
from shardrun.slurm.script import ScriptAction
from shardrun.trainer.run.failure import Failure, report_failure
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.util.errors import Exit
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
        ("stopped", "USR1", RUNNING, ScriptAction.REQUEUE, "queued"),
        ("stopped", "none", PREEMPTED, ScriptAction.REQUEUE, "queued"),
        ("running", "none", PREEMPTED, ScriptAction.REQUEUE, "queued"),
        ("running", "TERM", "COMPLETING N/A TimeLimit", ScriptAction.REQUEUE, "queued"),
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
    return outcome if outcome != ScriptAction.REQUEUE else slurm_steps.begin(run)


def test_time_limits_without_progress_end_the_job_and_progress_forgives_them(run):
    assert [reach_the_limit(run) for _ in range(2)] == [Exit.DONE] * 2
    run.record("eval", step=0, loss=1.0)
    assert [reach_the_limit(run) for _ in range(4)] == [Exit.DONE] * 3 + [Exit.FAILED]
    assert "3 times without progress" in run.read_status()["error"]


@pytest.mark.parametrize(
    ("save", "slurms", "left", "takes_over", "stops"),
    [
        (None, 4000, 100, False, False),
        (100, 4000, 1000, True, False),
        (100, 4000, 300, True, True),
        (100, 70, 300, True, True),
        (100, 340, 300, False, False),
    ],
)
def test_measured_saves_time_the_stop_whatever_slurm_was_asked_for(
    run, save, slurms, left, takes_over, stops
):
    """A save of 100 s may have to wait for another, so with the margin it calls for a warning of 6 minutes."""
    run.record("step", step=1, loss=1.0, tokens=1, labels=1, seconds=0.0)
    if save:
        run.record("save", step=1, seconds=save)
    end, ended = round(time.time()) + left, threading.Event()
    threading.Timer(0.5, ended.set).start()
    keep_time(run, run.read_plan(), f"{end - 14400} {end} {slurms}", ended, print)
    timed = requeueing.read_record(run).timed_allocation
    assert (timed, run.stop_file.exists()) == (f"{end - 14400} {end}" if takes_over else None, stops)
    run.update_status(state="stopped")
    assert slurm_steps.end(run, "none", RUNNING) == (ScriptAction.REQUEUE if stops else Exit.STOPPED)
    assert slurm_steps.begin(run) == Exit.DONE
    run.update_status(state="stopped")
    assert slurm_steps.end(run, "none", RUNNING) == Exit.STOPPED


def test_slurms_own_requeues_are_capped_too(run):
    assert [slurm_steps.begin(run) for _ in range(10)] == [Exit.DONE] * 9 + [Exit.FAILED]


def test_running_out_of_memory_starts_again_on_a_leaner_plan(run):
    before = run.read_plan()
    report_failure(run, Failure(kind="memory", message="Out of memory."))
    assert slurm_steps.end(run, "none", RUNNING) == ScriptAction.AGAIN
    assert run.read_plan().memory.peak < before.memory.peak


def test_a_gpu_job_does_not_quietly_train_on_the_cpu(run):
    planned = PlannedFor.of(detect_hardware())
    if planned.kind.startswith("cuda"):
        pytest.skip("needs a machine without a GPU")
    requeueing.write_record(run, RequeueRecord(planned_for=planned.model_copy(update={"kind": "cuda"})))
    assert slurm_steps.begin(run) == Exit.REFUSED
    assert "torch finds none" in run.read_status()["error"]


def test_a_backend_that_damaged_the_weights_gives_way_to_another(tmp_path, tiny_llama, chats, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    job = tiny_job(tiny_llama, chats, tmp_path / "run", execution__processes_per_node=2)
    run, tried = RunFolder.of(job), []
    run.write_job(job)
    assert slurm_steps.begin(run) == Exit.DONE
    for _ in range(2):
        tried.append(run.read_plan().backend)
        report_failure(run, Failure(kind="backend", message=f"The {tried[-1]} backend damaged a weight."))
        assert slurm_steps.end(run, "none", RUNNING) == ScriptAction.AGAIN
        assert slurm_steps.begin(run) == Exit.DONE
    assert run.read_plan().backend not in tried
    assert all(f"The {name} backend damaged" in run.read_plan().reasons["backend"] for name in tried)
