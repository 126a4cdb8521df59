"""What a run does when something goes wrong."""

import time
from functools import partial

import pytest

from shardrun.trainer.checkpoint.folder import saved_steps
from shardrun.trainer.run.failure import read_failure
from shardrun.trainer.run.folder import RunFolder
from support.combinations import slow
from support.ranks import faults
from support.runs import (
    assert_same_curve,
    assert_same_weights,
    curve,
    failure,
    final_weights,
    launch,
    tiny_job,
    train_only,
)
from support.tiny import write_rows


@pytest.fixture(scope="module")
def job_in(tiny_llama, chats):
    return lambda folder, **keys: tiny_job(tiny_llama, chats, folder / "run", train__max_steps=8, **keys)


@pytest.fixture(scope="module")
def whole(job_in, tmp_path_factory):
    return launch(job_in(tmp_path_factory.mktemp("whole")))


def test_term_on_one_rank_makes_all_save_and_stop(job_in, whole, tmp_path):
    job = job_in(tmp_path, execution__micro_batch_tokens=4096)
    run = train_only(job, "fsdp", 2, before=partial(faults.send_signal, 1, 5, "SIGTERM"))
    assert (run.read_status()["state"], saved_steps(run)) == ("stopped", [3])
    assert_same_curve(train_only(job), whole)


@pytest.mark.parametrize(("backend", "ranks"), [("single", 1), ("ddp", 2)])
def test_out_of_memory_halves_the_budget_then_checkpoints(job_in, whole, tmp_path, backend, ranks):
    job = job_in(tmp_path, execution__micro_batch_tokens=4096)
    run = train_only(job, backend, ranks, stop_at=6, before=partial(faults.small_device, 60, after=2))
    remedies = run.events("out_of_memory")
    assert "micro_batch_tokens" in remedies[0]
    assert remedies[-1]["gradient_checkpointing"]
    train_only(job, backend, ranks, before=partial(faults.small_device, 60))
    assert len(run.events("out_of_memory")) == len(remedies), "the smaller plan is remembered"
    assert_same_curve(run, whole)


def test_out_of_memory_inside_a_collective_is_left_to_the_launcher(job_in, tmp_path):
    job = job_in(tmp_path)
    assert "ran out of memory" in failure(job, "zero3", 2, before=partial(faults.small_device, 60))
    run = RunFolder.of(job)
    assert read_failure(run).kind == "memory"
    assert not run.events("step"), "the trial finds it before the first step"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (partial(faults.crash, 1, 5), ["Rank 1 failed", "ZeroDivisionError"]),
        (partial(faults.send_signal, 1, 5, "SIGKILL"), ["Rank 1 died"]),
        (partial(faults.hang, 1, 5), ["Rank 1 hangs", "sleep_for_ever"]),
        slow(partial(faults.send_signal, 1, 5, "SIGSTOP"), ["Rank 1 hangs", "suspended"]),
    ],
)
def test_a_rank_that_dies_or_hangs_ends_the_run_and_is_named(job_in, tmp_path, fault, words):
    job = job_in(tmp_path, execution__hang_timeout="6s")
    error = failure(job, "ddp", 2, before=fault)
    assert all(word in error for word in words), error
    assert time.time() - RunFolder.of(job).events("step")[-1]["time"] < 40


def rows_with_poison(path, poisoned):
    rows = [{"input_ids": [20 + row, 21, 400 if row in poisoned else 22, 23, 24]} for row in range(6)]
    return write_rows(path, rows)


@pytest.mark.parametrize(
    ("backend", "offload"),
    [
        ("ddp", "none"),
        slow("zero1", "none"),
        slow("zero2", "none"),
        ("zero3", "none"),
        slow("zero3", "all"),
        ("fsdp", "none"),
    ],
)
def test_a_non_finite_loss_never_reaches_the_weights(tiny_llama, tmp_path, backend, offload):
    keys = {
        "train__global_batch_size": 2,
        "data__shuffle": False,
        "train__schedule": "constant",
        "train__warmup_steps": 0,
    }
    poisoned = rows_with_poison(tmp_path / "poisoned.jsonl", {2})
    job = tiny_job(tiny_llama, poisoned, tmp_path / "run", **keys)
    run = launch(job, backend, 2, offload=offload, before=partial(faults.poison, 400))
    lines = poisoned.read_text().splitlines(keepends=True)
    (tmp_path / "clean.jsonl").write_text("".join(lines[:2] + lines[4:]))
    clean = launch(tiny_job(tiny_llama, tmp_path / "clean.jsonl", tmp_path / "clean", **keys))
    first, skipped, last = curve(run)
    assert skipped is None
    assert [first, last] == pytest.approx(curve(clean), rel=1e-5)
    assert_same_weights(final_weights(run), final_weights(clean), 1e-3)


def test_several_non_finite_steps_end_the_run_with_the_rows_named(tiny_llama, tmp_path):
    data = rows_with_poison(tmp_path / "poisoned.jsonl", {0, 3, 4})
    job = tiny_job(tiny_llama, data, tmp_path / "run", train__global_batch_size=2, data__shuffle=False)
    error = failure(job, before=partial(faults.poison, 400))
    assert "3 steps in a row" in error
    assert [line for line in range(1, 7) if f"poisoned.jsonl, line {line}" in error] == [1, 4, 5]


def test_a_memory_limit_that_nothing_meets_fails_before_the_first_step(job_in, tmp_path):
    job = job_in(tmp_path, execution__host_memory_limit="50MB")
    assert "host_memory_limit" in failure(job)
    assert not RunFolder.of(job).events("step")
