"""Measuring the tensors that a rank's training passes allocate, as a `before` of `runs.start`."""

import gc
import json
import os
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from shardrun.trainer.backends.base import Backend
from shardrun.trainer.model.recompute.activation_offload import ActivationOffload


def _peak(profiler):
    """The most bytes that were allocated at once, beyond those at the start."""
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    now = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        now += event.nbytes()
        peak = max(peak, now)
    return peak


def record_activations(folder):
    """Writes down the last training pass's tokens, its peak, and the bytes that activation offload moved."""
    accumulate = Backend.accumulate

    def measured(backend, function, inputs, *arguments, **keywords):
        gc.unfreeze()
        offloads = [each for each in gc.get_objects() if type(each) is ActivationOffload]
        for offload in offloads:
            offload.bytes_to_host = offload.bytes_to_device = 0
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            result = accumulate(backend, function, inputs, *arguments, **keywords)
        record = {
            "tokens": inputs.input_ids.numel(),
            "peak": _peak(profiler),
            "to_host": sum(offload.bytes_to_host for offload in offloads),
            "to_device": sum(offload.bytes_to_device for offload in offloads),
        }
        Path(folder, f"activations-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(record))
        return result

    Backend.accumulate = measured
