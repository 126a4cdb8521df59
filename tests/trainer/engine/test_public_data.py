"""Real files, as they were published."""

import math

import pytest

from support.combinations import slow
from support.runs import curve, launch, tiny_job
from support.tiny import make_model, make_tokenizer

CHAT = [
    "dolly-more.json", "dolly-test.json", "dolly-train.json", "gsm8k-test.jsonl", "gsm8k-train.jsonl",
    "long-system-prompt.jsonl", "messages-kto.json", "retail-agent.jsonl", "sharegpt-identity.json",
    "sharegpt-tools.json", "stock-tools.jsonl",
]  # fmt: skip


@pytest.fixture(scope="module")
def base_model(test_data, tmp_path_factory):
    """With no chat template, and tokens long enough for the longest chats to fit."""
    corpus = [(test_data / "chat" / name).read_text()[:100_000] for name in CHAT]
    return make_model(
        tmp_path_factory.mktemp("base"), tokenizer=make_tokenizer(None, corpus=corpus, vocab_size=4000)
    )


@pytest.mark.parametrize(
    "name", ["text/shakespeare.txt", f"chat/{CHAT[0]}", *(slow(f"chat/{name}") for name in CHAT[1:])]
)
def test_it_trains_with_no_columns_given(test_data, base_model, tmp_path, name):
    keys = {"data__max_samples": 6, "train__global_batch_size": 1, "train__max_steps": 2}
    run = launch(tiny_job(base_model, test_data / name, tmp_path / "run", **keys))
    assert all(0 < value < math.inf for value in curve(run) + curve(run, "grad_norm"))
    assert (run.final / "chat_template.jinja").exists() == name.startswith("chat")


@pytest.mark.parametrize(
    ("name", "objective", "first_loss"),
    [
        ("preference/openai-preferred-output.jsonl", "dpo", math.log(2)),
        slow("preference/sharegpt-dpo.json", "dpo", math.log(2)),
        slow("chat/messages-kto.json", "kto", 0.5),
    ],
)
def test_preferences_train_with_no_columns_given(
    test_data, base_model, tmp_path, name, objective, first_loss
):
    keys = {"data__max_samples": 6, "train__global_batch_size": 3, "train__max_steps": 4}
    run = launch(tiny_job(base_model, test_data / name, tmp_path / "run", objective__name=objective, **keys))
    assert curve(run)[0] == pytest.approx(first_loss, abs=1e-4)
    assert curve(run)[-1] < first_loss
