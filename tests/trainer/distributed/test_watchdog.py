"""The watchdog under NCCL's ways, put in on CPU ranks, and its load on a shared disk."""

import pickle
from functools import partial

import pytest
import torch

from shardrun.trainer.run.folder import RunFolder
from support.ranks.stalls import as_its_own_node, at_the_third_pass, queue_a_collective_and_wait_elsewhere
from support.runs import failure, tiny_job


@pytest.mark.slow
def test_a_rank_that_waits_for_its_device_is_not_blamed_and_all_leave_a_trace(tiny_llama, chats, tmp_path):
    job = tiny_job(tiny_llama, chats, tmp_path / "run", train__max_steps=8, execution__hang_timeout="6s")
    error = failure(job, "ddp", 2, before=partial(at_the_third_pass, queue_a_collective_and_wait_elsewhere))
    assert error.startswith("Rank 1 hangs")
    assert "torchfrtrace" in error
    traces = [pickle.loads(RunFolder.of(job).collective_trace(rank).read_bytes()) for rank in (0, 1)]
    assert [trace["entries"][-1]["retired"] for trace in traces] == [False, True]


def test_a_failure_reaches_another_node_though_no_rank_polls_the_shared_disk(tiny_llama, chats, tmp_path):
    job = tiny_job(tiny_llama, chats, tmp_path / "run", train__max_steps=4)
    assert "the node is on fire" in failure(job, "ddp", 2, before=partial(as_its_own_node, tmp_path))
    assert "Another rank failed" in RunFolder.of(job).rank_log(0).read_text()
    assert not list(tmp_path.glob("looked-*"))


@pytest.mark.gpu
def test_torch_still_has_nccls_flight_recorder():
    assert {"_dump_nccl_trace", "_dump_nccl_trace_json"} <= set(dir(torch._C._distributed_c10d))
