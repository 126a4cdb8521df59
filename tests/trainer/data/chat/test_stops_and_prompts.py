"""Each reply is trained after the generation prompt, and up to the token at which its model stops."""

import pytest

from support.preparing import assistant, chat, prepared, texts, trained_texts, user
from support.tiny import write_rows

TOOL = {"type": "function", "function": {"name": "delay", "description": "How late", "parameters": {}}}
CALL = {"function": {"name": "delay", "arguments": {"line": "east"}}}
WRITTEN_CALL = (
    "{% for c in m.tool_calls %}[call {{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)
NO_END_OF_TURN = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ {'user': '<|user|>', 'tool': '<|observation|>', 'assistant': '<|assistant|>'}[m.role] }}{{ m.content }}"
    + WRITTEN_CALL
    + "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
)
TEXT_AFTER_RESULT = (
    "{{ tools | tojson if tools }}{% for m in messages if m.role != 'tool' %}"
    "{% if loop.first or m.role != loop.previtem.role %}<|{{ m.role }}|>{% endif %}"
    + WRITTEN_CALL
    + "{% if m.tool_calls %}<|result|>"
    "{{ messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join }}"
    "{% endif %}{{ m.content }}"
    "{{ '<|end|>' if not m.tool_calls or (loop.last and m.content and messages[-1].role == 'tool') }}"
    "{% endfor %}{{ '<|assistant|>' if add_generation_prompt and messages[-1].role == 'user' }}"
)


def thinking_template(default):
    """Its prompt opens reasoning, or holds an empty block. A reply is written with a block only if it has reasoning."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>"
        f"{{{{ '</think>' if not (thinks | default({default})) }}}}{{% endif %}}"
    )


@pytest.fixture
def prepare(tmp_path, tiny_llama):
    def run(template, row, **keys):
        (tmp_path / "template.jinja").write_text(template + "{# <|user|> <|assistant|> #}")
        file = write_rows(tmp_path / "rows.jsonl", [row])
        return prepared(tiny_llama, file, model__chat_template=str(tmp_path / "template.jinja"), **keys)

    return run


def with_call(text):
    messages = (
        user("q"),
        assistant(text, tool_calls=[CALL]),
        {"role": "tool", "content": "late"},
        assistant("Yes"),
    )
    return chat(*messages, tools=[TOOL])


def test_a_model_that_closes_no_turn_stops_with_the_next_roles_token(prepare):
    encoder, data = prepare(NO_END_OF_TURN, with_call(""))
    assert trained_texts(encoder, data.train) == ['[call delay {"line": "east"}]<|observation|>Yes<|user|>']
    stops = encoder.tokenizer.hf.convert_ids_to_tokens(encoder.tokenizer.stop_ids)
    assert {"<|user|>", "<|observation|>"} <= set(stops)


def test_text_that_the_template_writes_after_the_result_is_trained_before_its_call(prepare):
    encoder, data = prepare(TEXT_AFTER_RESULT, with_call("Wait"))
    assert trained_texts(encoder, data.train) == ['Wait[call delay {"line": "east"}]<|result|>', "Yes<|end|>"]
    assert texts(encoder, data.train)[1].endswith("<|result|>lateWait<|end|>Yes<|end|>")


@pytest.mark.parametrize(("thinks", "trained"), [("true", "</think>a<|im_end|>"), ("false", "a<|im_end|>")])
def test_a_reply_without_reasoning_follows_the_generation_prompt(prepare, thinks, trained):
    encoder, data = prepare(thinking_template(thinks), chat(user("q"), assistant("a")))
    assert texts(encoder, data.train)[0].endswith("assistant\n<think></think>a<|im_end|>")
    assert trained_texts(encoder, data.train) == [trained]


def test_reasoning_that_the_prompt_turns_off_gets_a_notice_that_names_the_switch(prepare):
    row = chat(user("q"), assistant("a", reasoning_content="so"))
    (notice,) = prepare(thinking_template("false"), row)[1].notices
    assert "generation prompt" in notice and "model.template_args.thinks=true" in notice
    assert not prepare(thinking_template("false"), row, model__template_args={"thinks": True})[1].notices
