"""What a template cannot write is rewritten or named, and a long chat costs in proportion to its length."""

import pytest

from shardrun.trainer.data.chat import replies
from shardrun.trainer.data.chat.template import ChatTemplate
from support.preparing import assistant, chat, prepared, texts, trained_texts, user
from support.tiny import write_rows

END = "<|im_end|>"
TOOL = {"type": "function", "function": {"name": "delay", "description": "How late", "parameters": {}}}


def template_of(body):
    """A ChatML template that writes a message `m` as `body` says."""
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + body
        + "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


FIRST_CALL_ONLY = template_of("{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}")


def call(line):
    return {"id": line, "function": {"name": "delay", "arguments": {"line": line}}}


@pytest.fixture
def prepare(tmp_path, tiny_llama):
    def run(template, *rows, **keys):
        (tmp_path / "template.jinja").write_text(template)
        file = write_rows(tmp_path / "rows.jsonl", rows)
        return prepared(tiny_llama, file, model__chat_template=str(tmp_path / "template.jinja"), **keys)

    return run


def test_each_call_gets_a_turn_and_its_own_result_where_the_template_writes_one(prepare):
    results = [
        {"role": "tool", "tool_call_id": line, "content": f"{line} is late"} for line in ("west", "east")
    ]
    row = chat(
        user("q"),
        assistant(None, tool_calls=[call("east"), call("west")]),
        *results,
        assistant("Both"),
        tools=[TOOL],
    )
    encoder, data = prepare(FIRST_CALL_ONLY, row)
    east, west = (f'{{"name": "delay", "arguments": {{"line": "{line}"}}}}{END}' for line in ("east", "west"))
    assert trained_texts(encoder, data.train) == [f"{east}{west}Both{END}"]
    text = texts(encoder, data.train)[0]
    assert text.index(east) < text.index("east is late") < text.index(west) < text.index("west is late")
    assert "each call gets a turn of its own" in data.notices[0]


@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        (
            FIRST_CALL_ONLY,
            chat(user("q"), assistant("Looking", tool_calls=[call("a")])),
            "the text beside a tool call",
        ),
        (FIRST_CALL_ONLY, chat(user("q", name="Ida"), assistant("a")), "a message's `name`"),
        (
            template_of("{{ m.content.split('---')[0] }}"),
            chat(user("Translate --- this"), assistant("a")),
            "part of a user's message",
        ),
    ],
    ids=["beside-a-call", "name", "cut"],
)
def test_what_the_template_leaves_out_is_named(prepare, template, row, lost):
    _, data = prepare(template, chat(user("q"), assistant("a")), row)
    [notice] = data.notices
    assert f"1 row where the chat template drops {lost}" in notice and "line 2" in notice


def test_a_rows_template_arguments_hold_for_that_row_alone(prepare):
    template = template_of("{{ '/' + mood + ' ' if mood and m.role == 'user' }}{{ m.content }}")
    plain = chat(user("q"), assistant("a"))
    rows = [
        plain | {"chat_template_kwargs": {"mood": "calm"}},
        plain,
        plain | {"chat_template_kwargs": {"mod": 1}},
    ]
    encoder, data = prepare(template, *rows, model__template_args={"mood": "gruff"})
    assert [text.split("\n")[1].split()[0] for text in texts(encoder, data.train)] == [
        "/calm",
        "/gruff",
        "/gruff",
    ]
    [notice] = data.notices
    assert "'mod', which the template does not read" in notice and "line 3" in notice


def long_chat(messages):
    return chat(*((assistant if at % 2 else user)(f"word {at}") for at in range(messages)))


@pytest.mark.parametrize("max_length", [100_000, 256])
def test_ten_times_the_messages_take_about_ten_times_the_rendering(prepare, monkeypatch, max_length):
    """Counts the messages that pass through the template, which is where the time goes."""
    rendered, render = [], ChatTemplate.render

    def counting(self, messages, *arguments, **options):
        rendered[-1] += len(messages)
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for length in (200, 2000):
        rendered.append(0)
        prepare(template_of("{{ m.content }}"), long_chat(length), data__max_length=max_length)
    assert rendered[1] < 12 * rendered[0]


@pytest.mark.parametrize("max_length", [100_000, 256])
@pytest.mark.parametrize(
    "body",
    ["{{ m.content }}", "{{ m.content }}{{ '!' if loop.last and m.role == 'assistant' }}"],
    ids=["plain", "rewriting"],
)
def test_a_long_chats_shortcuts_change_no_example(prepare, monkeypatch, tmp_path, body, max_length):
    _, quick = prepare(template_of(body), long_chat(80), data__max_length=max_length)
    monkeypatch.setattr(replies, "LONG_CHAT", 1000)
    monkeypatch.setenv("SHARDRUN_CACHE", str(tmp_path / "another-cache"))
    _, slow = prepare(template_of(body), long_chat(80), data__max_length=max_length)
    assert quick.fingerprint == slow.fingerprint
