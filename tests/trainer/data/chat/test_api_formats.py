"""One chat, written as each provider and tool documents it, gives one example."""

import json

import pytest

from support.preparing import assistant, chat, prepared, texts, trained_texts, user
from support.tiny import BOS, write_rows

END = "<|im_end|>"
SYSTEM, ASKED, SAID, RESULT, ANSWER = "Be exact", "Is the ferry late?", "Looking", "20 minutes", "Yes"
ARGUMENTS = {"line": "north"}
SCHEMA = {"type": "object", "properties": {"line": {"type": "string"}}}
ABOUT = {"name": "delay", "description": "A line's delay"}
FUNCTION = {**ABOUT, "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALL = json.dumps({"name": "delay", "arguments": ARGUMENTS})
WRITTEN_CALL = f"{SAID}\n<tool_call>\n{CALL}\n</tool_call>{END}"


def parts(role, *items):
    return {"role": role, "parts": list(items)}


def values(**texts):
    return [{"type": kind, "value": value} for kind, value in texts.items()]


TOOL_CHATS = {
    "openai": chat(
        {"role": "developer", "content": SYSTEM},
        user(ASKED),
        assistant(
            SAID,
            tool_calls=[
                {
                    "id": "a",
                    "type": "function",
                    "function": {"name": "delay", "arguments": json.dumps(ARGUMENTS)},
                }
            ],
        ),
        {"role": "tool", "tool_call_id": "a", "content": RESULT},
        assistant(ANSWER),
        tools=[TOOL],
        parallel_tool_calls=False,
    ),
    "openai-functions": chat(
        {"role": "system", "content": SYSTEM},
        user(ASKED),
        assistant(SAID, function_call={"name": "delay", "arguments": json.dumps(ARGUMENTS)}),
        {"role": "function", "name": "delay", "content": RESULT},
        assistant(ANSWER),
        functions=[FUNCTION],
    ),
    "openai-responses": chat(
        {"role": "system", "content": SYSTEM},
        user([{"type": "input_text", "text": ASKED}]),
        assistant([{"type": "output_text", "text": SAID}], type="message"),
        {"type": "function_call", "call_id": "a", "name": "delay", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "call_id": "a", "output": RESULT},
        assistant(ANSWER),
        tools=[{"type": "function", **FUNCTION}],
    ),
    "anthropic": chat(
        user(ASKED),
        assistant(
            [
                {"type": "text", "text": SAID},
                {"type": "tool_use", "id": "a", "name": "delay", "input": ARGUMENTS},
            ]
        ),
        user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": RESULT}]}]),
        assistant(ANSWER),
        system=[{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
        tools=[{**ABOUT, "input_schema": SCHEMA}],
    ),
    "gemini": {
        "systemInstruction": parts("system", {"text": SYSTEM}),
        "contents": [
            parts("user", {"text": ASKED}),
            parts("model", {"text": SAID}, {"functionCall": {"name": "delay", "args": ARGUMENTS}}),
            parts("user", {"functionResponse": {"name": "delay", "response": RESULT}}),
            parts("model", {"text": ANSWER}),
        ],
        "tools": [
            {
                "functionDeclarations": [
                    {**ABOUT, "parameters": {"type": "OBJECT", "properties": {"line": {"type": "STRING"}}}}
                ]
            }
        ],
    },
    "bedrock": chat(
        user([{"text": ASKED}]),
        assistant([{"text": SAID}, {"toolUse": {"toolUseId": "a", "name": "delay", "input": ARGUMENTS}}]),
        user([{"toolResult": {"toolUseId": "a", "content": [{"text": RESULT}], "status": "success"}}]),
        assistant([{"text": ANSWER}]),
        schemaVersion="bedrock-conversation-2024",
        system=[{"text": SYSTEM}],
        toolConfig={"tools": [{"toolSpec": {**ABOUT, "inputSchema": {"json": SCHEMA}}}]},
    ),
    "llamafactory-sharegpt": {
        "conversations": [
            {"from": role, "value": text}
            for role, text in [
                ("human", ASKED),
                ("gpt", SAID),
                ("function_call", CALL),
                ("observation", RESULT),
                ("gpt", ANSWER),
            ]
        ],
        "system": SYSTEM,
        "tools": json.dumps([FUNCTION]),
    },
    "llamafactory-parts": chat(
        {"role": "system", "content": values(text=SYSTEM)},
        user(values(text=ASKED), loss_weight=0.0),
        assistant(values(text=SAID, tool_call=CALL), loss_weight=1.0),
        {"role": "tool", "content": values(text=RESULT)},
        assistant(values(text=ANSWER)),
        tools=json.dumps([TOOL]),
    ),
    "ms-swift": chat(
        {"role": "system", "content": SYSTEM},
        user(ASKED),
        assistant(SAID),
        {"role": "tool_call", "content": CALL},
        {"role": "tool_response", "content": RESULT},
        assistant(ANSWER),
        tools=json.dumps([TOOL]),
    ),
}


@pytest.fixture
def prepare(tmp_path, tiny_llama):
    def run(*rows, **keys):
        file = write_rows(tmp_path / "rows.jsonl", rows)
        encoder, data = prepared(tiny_llama, file, model__chat_template="chatml", **keys)
        return texts(encoder, data.train), trained_texts(encoder, data.train), data

    return run


@pytest.mark.parametrize("name", TOOL_CHATS)
def test_a_chat_with_text_then_a_call_is_the_same_in_every_format(prepare, name):
    [text], trained, data = prepare(TOOL_CHATS[name])
    head, _, turns = text.partition(END)
    assert head.startswith(f"{BOS}<|im_start|>system\n{SYSTEM}\n\n") and json.dumps(TOOL) in head
    assert turns == (
        f"\n<|im_start|>user\n{ASKED}{END}\n<|im_start|>assistant\n{WRITTEN_CALL}\n"
        f"<|im_start|>tool\n{RESULT}{END}\n<|im_start|>assistant\n{ANSWER}{END}\n"
    )
    assert trained == [f"{WRITTEN_CALL}{ANSWER}{END}"]
    assert data.notices == ()


@pytest.mark.parametrize(
    "reply",
    [
        assistant("Yes", reasoning_content="Storm"),
        assistant(
            [{"type": "thinking", "thinking": "Storm", "signature": "x"}, {"type": "text", "text": "Yes"}]
        ),
        parts("model", {"text": "Storm", "thought": True}, {"text": "Yes"}),
        assistant([{"reasoningContent": {"reasoningText": {"text": "Storm"}}}, {"text": "Yes"}]),
        assistant(values(reasoning="Storm", text="Yes")),
    ],
    ids=["openai", "anthropic", "gemini", "bedrock", "llamafactory"],
)
def test_reasoning_is_the_same_in_every_format(prepare, reply):
    _, trained, data = prepare(chat(user(ASKED), reply))
    assert (trained, data.notices) == ([f"<think>\nStorm\n</think>\n\nYes{END}"], ())


HISTORY = [user("q1"), assistant("shared"), user("q2")]
PREFERENCES = {
    "whole-chats": {"chosen": [*HISTORY, assistant("good")], "rejected": [*HISTORY, assistant("bad")]},
    "openai": {
        "input": {"messages": HISTORY},
        "preferred_output": [assistant("good")],
        "non_preferred_output": [assistant("bad")],
    },
    "gemini": {
        "contents": [parts(m["role"].replace("assistant", "model"), {"text": m["content"]}) for m in HISTORY],
        "completions": [
            {"score": score, "completion": parts("model", {"text": text})}
            for score, text in [(0, "bad"), (1, "good")]
        ],
    },
    "bedrock": chat(
        *HISTORY,
        {
            "role": "assistant",
            "candidates": [
                {"content": [{"text": "bad"}], "preferenceLabel": "non-preferred"},
                {"content": [{"text": "good"}], "preferenceLabel": "preferred"},
            ],
        },
    ),
    "llamafactory": {"conversations": HISTORY, "chosen": assistant("good"), "rejected": assistant("bad")},
    "ms-swift": chat(*HISTORY, assistant("good"), rejected_response="bad"),
}


@pytest.mark.parametrize("name", PREFERENCES)
def test_of_a_preference_only_the_preferred_last_reply_is_trained(prepare, name):
    [text], trained, data = prepare(PREFERENCES[name])
    assert trained == [f"good{END}"]
    assert "shared" in text and "bad" not in text
    assert ["only the chosen reply is trained" in notice for notice in data.notices] == [True]


def test_replies_from_where_two_chats_part_are_all_preferred(prepare):
    rest = [user("q3"), assistant("last")]
    row = {"chosen": [*HISTORY, assistant("good"), *rest], "rejected": [*HISTORY, assistant("bad"), *rest]}
    _, trained, _ = prepare(row)
    assert trained == [f"good{END}last{END}"]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"loss": False},
        {"loss": "false"},
        {"loss_weight": 0.0},
        {"loss_scale": 0},
        {"train": False},
        {"training": False},
        {"step_loss_mask": 0},
        {"masked": True},
    ],
    ids=str,
)
def test_a_reply_that_is_marked_as_untrained_is_context(prepare, flag):
    [text], trained, data = prepare(
        chat(user("q1"), assistant("wrong", **flag), user("q2"), assistant("right"))
    )
    assert "wrong" in text
    assert (trained, data.notices) == ([f"right{END}"], ())


def test_a_scaled_loss_is_trained_with_a_notice(prepare):
    _, trained, data = prepare(chat(user("q"), assistant("a", loss_scale=2)))
    assert trained == [f"a{END}"]
    assert "loss is scaled" in data.notices[0]


def test_the_older_shapes_of_llamafactory_and_ms_swift(prepare):
    expected = prepare(chat({"role": "system", "content": "s"}, *HISTORY, assistant("a")))[:2]
    exchanges = [{"human": "q1", "assistant": "shared"}, {"human": "q2", "assistant": "a"}]
    for row in [
        {"system": "s", "instruction": "q2", "output": "a", "history": [["q1", "shared"]]},
        {"system": "s", "query": "q2", "response": "a", "history": [["q1", "shared"]]},
        {"system": "s", "conversation": exchanges},
    ]:
        assert prepare(row)[:2] == expected
