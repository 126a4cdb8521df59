"""How much freed memory a CPU rank keeps between steps."""

import platform

import psutil
import pytest
import torch

from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.planning.dry_run import plan_only
from shardrun.trainer.memory.watch import MemoryWatch, release_memory
from support.runs import tiny_job

MIB = 2**20

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's heap")


def resident():
    return psutil.Process().memory_info().rss


def freed_by_a_step(watch):
    """The step leaves 300 MiB of gaps between blocks that stay."""
    blocks = [torch.ones(2**14) for _ in range(4900)]
    blocks = blocks[::-50]
    before = resident()
    watch.after_step()
    return before - resident()


@pytest.fixture
def watch_with_room(tiny_llama, chats, tmp_path):
    plan = plan_only(tiny_job(tiny_llama, chats, tmp_path, lora=True), load_hardware("cpu-basic"))

    def make(room):
        release_memory()
        memory = plan.memory.model_copy(update={"peak": resident() + room})
        return MemoryWatch(torch.device("cpu"), plan.model_copy(update={"memory": memory}))

    return make


def test_gaps_within_the_prediction_are_kept(watch_with_room):
    assert freed_by_a_step(watch_with_room(600 * MIB)) < 50 * MIB


def test_gaps_beyond_the_prediction_are_returned_unless_each_step_needs_them(watch_with_room):
    watch = watch_with_room(0)
    assert freed_by_a_step(watch) > 200 * MIB
    assert freed_by_a_step(watch) < 50 * MIB
    assert freed_by_a_step(watch) < 50 * MIB
