"""Hold-out, sampling, mixes of sources and the cache."""

import multiprocessing
import shutil
import time
import tracemalloc
import types

import pytest

from shardrun.trainer.data.prepare.splits import prepare_data, prepare_split
from shardrun.trainer.data.readers import sources
from shardrun.trainer.run import cache
from shardrun.trainer.util.errors import UserError
from support.preparing import prepared, texts
from support.tiny import make_model, make_tokenizer, write_chats, write_rows


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDRUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def numbered(tmp_path):
    return write_rows(tmp_path / "numbered.jsonl", [{"text": f"row {number}"} for number in range(200)])


def test_the_hold_out_and_the_sample_are_random_and_follow_only_the_data_seed(tiny_llama, numbered):
    def rows(**keys):
        _, data = prepared(tiny_llama, numbered, data__eval_size="auto", **keys)
        return data.train.rows.tolist(), data.eval.rows.tolist()

    train, held = rows()
    assert (len(held), sorted(train + held), train) == (10, list(range(200)), sorted(train))
    assert min(held) < 100 < max(held)
    sample, same_held = rows(data__max_samples=20, train__seed=7)
    assert (len(sample), same_held) == (20, held)
    assert set(sample) < set(train) and min(sample) < 100 < max(sample)
    assert rows(data__seed=1)[1] != held


@pytest.mark.parametrize(("size", "rows"), [(7, 7), (0.25, 50), (0.001, 1), (0, 0)])
def test_eval_size_is_rows_or_a_fraction(tiny_llama, numbered, size, rows):
    _, data = prepared(tiny_llama, numbered, data__eval_size=size)
    assert (len(data.train), len(data.eval or [])) == (200 - rows, rows)


def test_holding_out_every_row_is_refused(tiny_llama, numbered):
    with pytest.raises(UserError, match=r"data\.eval_size holds out 200"):
        prepared(tiny_llama, numbered, data__eval_size=200)


def test_the_windows_of_a_row_stay_on_one_side(tiny_llama, tmp_path):
    path = write_rows(tmp_path / "long.jsonl", [{"text": f"{number} " * 30} for number in range(10)])
    _, data = prepared(tiny_llama, path, data__eval_size=3, data__max_length=16)
    assert len(data.eval) > len(set(data.eval.rows)) == 3
    assert not set(data.eval.rows) & set(data.train.rows)


def test_each_source_of_a_mixture_has_its_own_shape_and_weight(tiny_llama, tmp_path, numbered):
    chats = write_chats(tmp_path / "chats.jsonl", 3)
    encoder, data = prepared(tiny_llama, [{"path": str(chats), "weight": 2}, str(numbered)])
    assert (data.train.source_names, data.train.source_weights) == (["chats", "numbered"], [2, 1])
    assert data.train.sources.tolist() == [0] * 3 + [1] * 200
    assert ["<|im_start|>" in text for text in texts(encoder, data.train)[2:4]] == [True, False]
    assert data.train.origin(4) == f"{numbered}, line 2"
    other = prepare_split(encoder.job, encoder, [str(chats)])
    assert texts(encoder, other) == texts(encoder, data.train)[:3]
    assert other.details(0)["reference"] == other.details(0)["row"]["messages"][-1]["content"]


def test_a_second_start_neither_reads_nor_hashes_a_large_file(tiny_llama, tmp_path, monkeypatch):
    path = write_rows(tmp_path / "large.jsonl", [{"text": "a b", "unused": "x" * 2**21}])
    encoder, first = prepared(tiny_llama, path)
    encoding = encoder
    monkeypatch.delattr(sources.Part, "rows")
    monkeypatch.delattr(cache.hashlib, "file_digest")
    assert prepare_data(encoder.job, encoding).fingerprint == first.fingerprint


def test_the_cache_follows_the_content_the_tokenizer_and_the_options(tiny_llama, tmp_path):
    path = write_chats(tmp_path / "chats.jsonl", 5)
    other_model = make_model(tmp_path / "model", tokenizer=make_tokenizer(bos=False), weights=False)
    variants = [{}, {"data__system": "Be brief"}, {"data__train_on": "all"}, {"model__add_tokens": ["cat"]}]
    prints = [prepared(tiny_llama, path, **keys)[1].fingerprint for keys in variants]
    prints.append(prepared(other_model, path)[1].fingerprint)
    moved = shutil.copy(path, tmp_path / "moved.jsonl")
    path.write_text(path.read_text().replace("the", "she"))
    prints.append(prepared(tiny_llama, path)[1].fingerprint)
    assert len(set(prints)) == len(prints)
    assert prepared(tiny_llama, moved)[1].fingerprint == prints[0]


def test_a_cache_that_lost_a_file_is_written_again(tiny_llama, numbered, own_cache):
    encoder, data = prepared(tiny_llama, numbered)
    expected = texts(encoder, data.train)
    next(own_cache.glob("data/*/train/tokens")).unlink()
    assert texts(encoder, prepared(tiny_llama, numbered)[1].train) == expected


def test_a_cache_that_cannot_be_written_names_its_variable(tiny_llama, numbered, monkeypatch):
    monkeypatch.setenv("SHARDRUN_CACHE", str(numbered))
    with pytest.raises(UserError, match="SHARDRUN_CACHE"):
        prepared(tiny_llama, numbered)


def test_of_several_processes_one_does_the_work_and_a_failed_one_leaves_no_entry(tmp_path):
    def write(folder):
        with (tmp_path / "writers").open("a") as log:
            log.write("x")
        time.sleep(0.3)
        (folder / "result").write_text("whole")

    def fail(folder):
        (folder / "result").write_text("half")
        raise KeyboardInterrupt

    def ask():
        assert (cache.cached_folder("key", write, "run") / "result").read_text() == "whole"

    with pytest.raises(KeyboardInterrupt):
        cache.cached_folder("key", fail, "run")
    processes = [multiprocessing.get_context("fork").Process(target=ask) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert ([process.exitcode for process in processes], (tmp_path / "writers").read_text()) == ([0] * 3, "x")


def test_workers_give_the_examples_and_the_errors_of_one_process(tiny_llama, tmp_path, own_cache):
    rows = [{"input_ids": [1 + number % 400, 2, 3]} for number in range(4000)]
    path = write_rows(tmp_path / "many.jsonl", rows)
    _, alone = prepared(tiny_llama, path, execution__data_workers=0, data__eval_size=50)
    shutil.rmtree(own_cache)
    _, together = prepared(tiny_llama, path, execution__data_workers=2, data__eval_size=50)
    assert together.fingerprint == alone.fingerprint
    assert together.train[3900].input_ids.tolist() == rows[together.train.rows[3900]]["input_ids"]
    with pytest.raises(UserError, match="line 4001: token id 9999"):
        prepared(tiny_llama, write_rows(path, [*rows, {"input_ids": [1, 9999]}]), execution__data_workers=2)


def test_a_json_array_is_never_held_in_memory(tiny_llama, tmp_path, numbered):
    prepared(tiny_llama, numbered)
    path = tmp_path / "array.json"
    path.write_text("[" + ",".join([f'{{"text": "a b", "unused": "{"x" * 20_000}"}}'] * 3000) + "]")
    tracemalloc.start()
    try:
        _, data = prepared(tiny_llama, path, execution__data_workers=0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(data.train) == 3000
    assert peak_bytes < path.stat().st_size / 4


def test_a_hub_data_set_that_was_prepared_once_needs_no_network(tiny_llama, monkeypatch):
    """The Hub is stood in for; what it gives is a real data set."""
    import datasets
    import huggingface_hub

    asked = []

    def load(path, subset, split, revision):
        asked.append((path, subset, revision))
        splits = {"train": ["a b", "c d"], "validation": ["e f"]}
        return datasets.DatasetDict(
            {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()}
        )

    def offline(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr(
        huggingface_hub.HfApi, "dataset_info", lambda *a, **k: types.SimpleNamespace(sha="c" * 40)
    )
    source = {"path": "someone/rows", "subset": "small"}
    _, first = prepared(tiny_llama, source, data__eval=source)
    assert (len(first.train), len(first.eval), set(asked)) == (2, 1, {("someone/rows", "small", "c" * 40)})
    monkeypatch.setattr(datasets, "load_dataset", offline)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", offline)
    monkeypatch.setattr(sources, "_HUB_RECHECK_SECONDS", 0)
    assert prepared(tiny_llama, source, data__eval=source)[1].fingerprint == first.fingerprint
    with pytest.raises(UserError, match=r"someone/other is not a file or folder here"):
        prepared(tiny_llama, "someone/other")


def test_the_encoding_key_reaches_the_files_and_the_cache(tiny_llama, tmp_path):
    text = "Děkujeme za zprávu, odpovíme příští středu."
    (tmp_path / "czech.csv").write_bytes(f'text\n"{text}"\n'.encode("cp1250"))
    _, guessed = prepared(tiny_llama, tmp_path / "czech.csv")
    assert any("data.encoding" in notice for notice in guessed.notices)
    encoder, named = prepared(tiny_llama, tmp_path / "czech.csv", data__encoding="cp1250")
    assert text in texts(encoder, named.train)[0]
    assert not any("encoding" in notice for notice in named.notices)
