"""How much freed memory a CPU rank keeps between steps."""

import platform

import pytest

from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.planning.dry_run import plan_only
from support.heap import freed_by_steps
from support.runs import in_new_process, tiny_job

MIB = 2**20

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's heap")


@pytest.fixture
def plan(tiny_llama, chats, tmp_path):
    return plan_only(tiny_job(tiny_llama, chats, tmp_path, lora=True), load_hardware("cpu-basic"))


def test_gaps_within_the_prediction_are_kept(plan):
    (freed,) = in_new_process(freed_by_steps, plan, 600 * MIB, 1)
    assert freed < 50 * MIB


def test_gaps_beyond_the_prediction_are_returned_unless_each_step_needs_them(plan):
    first, *later = in_new_process(freed_by_steps, plan, 0, 3)
    assert first > 200 * MIB
    assert max(later) < 50 * MIB
