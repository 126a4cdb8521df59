"""Each rank writes its own shards while training goes on, and reads only its own again."""

import shutil
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardrun.trainer.backends.shards import Shard
from shardrun.trainer.checkpoint import parts
from shardrun.trainer.checkpoint.folder import checkpoint_path, saved_steps
from shardrun.trainer.checkpoint.host_copy import HostCopy
from shardrun.trainer.checkpoint.index import index_text
from shardrun.trainer.run.folder import RunFolder
from support.combinations import slow
from support.ranks import faults, saves
from support.runs import assert_same_curve, failure, launch, tiny_job, train_only

KEYS = {"lora": False, "train__max_steps": 5, "checkpoint__every": 2, "train__learning_rate": 1e-3}


@pytest.fixture(scope="module")
def whole(tiny_llama, chats, tmp_path_factory):
    return launch(tiny_job(tiny_llama, chats, tmp_path_factory.mktemp("whole") / "run", **KEYS))


@pytest.mark.parametrize(
    ("saving", "resuming"), [("fsdp", "zero2"), slow("zero2", "zero3"), ("zero3", "ddp"), slow("ddp", "fsdp")]
)
def test_a_slow_save_holds_its_own_step_while_training_goes_on(
    tiny_llama, chats, whole, tmp_path, saving, resuming
):
    job = tiny_job(tiny_llama, chats, tmp_path / "run", **KEYS)
    run = RunFolder.of(job)
    launch(job, saving, 2, stop_at=3, before=partial(saves.slow_disk, run, until_step=3))
    assert saved_steps(run) == [2, 3], "the stop waits for the save in flight"
    slow, last = run.events("save")
    assert slow["blocked_seconds"] < slow["seconds"] - 0.9 * run.events("step")[2]["seconds"]
    assert last["blocked_seconds"] == last["seconds"]
    size = run.read_plan().checkpoint_bytes
    for rank in range(2):
        assert saves.notes(tmp_path, rank, "collectives") == [[]]
        assert {tuple(steps) for steps in saves.notes(tmp_path, rank, "visible")} == {()}
        files = list(checkpoint_path(run, 2).glob(f"part-*-000{rank}.safetensors"))
        assert sum(file.stat().st_size for file in files) == pytest.approx(size / 2, rel=0.05)

    shutil.rmtree(checkpoint_path(run, 3))
    assert_same_curve(launch(job, resuming, 2, before=partial(saves.count_reads, tmp_path)), whole)
    assert run.events("start")[-1]["step"] == 2
    for rank in range(2):
        assert sum(saves.notes(tmp_path, rank, "pretrained")) < 100, "only the rotary buffers"
    # Rank 0 reads the weights once more, for the export.
    share = 1 if resuming == "ddp" else 0.5
    assert 4 * sum(saves.notes(tmp_path, 1, "saved")) == pytest.approx(size * share, rel=0.02)


def test_a_crash_completes_the_save_in_flight(tiny_llama, chats, tmp_path):
    job = tiny_job(tiny_llama, chats, tmp_path / "run", **KEYS)
    assert "ZeroDivisionError" in failure(job, before=partial(saves.crash_during_save, RunFolder.of(job)))
    assert saved_steps(RunFolder.of(job)) == [2]


def test_a_disk_that_fills_in_the_background_ends_the_run_before_the_next_save(tiny_llama, chats, tmp_path):
    keys = KEYS | {"train__max_steps": 1000, "checkpoint__every": 50}
    job = tiny_job(tiny_llama, chats, tmp_path / "run", **keys)
    assert "Cannot save" in failure(job, before=partial(faults.small_disk, 100_000))
    assert 50 <= len(RunFolder.of(job).events("step")) < 100
    assert not list(RunFolder.of(job).checkpoints.iterdir())


def test_without_room_for_the_copy_training_waits(tiny_llama, chats, whole, tmp_path):
    job = tiny_job(tiny_llama, chats, tmp_path / "run", **KEYS)
    run = train_only(job, "ddp", 2, before=saves.no_room_for_a_copy_on_rank_0)
    assert [save["blocked_seconds"] == save["seconds"] for save in run.events("save")] == [True] * 3
    assert "no room for a checkpoint's copy" in run.rank_log(0).read_text()
    assert_same_curve(run, whole)


@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from([torch.float32, torch.uint8])), max_size=6),
    st.integers(1, 5),
)
def test_replicas_write_every_element_once_in_equal_shares(sizes, replicas):
    tensors = {f"state/{at}": torch.arange(size).to(dtype) for at, (size, dtype) in enumerate(sizes)}
    found, shares = {name: [] for name in tensors}, []
    for replica in range(replicas):
        shards = {
            name: Shard(tuple(each.shape), each.dtype, range(len(each)), each.flatten, replica, replicas)
            for name, each in tensors.items()
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(parts, "FILE_BYTES", 32)
            files = HostCopy(torch.device("cpu")).take(parts.own_parts(shards))
        file_bytes = [sum(values.nbytes for values in file.values()) for file in files]
        assert max(file_bytes, default=0) <= 32
        shares.append(sum(file_bytes))
        for file in files:
            for name, values in file.items():
                found[name] += values.tolist()
    assert found == {name: values.tolist() for name, values in tensors.items()}
    assert max(shares) - min(shares) <= 8


@pytest.mark.parametrize("second", [range(3, 6), range(1, 6), range(2, 5)])
def test_shards_with_a_gap_or_an_overlap_make_no_checkpoint(second):
    with pytest.raises(RuntimeError, match="gaps or overlaps"):
        index_text({"weight/w": (2, 3)}, {"a": {"weight/w": range(2)}, "b": {"weight/w": second}})
