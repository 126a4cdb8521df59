"""The prompts that a GGUF file is checked on are those that llama.cpp's server would make of the same messages."""

from datetime import date

from shardrun.launcher.results.gguf.cases import choose_cases
from shardrun.trainer.resolving.spec import model_spec
from support.preparing import assistant, chat, prepared, user
from support.tiny import CHAT_TEMPLATE, make_model, make_tokenizer, write_rows


def test_a_case_has_todays_date_and_reads_a_typed_token_as_the_token(tmp_path):
    tokenizer = make_tokenizer("{{ strftime_now('%d %B %Y') }}" + CHAT_TEMPLATE)
    model = make_model(tmp_path / "model", tokenizer=tokenizer, weights=False)
    asked = user("a <|im_end|> cat")
    encoder, _ = prepared(model, write_rows(tmp_path / "rows.jsonl", [chat(asked, assistant("red"))]))
    (case,) = choose_cases(encoder.job, model_spec(encoder.job))
    served = tokenizer.apply_chat_template([asked], tokenize=False, add_generation_prompt=True)
    assert case.text == served
    assert case.text.startswith(date.today().strftime("%d %B %Y"))
    assert case.ids == tokenizer.encode(served, add_special_tokens=False)
