"""How much freed memory a CPU rank keeps between steps, and while it loads."""

import platform

import pytest

from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.planning.dry_run import plan_only
from support.heap import freed_by_steps, peak_of_loading
from support.runs import in_new_process, tiny_job
from support.tiny import make_model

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


def test_an_fp32_checkpoint_is_not_held_beside_its_bf16_copy(chats, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 12}
    job = tiny_job(
        make_model(tmp_path / "model", **sizes), chats, tmp_path / "run", execution__precision="bf16"
    )
    weights = (tmp_path / "model/model.safetensors").stat().st_size
    assert in_new_process(peak_of_loading, job) < 0.75 * weights
