"""The bytes that one long example's activations really take, under each way to lower them."""

import json
from functools import cache, partial

import pytest

from support.ranks.live_bytes import record_activations
from support.runs import launch, tiny_job
from support.tiny import make_model, write_rows

TOKENS, HIDDEN, LAYERS = 2001, 64, 4


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Gives each rank's record from `record_activations`, and the plan's activations."""
    folder = tmp_path_factory.mktemp("long")
    sizes = {
        "hidden_size": HIDDEN,
        "intermediate_size": 4 * HIDDEN,
        "num_hidden_layers": LAYERS,
        "head_dim": 16,
    }
    model = make_model(folder / "model", **sizes)
    ids = [5 + at % 300 for at in range(TOKENS)]
    data = write_rows(
        folder / "long.jsonl", [{"input_ids": ids, "labels": [-100] * (TOKENS - 64) + ids[-64:]}]
    )

    @cache
    def measure(ranks=1, **values):
        output = tmp_path_factory.mktemp("run")
        keys = {
            "lora": False,
            "train__max_steps": 1,
            "train__global_batch_size": 1,
            "data__max_length": TOKENS,
        }
        keys |= {f"execution__{key}": value for key, value in values.items()}
        job = tiny_job(model, data, output / "run", **keys)
        run = launch(job, "ddp" if ranks > 1 else "single", ranks, before=partial(record_activations, output))
        records = [json.loads((output / f"activations-{rank}.json").read_text()) for rank in range(ranks)]
        return records, run.read_plan().memory.activations

    return measure


@pytest.mark.slow
def test_two_context_ranks_each_hold_little_over_half(measured):
    (alone,), _ = measured()
    ranks, _ = measured(2, context_parallel=2)
    assert all(0.4 * alone["peak"] < rank["peak"] <= 0.6 * alone["peak"] for rank in ranks)


@pytest.mark.slow
def test_tiling_lowers_the_peak(measured):
    (whole,), _ = measured(gradient_checkpointing=True)
    (tiled,), _ = measured(gradient_checkpointing=True, tile_tokens=128)
    assert tiled["peak"] < 0.75 * whole["peak"]
    assert measured(tile_tokens=128)[0][0]["peak"] < 0.5 * measured()[0][0]["peak"]


@pytest.mark.slow
def test_offload_moves_each_layers_input_out_and_back(measured):
    (record,), _ = measured(activation_offload=True)
    assert record["to_host"] == record["to_device"] == LAYERS * record["tokens"] * HIDDEN * 4
