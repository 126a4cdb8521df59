"""What a backend does only on a GPU, with stand-ins for the GPU's clock and plans for named hardware."""

import os
from importlib.metadata import version

import pytest
import torch

from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.planning.search import make_plan
from shardrun.trainer.backends.pinning import may_pin
from shardrun.trainer.backends.stopwatch import Stopwatch
from shardrun.trainer.util.library_defaults import set_library_defaults
from support.models.workloads import workload


def test_a_wait_is_timed_by_the_gpus_stream_and_not_by_the_host(monkeypatch):
    milliseconds = iter([0, 400, 1900])

    class Event:
        def __init__(self, enable_timing):
            self.done = False

        def record(self):
            self.at = next(milliseconds)

        def synchronize(self):
            self.done = True

        def elapsed_time(self, end):
            assert end.done
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    watch = Stopwatch(torch.device("cuda"))
    for action in (watch.stop, watch.start, watch.start, watch.stop):
        action()
    assert [watch.seconds(), watch.seconds()] == [1.5, 1.5]


@pytest.mark.parametrize("backend", ["zero3", "fsdp"])
def test_offloaded_state_is_pinned_only_where_its_rounding_has_room(backend, monkeypatch):
    monkeypatch.setattr(os, "environ", {"ACCELERATE_USE_DEEPSPEED": str(backend == "zero3").lower()})
    work = workload("8b", "lora=false", f"execution.backend={backend}", "execution.offload=all")
    roomy = make_plan(work, load_hardware("8xh100-80gb"))
    memory = roomy.memory.model_copy(update={"host_capacity": 1.5 * roomy.memory.host})
    tight = roomy.model_copy(update={"memory": memory})
    assert (may_pin(roomy), may_pin(tight)) == (True, False)

    set_library_defaults()
    is_exact = backend == "zero3" and not version("torch").startswith(("2.11.", "2.12."))
    assert may_pin(tight) == ("pinned_max_cached_size_mb" in os.environ["PYTORCH_ALLOC_CONF"]) == is_exact
