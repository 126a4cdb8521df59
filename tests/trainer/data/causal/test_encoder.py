"""The trained tokens are exactly those that the model must generate."""

import json

import pytest

from shardrun.trainer.util.errors import UserError
from support.preparing import assistant, chat, prepared, texts, trained_texts, user
from support.tiny import BOS, EOS, make_model, make_tokenizer, write_rows

END = "<|im_end|>"
SYSTEM = {"role": "system", "content": "Be brief"}
TWO_TURNS = chat(user("q1"), assistant("a1"), user("q2"), assistant("a2"))
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {}}}

# Each has the habit of its family that makes replies hard to find.
QWEN3_LIKE = """
{%- for m in messages -%}
{{ '<|im_start|>' + m.role + '\n' }}
{%- if m.role == 'assistant' -%}
  {%- set inline = m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content else '' -%}
  {%- if loop.last -%}{{ '<think>\n' + (m.reasoning_content or inline) | trim + '\n</think>\n\n' }}{%- endif -%}
  {{ m.content.split('</think>')[-1].lstrip() }}
{%- else -%}{{ m.content }}{%- endif -%}
{{ '<|im_end|>\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\n' }}
{%- if enable_thinking is false -%}{{ '<think>\n\n</think>\n\n' }}{%- endif -%}{%- endif -%}"""
R1_LIKE = """
{%- for m in messages -%}
{{ '<|user|>' + m.content if m.role == 'user' else '<|bot|>' + m.content.split('</think>')[-1] + eos_token }}
{%- endfor -%}{{ '<|bot|><think>\n' if add_generation_prompt }}"""
LLAMA3_LIKE = """{{ bos_token }}
{%- for m in messages -%}{{ '<|start|>' + m.role + '<|stop|>\n\n' + m.content | trim + '<|eot_id|>' }}{%- endfor -%}
{{ '<|start|>assistant<|stop|>\n\n' }}"""
MISTRAL_LIKE = """{{ bos_token }}
{%- for m in messages if m.role != 'system' -%}
{%- set system = messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' else '' -%}
{{ '[INST] ' + system + m.content + '[/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}
{%- endfor -%}"""
GEMMA_LIKE = """{{ bos_token }}
{%- for m in messages -%}
{{ raise_exception('System role not supported') if m.role == 'system' }}
{{- raise_exception('Roles must alternate') if (m.role == 'user') != (loop.index0 is even) }}
{{- '<start_of_turn>' + m.role.replace('assistant', 'model') + '\n' + m.content | trim + '<end_of_turn>\n' }}
{%- endfor -%}{{ '<start_of_turn>model\n' if add_generation_prompt }}"""
BARE = "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
SPECIAL = [
    "<|im_start|>",
    END,
    "<|eot_id|>",
    "<|start|>",
    "<|stop|>",
    "<start_of_turn>",
    "<end_of_turn>",
    "<|bot|>",
]


@pytest.fixture
def prepare(tmp_path, tiny_llama):
    def run(*rows, template=None, tokenizer=None, **keys):
        tokenizer = make_tokenizer(template, special_tokens=SPECIAL) if template else tokenizer
        model = (
            make_model(tmp_path / "model", tokenizer=tokenizer, weights=False) if tokenizer else tiny_llama
        )
        return prepared(model, write_rows(tmp_path / "rows.jsonl", rows), **keys)

    return run


def test_replies_and_their_end_of_turn_are_trained_and_nothing_else(prepare):
    row = chat(SYSTEM, *TWO_TURNS["messages"], user("thanks"))
    encoder, data = prepare(row)
    assert trained_texts(encoder, data.train) == [f"a1{END}a2{END}"]
    expected = encoder.tokenizer.hf.apply_chat_template(row["messages"])["input_ids"]
    assert data.train[0].input_ids.tolist() == expected
    assert texts(encoder, data.train)[0].count(BOS) == 1
    assert data.train.label_counts.tolist() == [6]


def test_train_on_and_weights_choose_the_replies(prepare):
    encoder, data = prepare(TWO_TURNS, data__train_on="last")
    assert trained_texts(encoder, data.train) == [f"a2{END}"]
    encoder, data = prepare(TWO_TURNS, data__train_on="all")
    assert trained_texts(encoder, data.train) == texts(encoder, data.train)
    weighted = chat(user("q1"), assistant("a1", weight=0), user("q2"), assistant("a2", weight=1))
    encoder, data = prepare(weighted)
    assert trained_texts(encoder, data.train) == [f"a2{END}"]
    encoder, data = prepare(weighted, data__train_on="all")
    assert trained_texts(encoder, data.train) == [texts(encoder, data.train)[0].replace(f"a1{END}", "")]


def test_an_eos_that_is_also_the_pad_token_is_trained(prepare):
    encoder, data = prepare(TWO_TURNS, tokenizer=make_tokenizer(MISTRAL_LIKE, pad="eos"))
    assert trained_texts(encoder, data.train) == [f" a1{EOS} a2{EOS}"]
    assert encoder.tokenizer.pad_id == encoder.tokenizer.hf.eos_token_id


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LLAMA3_LIKE, ["a1<|eot_id|>a2<|eot_id|>"]),
        (GEMMA_LIKE, ["a1<end_of_turn>a2<end_of_turn>"]),
        (MISTRAL_LIKE, [f" a1{EOS}", f" a2{EOS}"]),
        (QWEN3_LIKE, [f"<think>\n\n</think>\n\na1{END}", f"<think>\n\n</think>\n\na2{END}"]),
        (BARE, [f" a1 a2{EOS}"]),
    ],
    ids=["llama3", "gemma", "mistral", "qwen3", "bare"],
)
def test_every_reply_is_found_after_the_prompt_that_generation_would_use(
    prepare, tmp_path, template, expected
):
    path = str(tmp_path / "rows.jsonl")
    encoder, data = prepare(TWO_TURNS, template=template, data__system="Be brief", data__eval=path)
    assert trained_texts(encoder, data.train) == expected
    assert all(text.count("Be brief") == 1 and text.count(BOS) <= 1 for text in texts(encoder, data.train))
    last = len(data.eval) - 1
    details = data.eval.details(last)
    prompt = encoder.encode_prompt(TWO_TURNS["messages"][:-1])
    decode = encoder.tokenizer.hf.decode
    assert decode(data.eval[last].input_ids[: details["prompt_length"]]) == decode(prompt)
    assert (details["reference"], details["row"]) == ("a2", TWO_TURNS)


@pytest.mark.parametrize(("template", "opening", "end"), [(QWEN3_LIKE, "<think>\n", END), (R1_LIKE, "", EOS)])
def test_a_chat_is_split_where_the_template_drops_earlier_reasoning(prepare, template, opening, end):
    row = chat(
        user("q1"), assistant("a1", reasoning_content="r1"), user("q2"), assistant("<think>r2</think>a2")
    )
    encoder, data = prepare(row, template=template)
    assert trained_texts(encoder, data.train) == [f"{opening}r{n}\n</think>\n\na{n}{end}" for n in (1, 2)]
    second = texts(encoder, data.train)[1]
    assert "a1" in second and "r1" not in second
    assert data.train.rows.tolist() == [0, 0]


def test_template_arguments_move_the_reply_s_start(prepare):
    encoder, data = prepare(TWO_TURNS, template=QWEN3_LIKE, model__template_args={"enable_thinking": False})
    assert trained_texts(encoder, data.train) == [f"a1{END}", f"a2{END}"]


def test_a_template_without_reasoning_keeps_it_in_the_reply(prepare):
    encoder, data = prepare(chat(user("q"), assistant("a", reasoning_content="r")))
    assert trained_texts(encoder, data.train) == [f"<think>\nr\n</think>\n\na{END}"]


def test_no_token_reaches_from_the_header_into_the_reply(prepare):
    encoder, data = prepare(chat(user("q"), assistant("\nindented")))
    assert trained_texts(encoder, data.train) == [f"\nindented{END}"]


def test_a_tokenizer_without_offsets_finds_the_same_replies(prepare):
    from transformers import ByT5Tokenizer

    encoder, data = prepare(TWO_TURNS, tokenizer=ByT5Tokenizer(extra_ids=0), model__chat_template="chatml")
    assert not encoder.tokenizer.hf.is_fast
    assert [text.replace(" ", "") for text in trained_texts(encoder, data.train)] == [f"a1{END}a2{END}"]


def test_a_template_s_refusal_names_the_row(prepare):
    with pytest.raises(UserError, match=r"rows.jsonl, line 2: .*Roles must alternate"):
        prepare(TWO_TURNS, chat(user("a"), user("b"), assistant("c")), template=GEMMA_LIKE)


def call(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}]}


@pytest.mark.parametrize("row", [{**TWO_TURNS, "tools": [TOOL]}, chat(user("q"), call({}))])
def test_tools_that_the_template_ignores_are_an_error(prepare, row):
    with pytest.raises(UserError, match=r"line 1: .*model.chat_template=chatml"):
        prepare(row)


def test_arguments_of_any_type_are_rendered_as_written(prepare):
    arguments = [{"city": "Oslo"}, {"city": {"lat": 59.9}, "days": 3}, '{"zip": "007", "city": null}']
    encoder, data = prepare(
        *(chat(user("q"), call(a), tools=[TOOL]) for a in arguments), model__chat_template="chatml"
    )
    written = [a if isinstance(a, str) else json.dumps(a) for a in arguments]
    expected = [
        f'<tool_call>\n{{"name": "weather", "arguments": {text}}}\n</tool_call>{END}' for text in written
    ]
    assert trained_texts(encoder, data.train) == expected
    assert json.dumps(TOOL) in texts(encoder, data.train)[0]


@pytest.mark.parametrize(
    "row",
    [
        chat({"Role": " User", "Content": "q\n\nc"}, {"role": "ASSISTANT", "content": 7}),
        chat(user([{"type": "text", "text": "q\n\n"}, {"type": "text", "text": "c"}]), assistant(["7"])),
        {"conversations": [{"from": "human", "value": "q\n\nc"}, {"from": "gpt", "value": "7"}]},
        {"messages": json.dumps([user("q\n\nc"), assistant("7")])},
        [user("q\n\nc"), assistant("7")],
        {"instruction": "q", "input": "c", "output": "7", "text": "the same, formatted"},
        {"instruction": "q", "context": "c", "response": 7, "category": "qa"},
        {"Question": "q\n\nc", "Answer ": "7"},
        {"prompt": "q\n\nc", "completion": "7"},
        {"source": "q\n\nc", "target": "7"},
        chat(user("q\n\nc"), response="7"),
        {"prompt": [user("q\n\nc")], "completion": [assistant("7")]},
        {"prompt": "q\n\nc", "chosen": "7", "rejected": "8"},
        {
            "prompt": "q\n\nc",
            "chosen": [user("q\n\nc"), assistant("7")],
            "rejected": [user("q"), assistant("8")],
        },
    ],
)
def test_every_shape_of_one_chat_gives_the_same_example(prepare, row):
    encoder, data = prepare(row)
    assert texts(encoder, data.train) == [
        f"{BOS}<|im_start|>user\nq\n\nc{END}\n<|im_start|>assistant\n7{END}\n"
    ]
    assert trained_texts(encoder, data.train) == [f"7{END}"]
    assert any("rejected" in notice for notice in data.notices) == ("rejected" in row)


def test_a_reply_that_is_json_stays_text(prepare):
    replies = ['{"from": "Oslo", "text": "go"}', '[{"role": "cook"}]', "['a\\d', 'b']"]
    encoder, data = prepare(*({"prompt": "q", "response": reply} for reply in replies))
    assert trained_texts(encoder, data.train) == [reply + END for reply in replies]


def test_columns_name_what_detection_cannot(prepare):
    row = {"title": "t", "body": "b", "verdict": "v"}
    encoder, data = prepare(row, data__columns={"prompt": ["title", "body"], "response": "verdict"})
    assert f"user\nt\n\nb{END}" in texts(encoder, data.train)[0]
    assert trained_texts(encoder, data.train) == [f"v{END}"]


def test_rejected_chats_are_counted_and_never_trained(prepare):
    encoder, data = prepare(
        chat(user("q"), assistant("good"), label=True), chat(user("q"), assistant("bad"), label=False)
    )
    assert trained_texts(encoder, data.train) == [f"good{END}"]
    assert "1 row set aside, as the reply is marked as rejected" in data.notices[0]


def test_a_column_that_is_null_for_thousands_of_rows_loads(prepare):
    rows = [{"instruction": "q", "input": None, "output": "a"}] * 3000 + [
        {"instruction": "q", "input": "c", "output": "a"}
    ]
    encoder, data = prepare(*rows, execution__data_workers=0)
    assert len(data.train) == 3001
    assert "q\n\nc" in encoder.tokenizer.hf.decode(data.train[3000].input_ids)


def test_a_long_chat_is_cut_after_the_last_whole_reply_or_set_aside(prepare):
    long_reply, long_prompt = (
        chat(*TWO_TURNS["messages"][:3], assistant("x" * 99)),
        chat(user("x" * 99), assistant("a")),
    )
    encoder, data = prepare(TWO_TURNS, long_reply, long_prompt, data__max_length=40)
    assert trained_texts(encoder, data.train) == [f"a1{END}a2{END}", f"a1{END}"]
    assert texts(encoder, data.train)[1].endswith(f"a1{END}")
    assert ["1 row set aside" in data.notices[0], "line 3" in data.notices[0]] == [True, True]
    assert ["1 row cut" in data.notices[1], "line 2" in data.notices[1]] == [True, True]
    with pytest.raises(UserError, match=r"2 of the 3 rows .* Raise data.max_length"):
        prepare(TWO_TURNS, long_prompt, long_prompt, data__max_length=40)


def test_a_completion_that_continues_its_prompt_keeps_its_spaces(prepare, tmp_path):
    row = {"prompt": "def f():\n ", "canonical_solution": "   return 1\n", "entry_point": "f"}
    encoder, data = prepare(row, data__eval=str(tmp_path / "rows.jsonl"))
    assert texts(encoder, data.train) == [f"{BOS}def f():\n    return 1\n{EOS}"]
    assert trained_texts(encoder, data.train) == [f"   return 1\n{EOS}"]
    details = data.eval.details(0)
    assert (details["reference"], details["row"]["entry_point"]) == ("   return 1\n", "f")
    prompt = encoder.encode_prompt(row["prompt"], raw=True)
    assert data.eval[0].input_ids[: details["prompt_length"]].tolist() == prompt


@pytest.mark.parametrize("bos", [True, False])
def test_long_text_is_cut_into_windows_that_train_each_token_once(prepare, bos):
    text = " ".join(f"the cat {number}" for number in range(50))
    encoder, data = prepare({"text": text}, tokenizer=make_tokenizer(None, bos=bos), data__max_length=32)
    tokenizer = encoder.tokenizer.hf
    predicted = [token for index in range(len(data.train)) for token in data.train[index].labels[1:]]
    assert predicted == [*tokenizer.encode(text)[1:], tokenizer.eos_token_id]
    assert (data.train.lengths.max(), set(data.train.rows), data.train.label_counts.sum()) == (
        32,
        {0},
        len(predicted),
    )


def test_token_ids_pass_as_they_are(prepare):
    _, data = prepare({"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, 8]}, {"input_ids": [9, 10]})
    assert [(data.train[i].input_ids.tolist(), data.train[i].labels.tolist()) for i in (0, 1)] == [
        ([5, 6, 7, 8], [5, -100, 7, 8]),
        ([9, 10], [9, 10]),
    ]
    assert data.train.label_counts.tolist() == [2, 1]
    with pytest.raises(UserError, match="line 1: token id 99999 is outside"):
        prepare({"input_ids": [5, 99999]})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(user("q"), {"role": "narrator", "content": "a"}), "message 2: unknown role 'narrator'"),
        (
            chat(user([{"type": "image_url", "image_url": "a.png"}]), assistant("a")),
            "only text can be trained",
        ),
        (chat(user("q"), {"role": "assistant", "contnet": "a"}), "no `content`"),
        ({"text": "a stray document"}, "the column 'messages' is missing"),
    ],
)
def test_a_faulty_row_is_named(prepare, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{message}"):
        prepare(TWO_TURNS, row, TWO_TURNS)


def test_a_base_model_gets_the_built_in_template_only_for_chats(prepare, tmp_path):
    size = len(make_tokenizer(None, pad=None))
    encoder, _ = prepare({"text": "plain words"}, tokenizer=make_tokenizer(None, pad=None))
    tokenizer = encoder.tokenizer
    assert (len(tokenizer.hf), tokenizer.trained_token_ids, tokenizer.template) == (size, (), None)
    encoder, data = prepare(TWO_TURNS, tokenizer=make_tokenizer(None, pad=None), model__add_tokens=["<sku>"])
    tokenizer = encoder.tokenizer.hf
    assert encoder.tokenizer.trained_token_ids == (size, size + 1, size + 2)
    assert tokenizer.convert_ids_to_tokens(encoder.tokenizer.stop_ids) == [EOS, END]
    tokenizer.save_pretrained(tmp_path / "saved")
    exported = type(tokenizer).from_pretrained(tmp_path / "saved")
    assert (
        exported.apply_chat_template(TWO_TURNS["messages"])["input_ids"] == data.train[0].input_ids.tolist()
    )
    assert texts(encoder, data.train)[0].count(BOS) == 1


def test_existing_tokens_of_a_new_template_are_trained(prepare, tmp_path, tiny_llama):
    base = make_tokenizer(None, special_tokens=["<|im_start|>", END, "<|unused|>"])
    (tmp_path / "gemma.jinja").write_text(GEMMA_LIKE, "utf-16", newline="\r\n")  # As PowerShell saves it.
    for template, tokens in [
        ("chatml", ["<|im_start|>", END]),
        (str(tiny_llama), ["<|im_start|>", END]),
        (str(tmp_path / "gemma.jinja"), ["<start_of_turn>", "<end_of_turn>"]),
    ]:
        encoder, data = prepare(TWO_TURNS, tokenizer=base, model__chat_template=template)
        assert encoder.tokenizer.hf.convert_ids_to_tokens(encoder.tokenizer.trained_token_ids) == tokens
        assert trained_texts(encoder, data.train) == [f"a1{tokens[1]}a2{tokens[1]}"]
    assert prepare(TWO_TURNS)[0].tokenizer.trained_token_ids == ()
