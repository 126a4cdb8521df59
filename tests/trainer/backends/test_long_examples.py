"""Context parallelism, hybrid sharding, tiling and activation offload change nothing that is learned."""

from functools import cache

import pytest

from support import preferences
from support.combinations import slow
from support.runs import (
    assert_same_curve,
    assert_same_weights,
    curve,
    failure,
    final_weights,
    launch,
    tiny_job,
    train_only,
)
from support.tiny import make_model, write_rows

SGD = {"train__optimizer": "sgd", "train__max_grad_norm": 0, "train__learning_rate": 0.05}
SPLIT, TILES, OFFLOAD = {"context_parallel": 2}, {"tile_tokens": 7}, {"activation_offload": True}


def execution(values):
    return {f"execution__{key}": value for key, value in values.items()}


@pytest.fixture(scope="module")
def uneven_model(tmp_path_factory):
    """Its 6 query heads and 3 key heads divide evenly over neither 2 nor 4 ranks."""
    return make_model(
        tmp_path_factory.mktemp("uneven"), num_attention_heads=6, num_key_value_heads=3, hidden_size=48
    )


@pytest.fixture(scope="module")
def job_for(uneven_model, chats):
    fixed = {
        "train__max_steps": 6,
        "train__learning_rate": 1e-3,
        "data__eval_size": 3,
        "data__system": "the cat " * 6,
    }
    return lambda output, lora, values: tiny_job(
        uneven_model, chats, output, lora=lora, **fixed | execution({"micro_batch_tokens": 48} | values)
    )


@pytest.fixture(scope="module")
def plain(job_for, tmp_path_factory):
    return cache(lambda lora: launch(job_for(tmp_path_factory.mktemp("plain") / "run", lora, {})))


def assert_same_result(run, expected):
    assert_same_curve(run, expected)
    assert run.events("eval")[-1]["loss"] == pytest.approx(expected.events("eval")[-1]["loss"], rel=1e-4)
    assert_same_weights(final_weights(run), final_weights(expected))


@pytest.mark.parametrize(
    ("backend", "ranks", "lora", "values"),
    [
        ("single", 1, False, TILES),
        ("single", 1, True, OFFLOAD),
        ("ddp", 2, False, SPLIT),
        slow("ddp", 4, True, {"context_parallel": 4, "share_prefix": False}),
        slow("zero2", 4, False, SPLIT | TILES),
        ("zero3", 2, False, SPLIT | TILES | OFFLOAD),
        ("fsdp", 4, False, {"shard_group": 2}),
        slow("fsdp", 4, True, {"shard_group": 2, "context_parallel": 4} | TILES | OFFLOAD),
        slow("fsdp", 2, False, {"shard_group": 1}),
    ],
)
def test_each_gives_the_plain_result(job_for, plain, tmp_path, backend, ranks, lora, values):
    run = launch(job_for(tmp_path / "run", lora, values), backend, ranks)
    assert run.read_plan().model_dump(include=set(values)) == values
    assert_same_result(run, plain(lora))


@pytest.mark.slow
def test_one_run_resumes_across_all_of_them(job_for, plain, tmp_path):
    stages = [
        ("ddp", 2, SPLIT),
        ("fsdp", 4, {"shard_group": 2}),
        ("zero1", 4, {"context_parallel": 4}),
        ("single", 1, TILES),
        ("fsdp", 2, OFFLOAD),
        ("single", 1, {}),
    ]
    for step, (backend, ranks, values) in enumerate(stages, 1):
        run = launch(job_for(tmp_path / "run", False, values), backend, ranks, stop_at=step % len(stages))
    assert_same_result(run, plain(False))


@pytest.mark.parametrize("model_type", ["gpt_oss", slow("gemma2")])
def test_sinks_windows_experts_and_soft_capping_are_split_too(family, chats, tmp_path, model_type):
    model = (
        make_model(tmp_path / "model", "gemma2", sliding_window=9)
        if model_type == "gemma2"
        else family(model_type)
    )
    keys = {"lora": False, "train__max_steps": 2, **SGD}
    alone = train_only(tiny_job(model, chats, tmp_path / "alone", **keys))
    split = train_only(
        tiny_job(model, chats, tmp_path / "split", **keys | execution(SPLIT | TILES)), "ddp", 2
    )
    assert split.read_plan().context_parallel == 2
    assert_same_curve(split, alone)
    loads = [key for key in alone.events("step")[0] if "expert" in key]
    assert bool(loads) == (model_type == "gpt_oss")
    assert [curve(split, key) for key in loads] == [pytest.approx(curve(alone, key)) for key in loads]


@pytest.mark.parametrize("objective", ["dpo", slow("kto"), slow("bradley-terry"), slow("distill")])
def test_every_objective_can_be_split(tiny_llama, uneven_model, tmp_path, objective):
    convert = {"kto": preferences.unpaired, "distill": preferences.supervised}.get(objective, list)
    data = write_rows(tmp_path / "rows.jsonl", convert(preferences.token_rows()))
    keys = {
        "objective__name": objective,
        "lora": False,
        "train__max_steps": 3,
        "data__eval": str(data),
        **SGD,
    }
    keys |= {"objective__teacher__name": str(uneven_model)} if objective == "distill" else {}
    keys |= {"task": "reward-model"} if objective == "bradley-terry" else {}
    alone = launch(tiny_job(tiny_llama, data, tmp_path / "alone", **keys))
    split = launch(tiny_job(tiny_llama, data, tmp_path / "split", **keys | execution(SPLIT)), "fsdp", 2)
    assert split.read_plan().context_parallel == 2
    assert_same_result(split, alone)


def test_a_hybrid_is_refused_before_it_loads(family, chats, tmp_path):
    job = tiny_job(family("qwen3_5"), chats, tmp_path / "run", **execution(SPLIT))
    assert "carries state from token to token" in failure(job, "ddp", 2)
