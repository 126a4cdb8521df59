"""Slowing down and watching a rank's saves, loads and generation. Each is a `before` of `runs.start`."""

import json
import os
import threading
import time

from torch.profiler import profile

from shardrun.trainer.backends.single import Single
from shardrun.trainer.checkpoint import draft, parts
from shardrun.trainer.checkpoint.checkpointer import Checkpointer
from shardrun.trainer.checkpoint.folder import saved_steps
from shardrun.trainer.checkpoint.host_copy import HostCopy
from shardrun.trainer.checkpoint.tensors import SavedTensors
from shardrun.trainer.evaluation import runner
from shardrun.trainer.generation import batches as generation
from shardrun.trainer.model.loading.placement import Placement
from support.runs import wait_for


def _note(folder, **values):
    with (folder / f"notes-{os.environ.get('RANK', 0)}").open("a") as file:
        file.write(json.dumps(values) + "\n")


def notes(folder, rank, key):
    """What that rank has noted under `key`, in order."""
    lines = map(json.loads, (folder / f"notes-{rank}").read_text().splitlines())
    return [values[key] for values in lines if key in values]


def _counting_collectives(function, *arguments, **options):
    with profile() as found:
        result = function(*arguments, **options)
    return result, [event.name for event in found.events() if event.name.startswith("c10d::")]


def slow_disk(run, until_step):
    """A disk on which a background save hangs until that step is done, and whose files are small."""
    save_file, parts.FILE_BYTES = draft.save_file, 2**15

    def slowly(*arguments):
        if threading.current_thread() is not threading.main_thread():
            wait_for(lambda: len(run.events("step")) >= until_step)
            _note(run.path.parent, visible=saved_steps(run))
        save_file(*arguments)

    draft.save_file, copied = slowly, Checkpointer._copied

    def watched(*arguments):
        copies, collectives = _counting_collectives(copied, *arguments)
        _note(run.path.parent, collectives=collectives)
        return copies

    Checkpointer._copied = watched


def crash_during_save(run):
    """The step after the first background save raises, while that save still has half a second to go."""
    save_file, update, crashed = draft.save_file, Single.update, threading.Event()

    def slowly(*arguments):
        crashed.wait()
        time.sleep(0.5)
        save_file(*arguments)

    def updating(*arguments):
        if run.read_status().get("stage") == "saving":
            crashed.set()
            raise ZeroDivisionError
        return update(*arguments)

    draft.save_file, Single.update = slowly, updating


def no_room_for_a_copy_on_rank_0():
    def refuse(*_):
        raise MemoryError

    if os.environ["RANK"] == "0":
        HostCopy.take = refuse


def count_reads(folder):
    """Notes how many elements the rank takes from the pretrained weights, and from the checkpoint."""
    moved, read = Placement._moved, SavedTensors._read

    def moving(self, tensor, *arguments, **options):
        _note(folder, pretrained=tensor.numel())
        return moved(self, tensor, *arguments, **options)

    def reading(self, entry, elements):
        _note(folder, saved=len(elements))
        return read(self, entry, elements)

    Placement._moved, SavedTensors._read = moving, reading


def count_gathers(folder):
    """Generates everything twice, the first time as if the whole model did not fit, and notes the all-gathers."""
    generate, fits = runner.generate, generation._whole_model_fits

    def twice(*arguments):
        for verdict in (lambda backend, plan: False, fits):
            generation._whole_model_fits = verdict
            texts, collectives = _counting_collectives(generate, *arguments)
            _note(folder, texts=texts, gathers=sum("allgather" in name for name in collectives))
        return texts

    runner.generate = twice
