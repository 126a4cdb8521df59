"""Rows that compare or judge replies, in each shape that people have them."""

import csv
import json

import pytest

from shardrun.trainer.data.examples import read_group
from shardrun.trainer.util.errors import UserError
from support.commands import succeeds
from support.preparing import assistant, prepared, texts, trained_texts, user
from support.tiny import make_model, make_tokenizer, write_rows

END = "<|im_end|>"
PROMPT = f"<s><|im_start|>user\nname a cat{END}\n<|im_start|>assistant\n"
ASK, GOOD, BAD = user("name a cat"), assistant("the good one"), assistant("that dog")


def share_gpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}[message["role"]], "value": message["content"]}


def candidate(message, label):
    return {"content": [{"text": message["content"]}], "preferenceLabel": label}


PAIRS = {
    "text": {"prompt": "name a cat", "chosen": "the good one", "rejected": "that dog"},
    "messages": {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
    "whole chats": {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
    "UltraFeedback": {
        "prompt": "name a cat",
        "chosen": [ASK, GOOD],
        "rejected": [ASK, BAD],
        "messages": [ASK, GOOD],
    },
    "ShareGPT": {"conversations": [share_gpt(ASK)], "chosen": share_gpt(GOOD), "rejected": share_gpt(BAD)},
    "OpenAI": {"input": {"messages": [ASK]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    "Alpaca": {"Instruction": "name a cat", "input": "", "Chosen": "the good one", "Rejected": "that dog"},
    "ms-swift": {"messages": [ASK, GOOD], "rejected_response": "that dog"},
    "ms-swift's chats": {"messages": [ASK, GOOD], "rejected_messages": [ASK, BAD]},
    "a response and a rejected one": {
        "query": "name a cat",
        "response": "the good one",
        "rejected_response": "that dog",
    },
    "a list": {"prompt": "name a cat", "responses": ["the good one", "that dog"]},
    "a list of messages": {"messages": [ASK], "replies": [GOOD, BAD]},
    "a list with scores": {
        "prompt": "name a cat",
        "responses": ["that dog", "the good one"],
        "scores": [-1, 0.5],
    },
    "ranks": {
        "prompt": "name a cat",
        "answers": [{"answer": "that dog", "rank": 2}, {"answer": "the good one", "rank": 1}],
    },
    "Gemini": {
        "contents": [{"role": "user", "parts": [{"text": "name a cat"}]}],
        "completions": [
            {"score": 0, "completion": {"role": "model", "parts": [{"text": "that dog"}]}},
            {"score": 1, "completion": {"role": "model", "parts": [{"text": "the good one"}]}},
        ],
    },
    "Bedrock": {
        "messages": [
            ASK,
            {
                "role": "assistant",
                "candidates": [candidate(BAD, "non-preferred"), candidate(GOOD, "preferred")],
            },
        ]
    },
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), weights=False)


@pytest.fixture
def read(model, tmp_path):
    def rows_prepared(rows, objective="dpo", model=model, **keys):
        return prepared(model, write_rows(tmp_path / "rows.jsonl", rows), objective=objective, **keys)

    return rows_prepared


@pytest.mark.parametrize("shape", PAIRS)
def test_every_shape_of_a_pair_gives_the_same_group_and_no_notice(read, shape):
    encoder, data = read([PAIRS[shape]])
    assert texts(encoder, data.train) == [f"{PROMPT}the good one{END}\n", f"{PROMPT}that dog{END}\n"]
    assert trained_texts(encoder, data.train) == [f"the good one{END}", f"that dog{END}"]
    assert (data.train.group_starts.tolist(), data.notices) == ([0, 2], ())


def test_a_table_with_columns_of_its_own(model, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Frage", "gut", "schlecht"], ["name a cat", "007", "NA"]])
    columns = {"prompt": "Frage", "chosen": "gut", "rejected": 3}
    encoder, data = prepared(model, tmp_path / "rows.csv", objective="simpo", data__columns=columns)
    assert trained_texts(encoder, data.train) == [f"007{END}", f"NA{END}"]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "the cat is", "chosen": " good", "rejected": " gone"}, "the cat is"),
        ({"chosen": "the cat is good", "rejected": "the cat is gone"}, "the cat is"),
        (
            {"chosen": "\n\nHuman: a\n\nAssistant: good", "rejected": "\n\nHuman: a\n\nAssistant: gone"},
            "\n\nHuman: a\n\nAssistant:",
        ),
    ],
)
def test_texts_that_continue_their_prompt_get_no_template(read, tmp_path, row, prompt):
    base = make_model(tmp_path / "base", tokenizer=make_tokenizer(None), weights=False)
    encoder, data = read([row], model=base)
    assert texts(encoder, data.train) == [f"<s>{prompt} good<|endoftext|>", f"<s>{prompt} gone<|endoftext|>"]
    assert trained_texts(encoder, data.train) == [" good<|endoftext|>", " gone<|endoftext|>"]
    assert encoder.tokenizer.template is None


def test_only_what_follows_the_shared_start_is_scored_with_tools_and_reasoning(read):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "cat"}}}
    history = [user("good day"), assistant("you too"), ASK]
    tool_use = [assistant("", tool_calls=[call]), {"role": "tool", "content": "red"}, assistant("a red one")]
    row = {
        "chosen": history + tool_use,
        "rejected": [*history, assistant("blue", reasoning_content="no time")],
        "tools": [{"name": "look", "parameters": {}}],
        "reasoning": "the judge's",
    }
    encoder, data = read([row], model__chat_template="chatml")
    (chosen, rejected), whole = trained_texts(encoder, data.train), texts(encoder, data.train)
    assert ('"at": "cat"' in chosen, chosen.endswith(f"a red one{END}"), "no time" in rejected) == (True,) * 3
    assert not any("you too" in side or "tool_response" in side for side in (chosen, rejected))
    assert all('"name": "look"' in text and "judge" not in text for text in whole)
    assert "'reasoning'" in data.notices[-1]


def test_rows_without_a_preference_are_set_aside_and_counted(read):
    rows = [
        PAIRS["whole chats"],
        *[{"chosen": [ASK, GOOD], "rejected": [ASK, assistant("the good one ")]}] * 2,
        {"chosen": [ASK, GOOD], "rejected": [user("name a dog"), BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, assistant("")]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, assistant("dog " * 60)]},
        PAIRS["whole chats"],
    ]
    _, data = read(rows, data__max_length=40)
    assert len(data.train) == 4
    counts = {reason: counted.rows for reason, counted in data.train.summary.set_aside.items()}
    assert counts == {
        "the replies are the same": 2,
        "the sides differ before the assistant speaks, so they do not answer the same prompt": 1,
        "there is no reply to train on": 1,
        "no label is left within data.max_length": 1,
    }


def test_a_list_keeps_its_ties_and_loses_only_what_repeats_or_cannot_fit(read):
    replies = {"red": 1, "blue": 3, "dog " * 60: 9, "green": 1}
    row = {"prompt": "a", "responses": [*replies, "blue"], "scores": [*replies.values(), 0]}
    encoder, data = read([row], data__max_length=40)
    assert trained_texts(encoder, data.train) == [f"blue{END}", f"red{END}", f"green{END}"]
    assert read_group(data.train, 0).columns == {"levels": [0, 1, 1]}
    assert ("1 row cut" in data.notices[0], "repeats a better one" in data.notices[1]) == (True, True)


def test_token_ids_pass_as_they_are_and_lose_only_their_ends(read):
    row = {"prompt_ids": [5, 6, 7], "chosen_ids": [8, 9, 10, 11], "rejected_ids": [12]}
    split = read([row], data__max_length=5)[1].train
    assert [(split[at].input_ids.tolist(), split[at].labels.tolist()) for at in (0, 1)] == [
        ([5, 6, 7, 8, 9], [-100, -100, -100, 8, 9]),
        ([5, 6, 7, 12], [-100, -100, -100, 12]),
    ]


def test_verdicts_in_any_spelling_judge_the_last_reply(read):
    chat = [user("good day"), assistant("you too"), ASK, GOOD]
    labels = [True, 0, "FALSE", "1", 1.0, None]
    encoder, data = read([{"messages": chat, "label": label} for label in labels], "kto")
    verdicts = [read_group(data.train, index).columns["desirable"] for index in range(len(data.train))]
    assert verdicts == [True, False, False, True, True]
    assert set(trained_texts(encoder, data.train)) == {f"the good one{END}"}
    assert "1 row set aside, as the label is empty" in data.notices[0]
    flipped = read([{"messages": chat, "label": not label} for label in verdicts], "kto")[1]
    assert flipped.fingerprint != data.fingerprint


def test_kto_takes_pairs_apart_and_advises_a_weight(read):
    _, data = read([{"prompt": "a", "responses": ["red", "blue", "green"]}], "kto")
    assert [read_group(data.train, index).columns["desirable"] for index in range(3)] == [True, False, False]
    assert "objective.desirable_weight=2." in data.notices[-1]


@pytest.mark.parametrize(
    ("row", "objective", "message"),
    [
        ({"messages": [ASK, GOOD]}, "dpo", "line 1: dpo compares replies.*data.columns.chosen"),
        ({"messages": [ASK, GOOD], "label": True}, "orpo", "set objective=kto"),
        ({"messages": [ASK, GOOD]}, "kto", "the column for the label is missing"),
        ({"messages": [ASK, GOOD], "label": 4}, "kto", "is 4. Write true or 1"),
        ({"text": "a cat", "label": 1}, "kto", "needs a prompt and a reply"),
        (
            {"frage": "name a cat", "chosen": "red", "rejected": "blue"},
            "dpo",
            "column for the prompt is missing",
        ),
        ({"prompt": "a", "responses": ["b", "c"], "scores": [1]}, "dpo", "2 replies and 1 scores"),
        ({"prompt": "a", "responses": ["b", "c"], "scores": [1, "high"]}, "dpo", "should be a number"),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [9999]}, "dpo", "token id 9999"),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}, "sft", "set objective=dpo"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "dpo", "No row.*the replies are the same"),
    ],
)
def test_refusals(read, row, objective, message):
    with pytest.raises(UserError, match=message):
        read([row], objective)


def test_the_balance_of_verdicts_is_counted_once_and_follows_the_weights(model, tmp_path, monkeypatch):
    rows = [{"prompt": f"cat {n}", "completion": "a dog", "label": n > 0} for n in range(4)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    first = prepared(model, file, objective="kto")[1]
    assert "objective.undesirable_weight=3." in first.notices[-1]
    weighted = prepared(model, file, objective={"name": "kto", "undesirable_weight": 3})[1]
    assert weighted.notices == first.notices[:-1]
    monkeypatch.delattr(type(first.train), "details")
    assert prepared(model, file, objective="kto")[1].notices == first.notices


def test_without_an_objective_the_notice_names_it(read):
    encoder, data = read([PAIRS["text"]], "sft")
    assert trained_texts(encoder, data.train) == [f"the good one{END}"]
    assert "objective=dpo" in data.notices[0]
    unpaired = [{"messages": [ASK, GOOD], "label": label} for label in (True, False)]
    assert "objective=kto" in read(unpaired, "sft")[1].notices[0]


def test_the_data_command_shows_both_sides_and_warns_of_length(model, tmp_path):
    rows = [PAIRS["text"] | {"prompt": f"cat {number}", "rejected": "no"} for number in range(30)]
    words = "data", "--model", model, "--data", write_rows(tmp_path / "rows.jsonl", rows), "objective=dpo"
    text = succeeds(*words, "--rows", 1)
    assert all(part in text for part in ("(chosen)", f"⟦the good one{END}⟧", "(rejected)", f"⟦no{END}⟧"))
    assert "the chosen reply is the longer one in 100% of the rows" in text
    assert "An epoch is 29 groups in 2 steps" in text
    assert [row["side"] for row in json.loads(succeeds(*words, "--json"))["rows"]] == [
        "chosen",
        "rejected",
    ] * 3


@pytest.mark.parametrize(
    ("file", "objective", "groups", "examples"),
    [
        ("preference/openai-preferred-output.jsonl", "dpo", 284, 568),
        ("preference/sharegpt-dpo.json", "dpo", 300, 600),
        ("chat/messages-kto.json", "kto", 300, 300),
    ],
)
def test_public_files_need_no_columns(model, test_data, file, objective, groups, examples):
    _, data = prepared(model, test_data / file, objective=objective, data__max_length=32768)
    assert (len(data.train.group_starts) - 1, len(data.train)) == (groups, examples)
    assert [notice for notice in data.notices if "data.max_length" not in notice] == []
