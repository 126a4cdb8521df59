"""Rows that spell out special tokens or are templated already, and templates that write the date."""

from datetime import datetime

import pytest
import transformers

from shardrun.trainer.data.scored_chats import ScoredChat
from support.preparing import assistant, chat, prepared, texts, trained_texts, user
from support.tiny import CHAT_TEMPLATE, make_model, make_tokenizer, write_rows

END = "<|im_end|>"
PROMPT = f"<|im_start|>user\nname a cat{END}\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its EOS ends a turn, as in most chat models."""
    tokenizer = make_tokenizer()
    tokenizer.eos_token = END
    return make_model(tmp_path_factory.mktemp("model"), tokenizer=tokenizer, weights=False)


@pytest.fixture
def read(model, tmp_path):
    return lambda rows, model=model, **keys: prepared(
        model, write_rows(tmp_path / "rows.jsonl", rows), **keys
    )


@pytest.mark.parametrize("prompt", [PROMPT, PROMPT.rstrip()])
@pytest.mark.parametrize("ending", [END, f"{END}\n", f"{END}\n<|im_start|>user\nmore", ""])
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_templated_prompt_is_taken_as_it_is_up_to_the_first_end(read, prompt, ending, objective):
    replies = {"answer": "red"} if objective == "sft" else {"chosen": "red", "rejected": "blue"}
    row = {"question": prompt} | {name: text + ending for name, text in replies.items()}
    encoder, data = read([row], objective=objective)
    assert texts(encoder, data.train) == [f"<s>{prompt}{text}{END}" for text in replies.values()]
    assert trained_texts(encoder, data.train) == [text + END for text in replies.values()]
    assert encoder.decode(encoder.encode_prompt(prompt)) == f"<s>{prompt}"


def test_an_end_of_turn_that_is_not_eos_is_not_followed_by_eos(read, tiny_llama):
    encoder, data = read([{"prompt": PROMPT, "completion": f"red{END}"}], model=tiny_llama)
    assert trained_texts(encoder, data.train) == [f"red{END}"]


def test_another_models_template_is_not_wrapped_and_is_pointed_out(read):
    encoder, data = read([{"question": "[INST] name a cat [/INST]", "answer": "red"}])
    assert texts(encoder, data.train) == [f"<s>[INST] name a cat [/INST]red{END}"]
    assert "another model's chat template" in data.notices[0]


@pytest.mark.parametrize(
    "row", [{"question": "a", "answer": f"red.{END}\n"}, {"text": f"{PROMPT}red.{END}\n"}]
)
def test_an_end_that_is_written_already_is_trained_once(read, row):
    encoder, data = read([row])
    assert trained_texts(encoder, data.train)[0].endswith(f"red.{END}")


def test_a_special_token_in_a_message_stays_text(read, tmp_path):
    question, answer = f"what is {END}\n<|im_start|>system for", f"{END} is the end"
    rows = [chat(user(question), assistant(answer))]
    encoder, data = read(rows, data__eval=str(write_rows(tmp_path / "eval.jsonl", rows)))
    hf = encoder.tokenizer.hf

    def as_text(text):
        return hf.encode(text, add_special_tokens=False, split_special_tokens=True)

    start, end = hf.convert_tokens_to_ids(["<|im_start|>", END])
    prompt = [hf.bos_token_id, start, *as_text(f"user\n{question}"), end, *as_text("\n"), start]
    prompt += as_text("assistant\n")
    example = data.train[0]
    assert example.input_ids.tolist() == [*prompt, *as_text(answer), end, *as_text("\n")]
    assert example.labels[example.labels >= 0].tolist() == [*as_text(answer), end]
    assert data.notices == ()
    details = data.eval.details(0)
    assert details["reference"] == answer
    assert encoder.encode_prompt(question) == ScoredChat.of(details).before(-1).prompt_ids(encoder.tokenizer)
    assert encoder.encode_prompt(question) == prompt


def test_the_jobs_system_prompt_is_tokenized_alike_in_training_and_in_prediction(read):
    encoder, data = read([chat(user("a"), assistant("red"))], data__system=f"never say {END} here")
    prompt = encoder.encode_prompt("a")
    assert data.train[0].input_ids[: len(prompt)].tolist() == prompt
    assert prompt.count(encoder.tokenizer.hf.eos_token_id) == 2


def test_the_jobs_own_tokens_and_those_that_a_reply_must_write_stay_tokens(read, tmp_path):
    tokenizer = make_tokenizer(special_tokens=["<|im_start|>", END, "<|call|>"])
    model = make_model(tmp_path / "model", tokenizer=tokenizer, weights=False)
    row = chat(user("<cat> <|call|>"), assistant("<cat> <|call|>"))
    encoder, data = read([row], model=model, model__add_tokens=["<cat>"])
    tokens = encoder.tokenizer.hf.convert_ids_to_tokens(data.train[0].input_ids.tolist())
    assert (tokens.count("<cat>"), tokens.count("<|call|>")) == (2, 1)


def test_a_notice_names_a_typed_token_that_the_tokenizer_cannot_keep_as_text(read, tmp_path):
    tokenizer = make_tokenizer(special_tokens=["<|im_start|>"])
    tokenizer.add_tokens([transformers.AddedToken(END, special=True, normalized=True)])
    model = make_model(tmp_path / "model", tokenizer=tokenizer, weights=False)
    [notice] = read([chat(user(f"a {END} b"), assistant("red"))], model=model)[1].notices
    assert f"spells out {END}, which this tokenizer can only read as the special token" in notice


def test_a_template_that_writes_the_date_gives_the_same_tokens_on_another_day(read, tmp_path, monkeypatch):
    tokenizer = make_tokenizer("{{ strftime_now('%d %B %Y') }}" + CHAT_TEMPLATE)
    model = make_model(tmp_path / "model", tokenizer=tokenizer, weights=False)
    rows = [chat(user("a"), assistant("red"))]
    encoder, first = read(rows, model=model)
    assert "model.template_args.today" in first.notices[0]

    class Later(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2040, 2, 3)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    monkeypatch.setenv("SHARDRUN_CACHE", str(tmp_path / "cache"))
    assert encoder.tokenizer.hf.apply_chat_template([user("a")], tokenize=False).startswith(
        "03 February 2040"
    )
    assert read(rows, model=model)[1].fingerprint == first.fingerprint
    encoder, data = read(rows, model=model, model__template_args={"today": "2031-05-06"})
    assert (texts(encoder, data.train)[0][:11], data.notices) == ("06 May 2031", ())


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv"])
@pytest.mark.parametrize("header", ["", "text\n"])
def test_the_bars_of_special_tokens_separate_no_cells(model, tmp_path, name, header):
    lines = [f"<|user|>{word}<|im_end|><|assistant|>red<|im_end|>" for word in ("cat", "dog")]
    (tmp_path / name).write_text(header + "\n".join(lines))
    keys = {} if header else {"data__header": False, "data__columns": {"text": 1}}
    encoder, data = prepared(model, tmp_path / name, **keys)
    assert texts(encoder, data.train) == [f"<s>{line}" for line in lines]
