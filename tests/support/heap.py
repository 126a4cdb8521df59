"""Steps that fragment the heap. They read the resident size, so they need a process of their own."""

import psutil
import torch

from shardrun.trainer.distributed.ranks import Ranks
from shardrun.trainer.model.loading.host import load_on_host
from shardrun.trainer.model.loading.placement import Placement
from shardrun.trainer.planning.memory.watch import MemoryWatch, release_memory
from shardrun.trainer.resolving.spec import model_spec


def _resident():
    return psutil.Process().memory_info().rss


def _freed_by_a_step(watch):
    """The step leaves 300 MiB of gaps between blocks that stay."""
    blocks = [torch.ones(2**14) for _ in range(4900)]
    blocks = blocks[::-50]
    before = _resident()
    watch.after_step()
    return before - _resident()


def freed_by_steps(plan, room, steps):
    """The bytes that go back to the system after each step, if the plan predicts `room` more than is in use now."""
    release_memory()
    memory = plan.memory.model_copy(update={"peak": _resident() + room})
    watch = MemoryWatch(torch.device("cpu"), plan.model_copy(update={"memory": memory}))
    return [_freed_by_a_step(watch) for _ in range(steps)]


def peak_of_loading(job):
    """The most that resident memory grows while the job's model is placed in bf16."""
    spec, process = model_spec(job), psutil.Process()
    model = load_on_host(spec).model
    before = process.memory_info().rss
    blocks = Placement(model, spec, Ranks(), torch.bfloat16, broadcast=False).blocks(torch.bfloat16)
    return max(process.memory_info().rss for _ in blocks) - before
