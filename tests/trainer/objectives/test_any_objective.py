"""An objective other than cross-entropy, on groups of several examples, gives one result on every plan."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from shardrun.trainer.resolving.job import resolve
from support import pairs
from support.combinations import slow
from support.runs import curve, tiny_job, train_only

STEPS, SIZE, RATE = 3, 5, 0.05


@pytest.fixture(scope="module")
def job_for(tiny_llama, chats):
    fixed = {
        "lora": False,
        "data__shuffle": False,
        "data__eval": str(chats),
        "data__system": "the cat of the house " * 4,
        "train__max_steps": STEPS,
        "train__optimizer": "sgd",
        "train__max_grad_norm": 0,
        "train__learning_rate": RATE,
        "train__schedule": "constant",
        "train__warmup_steps": 0,
    }
    return lambda output, **keys: tiny_job(tiny_llama, chats, output, **fixed | keys)


@pytest.fixture(scope="module")
def expected(job_for, tiny_llama, tmp_path_factory):
    """From a plain loop: each step's loss, margin and gradient norm, and the mean margin of all rows afterwards."""
    job = job_for(tmp_path_factory.mktemp("reference"))
    split = resolve(job).data.train
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, attn_implementation="eager")
    optimizer = torch.optim.SGD(model.parameters(), RATE)

    def log_prob(ids, labels):
        logits = model(torch.tensor([ids])).logits[0, :-1]
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")

    def margins(indices):
        rows = [(split[index].input_ids.tolist(), split[index].labels.tolist()) for index in indices]
        return torch.stack([log_prob(*row) - log_prob(*pairs.worse(*row)) for row in rows])

    steps = {"loss": [], "margin": [], "grad_norm": []}
    for start in range(0, STEPS * SIZE, SIZE):
        found = margins(range(start, min(start + SIZE, len(split))))
        loss = torch.nn.functional.softplus(-pairs.BETA * (found - found.mean().detach())).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf)
        for key, value in zip(steps, (loss, found.mean(), norm), strict=True):
            steps[key].append(value.item())
        optimizer.step()
        optimizer.zero_grad()
    return steps, margins(range(len(split))).mean().item()


@pytest.mark.parametrize(
    ("backend", "ranks", "keys"),
    [
        ("single", 1, {"execution__share_prefix": True}),
        ("single", 1, {"execution__share_prefix": False, "execution__micro_batch_tokens": 16}),
        ("ddp", 3, {}),
        slow("zero2", 2, {"execution__micro_batch_tokens": 128}),
        slow("zero3", 2, {"execution__micro_batch_tokens": 128}),
        ("fsdp", 2, {"execution__micro_batch_tokens": 128, "execution__gradient_checkpointing": True}),
    ],
)
def test_pairs_match_a_plain_loop_across_a_resume(job_for, expected, tmp_path, backend, ranks, keys):
    job = job_for(tmp_path / "run", **keys)
    train_only(job, stop_at=1, before=pairs.train_on_pairs)
    run = train_only(job, backend, ranks, before=pairs.train_on_pairs)
    steps, last_margin = expected
    for key, values in steps.items():
        assert curve(run, key) == pytest.approx(values, rel=1e-4), key
    scores = run.events("eval")[-1]
    assert (scores["margin"], scores["examples"]) == (pytest.approx(last_margin, rel=1e-4), 11)
    assert "perplexity" not in scores
