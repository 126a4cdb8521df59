"""What is read of the rows before they are prepared: for the `auto` keys, and to tell whether they are chats."""

import pytest

from shardrun.trainer.data.prepare.first_look import decide_from_rows
from shardrun.trainer.util.errors import UserError
from support.preparing import prepared, texts
from support.tiny import make_model, make_tokenizer, write_rows


def test_a_key_that_needs_only_the_formats_reads_only_the_first_rows(tiny_llama, tmp_path):
    rows = [{"prompt": f"cat {n}", "response": "a dog"} for n in range(200)]
    encoder, _ = prepared(tiny_llama, write_rows(tmp_path / "rows.jsonl", rows))
    with (tmp_path / "rows.jsonl").open("a") as file:
        file.write("{broken")

    def decide(survey):
        return {"kind": survey.formats[0].kind}

    with pytest.raises(UserError, match="line 201"):
        decide_from_rows(encoder, decide)
    assert decide_from_rows(encoder, decide, only_formats=True) == {"kind": "chat"}


def test_a_table_without_a_header_gets_the_automatic_chat_template(tmp_path):
    base = make_model(tmp_path / "base", tokenizer=make_tokenizer(None), weights=False)
    (file := tmp_path / "rows.csv").write_text("name a cat,1\nname a dog,2\n")
    columns = {"prompt": "1", "response": "2"}
    with pytest.raises(UserError, match="the header is missing"):
        prepared(base, file, data__columns=columns)
    encoder, data = prepared(base, file, data__columns=columns, data__header=False)
    assert [text.count("<|im_start|>") for text in texts(encoder, data.train)] == [2, 2]
