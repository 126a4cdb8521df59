"""Dynamic RoPE and LongRoPE against a newly loaded model that is given one example alone."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from shardrun.trainer.data.examples import Example
from shardrun.trainer.evaluation.runner import Runner
from shardrun.trainer.generation.batches import GenerationRequest
from shardrun.trainer.model.forward.packing_check import PackingCheck
from support import loading
from support.preferences import PLAIN_SGD, supervised, token_rows, unpaired
from support.runs import assert_same_curve, tiny_job, train_only
from support.tiny import make_model, write_rows

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
LONG = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 24}
LONG |= {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "factor": 1.0}
BY_LAYER = {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
MODELS = {
    "dynamic": ("llama", {"rope_parameters": DYNAMIC}),
    "longrope": ("llama", {"rope_parameters": LONG}),
    "by layer": ("gemma3_text", {"rope_parameters": BY_LAYER, "layer_types": list(BY_LAYER)}),
}


def make(folder, kind):
    architecture, keys = MODELS[kind]
    return make_model(folder, architecture, max_position_embeddings=24, **keys)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("kind", MODELS)
def test_an_examples_loss_depends_on_no_other_example(kind, packed, chats, tmp_path, monkeypatch):
    if not packed:
        monkeypatch.setattr(PackingCheck, "packing_failure", lambda *_, **__: "a test says so")
    folder = make(tmp_path / "model", kind)
    job = tiny_job(folder, chats, tmp_path / "run", lora=False, execution__share_prefix=True)
    objective, plan = loading.loaded(job)
    assert plan.fast_path == packed, plan.failed_checks
    tokens = torch.tensor(np.random.RandomState(0).randint(400, size=90))

    def alone(length):
        logits = AutoModelForCausalLM.from_pretrained(folder)(tokens[None, :length]).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits, tokens[1:length], reduction="sum").item()

    for lengths in ([90, 60], [40], [24, 25, 20], [24, 20]):
        examples = [Example(tokens[:length].numpy(), tokens[:length].numpy()) for length in lengths]
        losses = loading.mean_gradient(objective, examples)[0]
        assert losses.tolist() == pytest.approx(list(map(alone, lengths)), rel=1e-5)


@pytest.mark.slow
def test_a_generated_text_depends_on_no_other_prompt(chats, tmp_path):
    folder = make(tmp_path / "model", "dynamic")
    job = tiny_job(folder, chats, tmp_path / "run", lora=False, eval__max_new_tokens=8)
    tokens = np.random.RandomState(0).randint(5, 400, size=90).tolist()
    requests = [GenerationRequest(tokens[:length]) for length in (90, 70, 30, 28, 10)]

    def runner():
        objective, plan = loading.loaded(job.updated({"execution.micro_batch_tokens": 1000}))
        return Runner(objective, plan, pytest.fail)

    used = runner()
    alone = [runner().generate(job.eval, [request])[0] for request in requests]
    assert [used.generate(job.eval, requests), used.generate(job.eval, requests[2:4])] == [
        alone,
        alone[2:4],
    ]


@pytest.mark.parametrize(("objective", "context_ranks"), [("kto", 1), ("distill", 2)])
def test_the_curve_does_not_move_with_the_plan(objective, context_ranks, tiny_llama, tmp_path):
    dynamic = make(tmp_path / "dynamic", "dynamic")
    rows = write_rows(tmp_path / "rows.jsonl", (unpaired if objective == "kto" else supervised)(token_rows()))
    keys = PLAIN_SGD | {"objective": objective, "data__max_length": 128}
    if objective == "distill":
        keys["objective__teacher"] = str(dynamic)
    model = dynamic if objective == "kto" else tiny_llama
    whole = train_only(tiny_job(model, rows, tmp_path / "whole", execution__micro_batch_tokens=1000, **keys))
    split = tiny_job(
        model,
        rows,
        tmp_path / "split",
        execution__micro_batch_tokens=16,
        execution__context_parallel=context_ranks,
        **keys,
    )
    assert_same_curve(train_only(split, "ddp", 2), whole)
