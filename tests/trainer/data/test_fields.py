"""Whatever a row holds is trained, harmless, or named in a notice."""

import json

import pytest

from support.commands import succeeds
from support.preparing import assistant, chat, prepared, texts, user
from support.tiny import make_model, make_tokenizer, write_rows

QUIZ = {"id": 7, "createdAt": "May", "question": "Which floats?", "options": ["Oak", "Iron"], "answer": "Oak"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("bert"), "bert", weights=False)


def test_an_unused_column_is_named_once_until_it_has_a_role(tiny_llama, tmp_path):
    file = write_rows(tmp_path / "quiz.jsonl", [QUIZ] * 150 + [QUIZ | {"hint": "wood", "empty": ""}])
    [notice] = prepared(tiny_llama, file)[1].notices
    assert f"'options' (first: {file}, line 1); 'hint' (first: {file}, line 151)" in notice
    assert not any(name in notice for name in ("'id'", "createdAt", "empty"))
    encoder, data = prepared(tiny_llama, file, data__columns={"prompt": ["question", "options"]})
    assert "Which floats?\n\nOak\nIron" in texts(encoder, data.train)[0]
    assert "'options'" not in data.notices[0]


def test_an_unused_key_of_a_message_or_its_parts_is_named(tiny_llama, tmp_path):
    reply = assistant([{"type": "text", "text": "a", "citations": ["p. 3"]}], rating=2, timestamp=1)
    [notice] = prepared(tiny_llama, write_rows(tmp_path / "rows.jsonl", [chat(user("q"), reply)]))[1].notices
    assert notice.startswith("Message keys that are not trained on")
    assert "'content.citations', 'rating' (" in notice


def test_the_data_command_shows_the_use_of_each_field(tiny_llama, tmp_path):
    row = chat(user("q"), assistant("a", rating=2), id=1, topic="boats")
    words = ["data", "--model", tiny_llama, "--data", write_rows(tmp_path / "rows.jsonl", [row])]
    shown = " ".join(succeeds(*words).split())
    for line in (
        "used columns messages",
        "harmless columns id",
        "unused columns topic",
        "unused message keys rating",
    ):
        assert f"train rows {line}" in shown
    fields = json.loads(succeeds(*words, "--json"))["fields"]
    assert {field["name"]: field["status"] for field in fields} == {
        **dict.fromkeys(("messages", "role", "content"), "used"),
        **dict.fromkeys(("topic", "rating"), "unused"),
        "id": "harmless",
    }


def rows_of(task, text):
    return {
        "causal-lm": [{"text": text}],
        "seq2seq": [{"source": text, "target": "the cat"}],
        "text-classification": [{"text": text, "label": "a"}, {"text": "the cat", "label": "b"}],
        "token-classification": [{"tokens": text.split(), "tags": ["B-X", *["O"] * text.count(" ")]}],
        "question-answering": [{"question": "what", "context": text, "answer": text.split()[0]}],
    }[task]


@pytest.fixture(scope="module")
def models(bert, tmp_path_factory):
    """A model for each task, with an English vocabulary that has an unknown token."""
    from transformers import AutoTokenizer

    english = AutoTokenizer.from_pretrained(bert, eos_token="[SEP]")
    made = {
        task: make_model(tmp_path_factory.mktemp(kind), kind, tokenizer=english, weights=False)
        for task, kind in (("causal-lm", "llama"), ("seq2seq", "t5"))
    }
    return lambda task: made.get(task, bert)


TASKS = ["causal-lm", "seq2seq", "text-classification", "token-classification", "question-answering"]


@pytest.mark.parametrize("task", TASKS)
def test_every_task_names_an_unused_column(models, tmp_path, task):
    file = write_rows(tmp_path / "rows.jsonl", [row | {"dialect": "x"} for row in rows_of(task, "the dog")])
    [notice] = prepared(models(task), file, task=task)[1].notices
    assert "not trained on or shown to the model: 'dialect'" in notice


@pytest.mark.parametrize("task", TASKS)
def test_every_task_names_text_that_the_tokenizer_does_not_know(models, tmp_path, task):
    for text, said in [
        ("το πλοίο έφυγε χθες το πρωί", "most of the text"),
        ("the cat and the dog ☂", "lacks some"),
    ]:
        file = write_rows(tmp_path / "rows.jsonl", rows_of(task, text))
        [notice] = prepared(models(task), file, task=task)[1].notices
        assert said in notice and "[UNK]" in notice and "line 1" in notice


def test_labels_that_look_alike_are_named(bert, tmp_path):
    labels = ["good", "good.", "\uff47ood", "C", "C++", "1", "-1"]
    file = write_rows(tmp_path / "rows.jsonl", [{"text": "the cat", "label": label} for label in labels])
    _, data = prepared(bert, file, task="text-classification")
    assert len(data.label_names) == 7
    assert [notice.partition(" look alike")[0] for notice in data.notices] == [
        "The labels 'good', 'good.', '\uff47ood'"
    ]


def test_a_target_that_the_tokenizer_does_not_know_is_named(models, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"source": "the cat and the dog " * 5, "target": "η γάτα"}])
    [notice] = prepared(models("seq2seq"), file, task="seq2seq")[1].notices
    assert "the target has characters that the tokenizer lacks" in notice


def test_an_unknown_token_that_also_ends_a_text_is_no_cause_for_a_notice(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.unk_token = tokenizer.eos_token
    model = make_model(tmp_path / "model", tokenizer=tokenizer, weights=False)
    assert prepared(model, write_rows(tmp_path / "rows.jsonl", [{"text": "the cat"}]))[1].notices == ()
