"""What each rank holds, counted from the tensors that are alive in its process."""

from functools import partial

import pytest

from shardrun.launcher.hardware import load_hardware
from shardrun.launcher.planning.search import make_plan
from support.combinations import slow
from support.models.workloads import workload
from support.ranks.census import count_tensors
from support.runs import launch, tiny_job
from support.tiny import make_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(
        tmp_path_factory.mktemp("model"), hidden_size=128, intermediate_size=2048, num_hidden_layers=6
    )


@pytest.mark.parametrize(("backend", "ranks"), [slow("zero3", 2), ("fsdp", 3)])
def test_each_rank_holds_its_share_of_the_weights_and_the_optimizer(model, chats, tmp_path, backend, ranks):
    keys = {"lora": False, "train__max_steps": 2, "train__global_batch_size": 1}
    run = launch(
        tiny_job(model, chats, tmp_path / "run", **keys),
        backend,
        ranks,
        before=partial(count_tensors, tmp_path),
    )
    # Weights and two moments. Between steps DeepSpeed also keeps its gradients' buffer.
    whole = run.read_plan().parameters.total * (16 if backend == "zero3" else 12)
    shares = [int((tmp_path / f"held-{rank}").read_text()) / whole for rank in range(ranks)]
    assert shares == pytest.approx([1 / ranks] * ranks, rel=0.1)


@pytest.mark.slow
def test_the_plan_counts_what_zero_3_keeps_on_the_host(model, chats, tmp_path):
    job = tiny_job(model, chats, tmp_path / "run", lora=False, train__max_steps=2, train__global_batch_size=1)
    weights = (
        launch(job, "zero3", 2, offload="all", before=partial(count_tensors, tmp_path)).read_plan().parameters
    )
    held = sum(int((tmp_path / f"held-{rank}").read_text()) for rank in range(2)) / weights.total

    pins = {"precision": "fp32", "backend": "zero3", "offload": "all", "activation_offload": False}
    plan = make_plan(workload("70b", "lora=false").pinned(pins), load_hardware("8xh100-80gb"))
    assert plan.memory.host / plan.parameters.total == pytest.approx(held, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero3", "fsdp"])
def test_4_bit_weights_are_sharded_too(model, chats, tmp_path, backend):
    keys = {"model__quantization": "4bit", "lora": {"r": 1, "targets": ["q_proj"]}, "train__max_steps": 1}
    held = []
    for name, ranks in [("single", 1), (backend, 2)]:
        job = tiny_job(model, chats, tmp_path / name, train__global_batch_size=1, **keys)
        launch(job, name, ranks, before=partial(count_tensors, tmp_path))
        held.append(int((tmp_path / "held-0").read_text()))
    assert held[1] / held[0] == pytest.approx(0.5, abs=0.1)
