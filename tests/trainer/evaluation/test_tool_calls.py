"""The `tool_calls` hook, on texts that are written here as a model would write them."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from shardrun.trainer.data.chat.call_format import MalformedCall, call_format, write_calls
from shardrun.trainer.data.chat.template import ChatTemplate
from shardrun.trainer.evaluation.hooks import Hooks
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.tasks import load_task
from support.commands import refusal, succeeds
from support.models.tool_templates import SPECIAL_TOKENS, TEMPLATES
from support.preparing import assistant, chat, prepared, user
from support.runs import launch, tiny_job
from support.tiny import make_model, make_tokenizer, write_rows


def as_parameters(arguments):
    return "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in json.loads(arguments).items()
    )


HERMES = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'.format
# From a tool's name and its arguments as JSON to the model's text.
WRITE = {
    "chatml": HERMES,
    "qwen": lambda *call: "<think>\nPerhaps <tool_call>?\n</think>\n\n" + HERMES(*call),
    "qwen-coder": lambda name, text: (
        f"<tool_call>\n<function={name}>\n{as_parameters(text)}</function>\n</tool_call>"
    ),
    "llama3": '{{"name": "{}", "parameters": {}}}'.format,
    "mistral-list": '[TOOL_CALLS] [{{"name": "{}", "arguments": {}}}]'.format,
    "mistral": "[TOOL_CALLS]{}[ARGS]{}".format,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("delay", "fare")]
WANTED = {"line": "north", "stops": 2}
FULL_MARKS = {"well_formed": 1, "right_tool": 1, "right_arguments": 1, "missed": 0, "unwanted": 0}


def calling(*calls):
    return assistant(
        "", tool_calls=[{"function": {"name": name, "arguments": values}} for name, values in calls]
    )


@pytest.fixture(scope="module")
def score(tmp_path_factory):
    """Scores a file's rows with the texts that `answer` gives for each request."""

    @cache
    def model(family):
        tokenizer = make_tokenizer(TEMPLATES.get(family), special_tokens=SPECIAL_TOKENS)
        return make_model(tmp_path_factory.mktemp(family), tokenizer=tokenizer, weights=False)

    def run(family, file, answer, **keys):
        encoder, data = prepared(
            model(family), file, data__eval=str(file), eval__hooks=["tool_calls"], **keys
        )
        job, split, warnings = encoder.job, data.eval, []
        rows = [
            [at for at in range(len(split)) if split.rows[at] == row] for row in dict.fromkeys(split.rows)
        ]
        lines = (
            load_task(job)
            .predictor(job, model_spec(job))
            .predict_rows(split, rows, lambda requests, _: [answer(request) for request in requests])
        )
        hooks = Hooks(job, warnings.append)
        for line in lines:
            hooks.add(line)
        scores = {name.removeprefix("tool_calls_"): value for name, value in hooks.scores().items()}
        return scores, lines, warnings

    return run


@pytest.mark.parametrize("family", WRITE)
def test_the_references_of_a_public_file_get_full_marks(score, test_data, family):
    file, answers = test_data / "chat/stock-tools.jsonl", []
    for line in file.read_text().splitlines():
        reply = json.loads(line)["messages"][-1]
        calls = [call["function"] for call in reply.get("tool_calls", ())]
        answers.append("".join(WRITE[family](c["name"], c["arguments"]) for c in calls) or reply["content"])
    texts = iter(answers)
    scores, lines, warnings = score(family, file, lambda _: next(texts))
    assert (scores, warnings) == (FULL_MARKS, [])
    assert sum(bool(line["turns"][0]["wanted"]) for line in lines) == 36
    references = iter(line["references"][0] for line in lines)
    assert score(family, file, lambda _: next(references))[0] == FULL_MARKS


@pytest.mark.parametrize("family", WRITE)
def test_wrong_calls_worked_by_hand(score, tmp_path, family):
    write = WRITE[family]
    where_a_call_is_wanted = [
        write("delay", '{"stops": 2.0,   "line": "north"}'),  # right
        write("delay", '{"line": "south", "stops": 2}'),  # the right tool, a wrong value
        write("delay", '{"line": "north"}'),  # the right tool, an argument too few
        write("fare", '{"line": "north", "stops": 2}'),  # a wrong tool
        write("delay", '{"line": "north", "stops": 2}').rpartition("stops")[0],  # cut short
        'It is on time: {"line": "north"}',  # missed
    ]
    where_none_is = ["Hello", '{"name": "Ida"}', "Good day", write("fare", "{}")]
    rows = [chat(user("Late?"), calling(("delay", WANTED)), tools=TOOLS)] * 6
    rows += [chat(user("Hi"), assistant("Hello"), tools=TOOLS)] * 4
    texts = iter(where_a_call_is_wanted + where_none_is)
    scores, lines, _ = score(family, write_rows(tmp_path / "rows.jsonl", rows), lambda _: next(texts))
    assert scores == {
        "well_formed": 5 / 6,
        "right_tool": 3 / 6,
        "right_arguments": 1 / 6,
        "missed": 1 / 6,
        "unwanted": 1 / 4,
    }
    assert lines[0]["turns"][0]["wanted"] == [{"name": "delay", "arguments": WANTED}]


AGENT = chat(
    user("Late?"),
    calling(("delay", WANTED), ("fare", {"child": True})),
    *({"role": "tool", "content": text} for text in ("5", "3")),
    assistant("Wrong", weight=0),
    user("Sure?"),
    assistant("Five minutes " * 20),
    tools=TOOLS,
)


def test_every_trained_turn_is_asked_in_its_own_context_and_calls_may_come_in_any_order(score, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [AGENT])

    def answering(child):
        calls = HERMES("fare", json.dumps({"child": child})) + "\n" + HERMES("delay", json.dumps(WANTED))
        return lambda request: {"Late?": calls, "Sure?": "Yes"}[request.chat.messages[-1]["content"]]

    scores, [line], _ = score("chatml", file, answering(True))
    assert (scores, line["prediction"], len(line["turns"])) == (FULL_MARKS, "Yes", 2)
    assert score("chatml", file, answering(1))[0] == FULL_MARKS | {"right_arguments": 0}


def test_turns_are_those_that_are_trained(score, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [AGENT])
    [split_calls] = score("llama3", file, lambda _: "")[1]
    assert [[call["name"] for call in turn["wanted"]] for turn in split_calls["turns"]] == [
        ["delay"],
        ["fare"],
        [],
    ]
    [cut] = score("mistral", file, lambda _: "", data__max_length=350)[1]
    assert ([len(turn["wanted"]) for turn in cut["turns"]], cut["question"]) == ([2], "Late?")


def test_a_reference_that_is_no_call_is_left_out_with_a_warning(score, tmp_path):
    rows = [chat(user("q"), calling(("delay", "north, please"))), chat(user("q"), assistant("a"))]
    scores, _, [warning] = score("chatml", write_rows(tmp_path / "rows.jsonl", rows), lambda _: "a")
    assert scores == {"unwanted": 0}
    assert "leaves out 1 turns" in warning and "line 1" in warning


def test_a_template_without_calls_is_refused_before_training(tiny_llama, chats, tmp_path):
    words = ["--model", tiny_llama, "--data", chats, f"output={tmp_path / 'run'}", "eval.hooks=[tool_calls]"]
    assert "model.chat_template=chatml" in refusal("train", *words)


def test_a_model_that_learns_its_calls_gets_full_marks_and_is_told_of_cut_answers(tiny_llama, tmp_path):
    rows = [chat(user("cat"), calling(("a", {})), {"role": "tool", "content": "1"}, assistant("good"))] * 2
    file = write_rows(tmp_path / "rows.jsonl", rows)
    keys = {"model__chat_template": "chatml", "data__eval": str(file), "eval__hooks": ["tool_calls"]}
    keys |= {
        "train__max_steps": 120,
        "eval__every": 120,
        "eval__best": "tool_calls_missed",
        "eval__max_new_tokens": 70,
    }
    run = launch(tiny_job(tiny_llama, file, tmp_path / "run", lora=False, **keys))
    assert {name: run.events("eval")[-1][f"tool_calls_{name}"] for name in FULL_MARKS} == FULL_MARKS
    assert "longer than" not in run.rank_log(0).read_text()
    said = succeeds("eval", run.path, "eval.max_new_tokens=3")
    assert "2 of 2 references are longer than eval.max_new_tokens (3)" in said


@pytest.mark.parametrize(
    "name",
    ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "mistral_medium_3_5", "glm4moe", "gemma4", "gptoss"],
)
def test_published_templates_are_read_back(name):
    if (
        not (trl := find_spec("trl"))
        or not (file := Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").exists()
    ):
        pytest.skip("needs the chat templates that TRL ships")
    source = file.read_text()
    special = dict.fromkeys(re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]", source))
    template = ChatTemplate(make_tokenizer(source, special_tokens=list(special)), {})
    calls = [("delay", {"line": "north, then west", "stops": 2, "late": True}), ("fare", {})]
    text = write_calls(template, calling(*calls)["tool_calls"])
    assert call_format(template).parse(text) == calls
    assert call_format(template).parse(write_calls(template, (), "No need")) == []
    with pytest.raises(MalformedCall):
        call_format(template).parse(text.partition("west")[0])
