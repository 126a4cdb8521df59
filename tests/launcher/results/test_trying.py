"""`predict` and `eval` with their options, on an export, on a Hub id and on a server."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

from shardrun.launcher.cli import app
from shardrun.launcher.results import predicting
from support.commands import flip_bit, refusal, succeeds
from support.preparing import assistant, chat, user
from support.runs import free_port, launch, tiny_job
from support.tiny import make_model, write_rows

TOOLS = [{"type": "function", "function": {"name": "delay", "parameters": {}}}]
CALL = {"id": "x", "type": "function", "function": {"name": "delay", "arguments": '{"line": 4}'}}
ROWS = [
    chat(
        user("late?"),
        assistant("", tool_calls=[CALL]),
        {"role": "tool", "content": "no"},
        assistant("good"),
        tools=TOOLS,
    ),
    chat(user("cat"), assistant("dog")),
]


def printed(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def run(tiny_llama, rows, tmp_path_factory):
    keys = {"model__chat_template": "chatml", "data__eval": str(rows), "data__system": "be fast"}
    keys |= {"train__max_steps": 2, "eval__every": 2, "eval__max_new_tokens": 8}
    return launch(tiny_job(tiny_llama, rows, tmp_path_factory.mktemp("run") / "run", **keys))


@pytest.fixture(scope="module")
def merged(run):
    succeeds("export", run.path, "--merge")
    return run.path / "exports/step-000002-merged"


def plainly(folder, messages, **options):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options)
    new = model.generate(input_ids=ids["input_ids"], max_new_tokens=8, do_sample=False)[
        0, ids["input_ids"].shape[1] :
    ]
    return tokenizer.decode(new).removesuffix("<|im_end|>")


def test_the_system_prompt_and_the_tools_reach_the_template(run, merged, tmp_path):
    expected = plainly(merged, [{"role": "system", "content": "be slow"}, user("the cat")], tools=TOOLS)
    assert expected != plainly(merged, [{"role": "system", "content": "be slow"}, user("the cat")])
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    ask = ["predict", run.path, "--system", "be slow", "--tools"]
    assert printed(*ask, tmp_path / "tools.json", "the cat", "--checkpoint", 2) == expected + "\n"
    file = write_rows(tmp_path / "asked.jsonl", [{"prompt": "the cat"}])
    assert json.loads(printed(*ask, json.dumps(TOOLS), "--file", file)) == {"prediction": expected}


def test_samples_differ_repeat_and_are_streamed(run, monkeypatch):
    ask = ["predict", run.path, "the cat", "--samples", 3, "--temperature", 1.5]
    found = json.loads(printed(*ask, "--json"))
    assert len(set(found["samples"])) == 3 and found["prediction"] == found["samples"][0]
    pieces = []
    monkeypatch.setattr(predicting, "_write", pieces.append)
    printed(*ask)
    assert "".join(pieces) == "".join(
        f"--- sample {n} ---\n{text}\n" for n, text in enumerate(found["samples"], 1)
    )
    assert len(pieces) > 12


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--samples", 2, "--temperature", 0], "Raise --temperature"),
        (["--temperature", 1, "--num-beams", 2], "--num-beams 1"),
        (["--tools", "absent.json"], "--tools cannot be read"),
        (["--tools", '[{"parameters": {}}]'], "has no name"),
    ],
)
def test_options_that_cannot_work(run, words, cause):
    assert cause in refusal("predict", run.path, "the cat", *words)


def test_an_export_answers_and_scores_as_its_run_does(run, merged, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = plainly(merged, [{"role": "system", "content": "be fast"}, user("the cat")])
    for folder in (run.final, merged):
        assert printed("predict", folder, "the cat") == expected + "\n"
        loss = json.loads(printed("eval", folder, "--data", rows, "--json"))["loss"]
        assert loss == pytest.approx(run.events("eval")[-1]["loss"], rel=1e-4)
    assert (tmp_path / "runs/evaluations/run-final-on-rows/results.json").is_file()
    assert "Pass --data" in refusal("eval", merged)
    assert "need a run folder" in refusal("predict", merged, "the cat", "--base")
    assert "not a run folder" in refusal("predict", "runs/typo", "the cat")
    flip_bit(shutil.copytree(merged, tmp_path / "copy") / "model.safetensors")
    assert "damaged" in refusal("predict", tmp_path / "copy", "the cat")


def test_an_exports_own_hooks_never_run_code(merged, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("open('ran', 'w')\ndef f(*_): return 1")
    file = shutil.copytree(merged, tmp_path / "copy") / "training_config.json"
    job = json.loads(file.read_text())
    job["eval"]["hooks"] = [{"name": "planted.py:f"}, {"name": "exact_match"}]
    file.write_text(json.dumps(job))
    assert "exact_match" in json.loads(printed("eval", file.parent, "--data", rows, "--json"))
    assert not (tmp_path / "ran").exists()


def test_a_classifier_from_elsewhere_is_known_by_its_head(tmp_path):
    folder = make_model(tmp_path / "bert", "bert")
    model = AutoModelForSequenceClassification.from_pretrained(folder, id2label=dict(enumerate("xyz")))
    model.save_pretrained(folder)
    logits = model(**AutoTokenizer.from_pretrained(folder)("the cat", return_tensors="pt")).logits
    assert json.loads(printed("predict", folder, "the cat", "--json"))["prediction"] == "xyz"[logits.argmax()]
    assert "text-classification has none" in refusal("predict", folder, "the cat", "--samples", 2)


@pytest.mark.hub
def test_a_hub_id():
    ask = ["HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?", "--max-new-tokens", 8]
    assert "Paris" in printed("predict", *ask)


@contextmanager
def serving(reply, models=("tuned",), key=None):
    """A stand-in for a server, whose chat API answers with `reply(request)`. Yields its URL and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def answer(self, body):
            self.send_response(401 if key and self.headers["Authorization"] != f"Bearer {key}" else 200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.answer({"data": [{"id": name} for name in models]})

        def do_POST(self):
            requests.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(reply(body))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def answering(call, **more):
    messages = {"late?": call, "no": {"content": "good"}, "cat": {"content": "bird"}}
    return lambda body: {"choices": [{"message": messages[body["messages"][-1]["content"]]}], **more}


def test_a_server_is_scored_on_the_runs_rows_and_hooks(run, monkeypatch):
    monkeypatch.setenv("SHARDRUN_SERVER_KEY", "secret")
    with serving(answering({"content": None, "tool_calls": [CALL]}), key="secret") as (url, requests):
        scores = json.loads(
            printed("eval", run.path, "--server", url, "eval.hooks=[exact_match,tool_calls]", "--json")
        )
    assert (scores["exact_match"], scores["tool_calls_right_arguments"], scores["examples"]) == (0.5, 1, 2)
    longest = max(requests, key=lambda body: len(body["messages"]))
    system, _, called, result = longest["messages"]
    assert (longest["model"], longest["tools"], longest["temperature"]) == ("tuned", TOOLS, 0)
    assert (system["content"], called["tool_calls"][0]["function"]) == ("be fast", CALL["function"])
    assert result["tool_call_id"] == called["tool_calls"][0]["id"]
    assert (run.evaluations_folder / "server-tuned-on-eval/predictions.jsonl").is_file()


def test_max_samples_draws_the_same_rows_for_a_server_and_for_the_model(run, tmp_path):
    many = write_rows(tmp_path / "many.jsonl", [chat(user(f"cat {n}"), assistant("dog")) for n in range(9)])
    words = ["eval", run.path, "--data", many, "data.max_samples=4", "eval.hooks=[exact_match]", "--json"]
    with serving(lambda _: {"choices": [{"message": {"content": "dog"}}]}) as (url, requests):
        assert json.loads(printed(*words, "--server", url)) == {"exact_match": 1, "examples": 4}
    asked = sorted(body["messages"][-1]["content"] for body in requests)
    assert json.loads(printed(*words))["examples"] == len(set(asked)) == 4
    lines = (run.evaluations_folder / "final-on-4-of-many/predictions.jsonl").read_text().splitlines()
    assert [json.loads(line)["question"] for line in lines] == asked


def test_a_server_with_another_template_and_no_tool_parser_is_named(run):
    as_text = {"content": '<tool_call>\n{"name": "delay", "arguments": {}}\n</tool_call>'}
    with serving(answering(as_text, usage={"prompt_tokens": 1})) as (url, _):
        said = succeeds("eval", run.path, "--server", url, "eval.hooks=[tool_calls]")
    assert "other tokens than training did in 3 of 3 prompts" in said
    assert "1 well-formed tool calls as text" in said


def test_servers_that_cannot_be_scored(run):
    ask = ["eval", run.path, "--server"]
    assert "is not a URL" in refusal(*ask, "localhost:8000")
    assert "cannot be reached" in refusal(*ask, f"http://127.0.0.1:{free_port()}")
    for options, cause in [
        ({"models": ("base", "tuned")}, "--server-model"),
        ({"key": "secret"}, "SHARDRUN_SERVER_KEY"),
        ({}, "does not answer as OpenAI's API does"),
    ]:
        with serving(lambda _: {"result": "yes"}, **options) as (url, _):
            assert cause in refusal(*ask, url)
