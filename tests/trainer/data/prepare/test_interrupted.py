"""Preparation that goes on after an interruption, and `shardrun cache`."""

import json
import socket

import pytest

from shardrun.trainer.data.prepare import bookmark, workers
from shardrun.trainer.resolving.job import resolve
from shardrun.trainer.run import cache
from shardrun.trainer.run.folder import RunFolder
from shardrun.trainer.run.locks import take_lock
from support.commands import contents, flip_bit, succeeds
from support.runs import tiny_job
from support.tiny import write_chats


def prepare(job):
    return resolve(job).data


def stored(data):
    return [contents(split.folder) for split in (data.train, data.eval)], data.notices, data.fingerprint


@pytest.fixture
def job(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDRUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(workers, "_CHUNK_ROWS", 10)
    monkeypatch.setattr(bookmark, "SAVE_SECONDS", 0)
    rows = write_chats(tmp_path / "chats.jsonl", rows=100)
    keys = {"data__eval_size": 20, "data__max_length": 90, "execution__data_workers": 0}
    return tiny_job(tiny_llama, rows, tmp_path / "run", **keys)


@pytest.fixture
def chunks(monkeypatch):
    """Lists the chunks that are tokenized, and interrupts the seventh."""
    seen, encode = [], workers._encode_chunk

    def counting(*arguments):
        seen.append(arguments[-1])
        if len(seen) == 7:
            raise KeyboardInterrupt
        return encode(*arguments)

    monkeypatch.setattr(workers, "_encode_chunk", counting)
    return seen


@pytest.mark.parametrize(("is_damaged", "chunks_left"), [(False, 4), (True, 10)])
def test_only_the_rest_is_tokenized_and_the_result_is_the_same(
    job, chunks, tmp_path, monkeypatch, is_damaged, chunks_left
):
    with pytest.raises(KeyboardInterrupt):
        prepare(job)
    assert [entry["kind"] for entry in json.loads(succeeds("cache", "--json"))["entries"]] == ["unfinished"]
    (tokens,) = (tmp_path / "cache/data").glob(".*/train/tokens")
    if is_damaged:
        flip_bit(tokens)
    with tokens.open("ab") as file:  # As a kill leaves it, after the last record of its length.
        file.write(b"half a block" * 10_000)
    resumed = prepare(job)
    assert len(chunks) == 7 + chunks_left
    monkeypatch.setenv("SHARDRUN_CACHE", str(tmp_path / "other"))
    assert stored(resumed) == stored(prepare(job))
    assert any("cut to fit" in notice or "set aside" in notice for notice in resumed.notices)


def test_pruning_spares_live_runs_and_processes_and_other_files(job, tmp_path, monkeypatch):
    ours = prepare(job).train.folder.parent
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-node")
        live, ended = (job.updated({"data.seed": n, "output": str(tmp_path / f"run-{n}")}) for n in (1, 2))
        used, unused = (prepare(each).train.folder.parent for each in (live, ended))
    (mine := cache.cache_root() / "data/mine.txt").write_text("a user's")
    run = RunFolder.of(live)
    lock = take_lock(run, "ranks")
    run.update_status(state="running")

    assert json.loads(succeeds("cache", "--prune", "--older-than", "1h", "--json"))["freed"] == 0
    size = sum(map(len, contents(unused).values()))
    assert json.loads(succeeds("cache", "--prune", "--json"))["freed"] == size
    assert [path.exists() for path in (ours, used, unused, mine)] == [True, True, False, True]
    lock.release()
    assert "deleted" in succeeds("cache", "--prune")
    assert (ours.exists(), used.exists()) == (True, False)
