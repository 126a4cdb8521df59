"""Public files in their original form prepare without `data.columns`."""

import gzip
import json

import pytest

from support.preparing import prepared, texts, trained_texts
from support.tiny import make_model, make_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = "<|im_end|>"


def last_message(row):
    message = row["messages"][-1]
    return message.get("content") or message["tool_calls"][-1]["function"]["name"]


# Each file, and text of a row that has to be trained.
REPLIES = {
    "chat/dolly-train.json": lambda row: row["response"],
    "chat/dolly-more.json": lambda row: row["response"],
    "chat/dolly-test.json": lambda row: row["response"],
    "chat/gsm8k-train.jsonl": lambda row: row["answer"],
    "chat/gsm8k-test.jsonl": lambda row: row["answer"],
    "chat/long-system-prompt.jsonl": last_message,
    "chat/messages-kto.json": last_message,
    "chat/stock-tools.jsonl": last_message,
    "chat/retail-agent.jsonl": lambda row: row["messages"][2]["content"],
    "chat/reasoning-tool-use.jsonl": lambda row: next(
        m["content"][0]["value"].strip() for m in row["messages"] if m["role"] == "assistant"
    ),
    "preference/openai-preferred-output.jsonl": lambda row: row["preferred_output"][0]["content"],
    "preference/sharegpt-dpo.json": lambda row: row["chosen"]["value"],
    "chat/sharegpt-identity.json": lambda row: row["conversations"][-1]["value"],
    "chat/sharegpt-tools.json": lambda row: next(
        m["value"] for m in row["conversations"] if m["from"] == "gpt"
    ),
    "code/HumanEval.jsonl.gz": lambda row: row["canonical_solution"],
    "code/mbpp.jsonl": lambda row: row["code"],
}


def rows_of(path):
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    return (
        json.loads(text)
        if path.suffix == ".json"
        else [json.loads(line) for line in text.strip().split("\n")]
    )


@pytest.fixture(scope="module")
def base_model(tmp_path_factory, test_data):
    """It has no template, and a vocabulary in which the longest system prompts fit."""
    corpus = [
        (test_data / "chat" / name).read_text()[:60_000] for name in ("retail-agent.jsonl", "dolly-test.json")
    ]
    return make_model(
        tmp_path_factory.mktemp("base"), tokenizer=make_tokenizer(None, corpus=corpus), weights=False
    )


@pytest.mark.parametrize("name", REPLIES)
def test_each_file_trains_its_replies(base_model, test_data, name):
    task, data = prepared(base_model, test_data / name, data__max_samples=12)
    rows = rows_of(test_data / name)
    assert len(data.train) == 12
    for number, trained in zip(data.train.rows, trained_texts(task, data.train), strict=True):
        assert REPLIES[name](rows[number]) in trained
        assert rows[number].get("label") is not False
        assert "<|im_start|>" not in trained


def test_a_book_is_trained_whole(base_model, test_data):
    task, data = prepared(base_model, test_data / "text/shakespeare.txt")
    decode = task.tokenizer.hf.decode
    learned = "".join(decode(data.train[index].labels[1:]) for index in range(len(data.train)))
    assert learned == (test_data / "text/shakespeare.txt").read_text() + task.tokenizer.hf.eos_token
    assert data.train.lengths.max() == 2048


@pytest.mark.hub
def test_a_real_template_gives_its_own_text_with_the_replies_trained(test_data):
    path = test_data / "chat/messages-kto.json"
    task, data = prepared(SMOLLM, path)
    chats = [row["messages"] for row in rows_of(path) if row["label"]]
    assert texts(task, data.train) == task.tokenizer.hf.apply_chat_template(chats, tokenize=False)
    replies = ["".join(m["content"] + END for m in chat if m["role"] == "assistant") for chat in chats]
    assert trained_texts(task, data.train) == replies
    assert "150 rows set aside" in data.notices[0]
