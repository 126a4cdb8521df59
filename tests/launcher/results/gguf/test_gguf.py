"""`export --gguf`, with the real llama.cpp. The model is tiny, with a published tokenizer that the converter knows."""

import json
import shlex

import pytest
from transformers import AutoTokenizer

from shardrun.launcher.results.gguf import exporting
from shardrun.launcher.results.gguf.llama_cpp import FOLDER_VARIABLE
from shardrun.launcher.results.gguf.modelfile import find_frame, modelfile
from shardrun.launcher.results.gguf.server import running_server
from shardrun.trainer.resolving.spec import model_spec
from support.commands import refusal, succeeds
from support.preparing import assistant, chat, user
from support.runs import launch, tiny_job
from support.tiny import make_model, make_tokenizer, write_rows

# Short enough for the quantizer to plant. llama.cpp does not know its end-of-turn token by name.
TURN = "<repo_name>{{m.role}}:{{m.content}}<gh_stars>"
TEMPLATE = "{{bos_token}}{%for m in messages%}" + TURN + "{%endfor%}<repo_name>assistant:"
TRAINED = TEMPLATE.replace("<repo_name>assistant:", "{{'<repo_name>assistant:' if add_generation_prompt}}")
SYSTEM = 'Be "brief", {{ always }}.'
ANSWERS = {"Which colour?": "Dark green 🌲", "How tall?": "Forty metres"}


@pytest.fixture(scope="module")
def run(tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    tokenizer = AutoTokenizer.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", bos_token="<filename>", eos_token="<|endoftext|>"
    )
    tokenizer.chat_template = TRAINED
    base = make_model(folder / "base", tokenizer=tokenizer, tie_word_embeddings=True)
    rows = write_rows(
        folder / "rows.jsonl", [chat(user(asked), assistant(said)) for asked, said in ANSWERS.items()]
    )
    keys = {"data__system": SYSTEM, "data__eval": str(rows), "train__max_steps": 40, "eval__every": 40}
    return launch(tiny_job(base, rows, folder / "run", lora=False, train__learning_rate=0.03, **keys))


@pytest.fixture(scope="module")
def exported(run):
    said = succeeds("export", run.path, "--gguf", "q8_0")
    assert "Checked on 2 rows" in said
    return run.path / "exports/step-000040-Q8_0"


@pytest.mark.hub
def test_the_file_gives_the_taught_answers_and_stops_there(tools, run, exported):
    found = json.loads((exported / "check.json").read_text())
    assert found["same_top_token"] == found["tokens"] > 5
    assert 0 < found["largest_log_prob_error"] < 0.1
    names = {".shardrun.json", "training_config.json", "metrics.json", "check.json", "README.md", "Modelfile"}
    assert {file.name for file in exported.iterdir()} == names | {"run-Q8_0.gguf"}
    assert "llama-server --model run-Q8_0.gguf --jinja\n" in (exported / "README.md").read_text()
    lines = (exported / "Modelfile").read_text().splitlines()
    assert {"FROM ./run-Q8_0.gguf", f'SYSTEM """{SYSTEM}"""', 'PARAMETER stop """<gh_stars>"""'} <= set(lines)

    with running_server(tools.server, exported / "run-Q8_0.gguf", ["--jinja"], 256) as server:
        for question, answer in ANSWERS.items():
            messages = [{"role": "system", "content": SYSTEM}, user(question)]
            body = {"messages": messages, "temperature": 0, "max_tokens": 30}
            (choice,) = server.ask("v1/chat/completions", body)["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SHARDRUN_SERVER_KEY", server.key)
            said = succeeds("eval", run.path, "--server", server.url, "--json")
    assert '"exact_match": 1.0' in said
    assert "warning" not in said


@pytest.mark.slow
@pytest.mark.hub
def test_the_files_own_template_has_the_arguments_that_ollama_would_not_pass(tools, run, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("\n{{ style.tone }}{{ 'think' if enable_thinking }}{{ limit is none }}" + TRAINED)
    arguments = {"style": {"tone": 'dry "é"\n'}, "enable_thinking": False, "limit": None}
    keys = {"model.chat_template": str(template), "model.template_args": arguments, "train.max_steps": 1}
    other = launch(run.read_job().updated(keys | {"output": str(tmp_path / "run")}))
    succeeds("export", other.path, "--gguf", "q8_0", "--out", tmp_path / "gguf", "--no-check")
    with running_server(tools.server, tmp_path / "gguf/run-Q8_0.gguf", ["--jinja"], 256) as server:
        prompt = server.render({"messages": [user("Hi")], "chat_template_kwargs": {"enable_thinking": True}})
    assert prompt.startswith('\ndry "é"\nTrue') and prompt.endswith("user:Hi<gh_stars><repo_name>assistant:")


def planted(folder, tools, exported, *metadata):
    """A llama.cpp whose converter gives the good file at once, and whose quantizer then changes its metadata."""
    good = str(exported / "run-Q8_0.gguf")
    (folder / "convert_hf_to_gguf.py").write_text(f"import shutil, sys; shutil.copy({good!r}, sys.argv[3])")
    options = shlex.join(word for each in metadata for word in ("--override-kv", f"tokenizer.{each}"))
    real = shlex.quote(str(tools.quantizer))
    script = (
        f'#!/bin/bash\n[[ $1 == --help ]] && exec {real} --help\nexec {real} {options} "${{@: -3:2}}" COPY\n'
    )
    (folder / "llama-quantize").write_text(script)
    (folder / "llama-quantize").chmod(0o755)
    return ["--gguf", "Q8_0", "--llama-cpp", folder, "--out", folder / "out"]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ("chat_template=str:" + TEMPLATE.replace("}}:", "}}: "), "the chat template gives another prompt"),
        ("chat_template=str:{{bos_token}}" + TEMPLATE, "the BOS token is doubled"),
        ("ggml.eos_token_id=int:5", "its stop token is"),
        ("ggml.eot_token_id=int:5", "writes on after the stop token <gh_stars>"),
        ("ggml.add_eos_token=bool:true", "the token ids differ"),
    ],
    ids=["template", "bos", "eos", "end-of-turn", "ids"],
)
def test_a_planted_fault_fails_the_export_and_is_named(tools, run, exported, tmp_path, metadata, cause):
    assert cause in refusal("export", run.path, *planted(tmp_path, tools, exported, metadata))
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.hub
def test_without_the_check_a_file_is_kept_and_its_card_says_so(tools, run, exported, tmp_path):
    succeeds("export", run.path, "--no-check", *planted(tmp_path, tools, exported, "ggml.eos_token_id=int:5"))
    assert "was not checked" in (tmp_path / "out/README.md").read_text()
    assert not (tmp_path / "out/check.json").exists()


@pytest.fixture(scope="module")
def unknown(tiny_llama, chats, tmp_path_factory):
    """A LoRA run on a tokenizer that llama.cpp has never seen."""
    return launch(tiny_job(tiny_llama, chats, tmp_path_factory.mktemp("unknown") / "run", train__max_steps=1))


@pytest.mark.slow
def test_what_llama_cpp_cannot_do_is_refused_before_merging(tools, unknown, monkeypatch):
    assert "Q4_K_M, Q4_K_S" in refusal("export", unknown.path, "--gguf", "Q9")
    monkeypatch.setattr(exporting, "QUICK_MERGE_BYTES", 0)
    said = refusal("export", unknown.path, "--gguf", "Q8_0")
    assert "does not know the model's tokenizer" in said
    assert "Writing the full model" not in said


def test_without_llama_cpp_the_error_says_how_to_get_it(unknown, tmp_path, monkeypatch):
    monkeypatch.delenv(FOLDER_VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "llama-server").touch()
    said = refusal("export", unknown.path, "--gguf", "Q8_0")
    assert "convert_hf_to_gguf.py, llama-quantize, which" in said
    assert "conda-forge" in said
    assert "go with --gguf" in refusal("export", unknown.path, "--llama-cpp", tmp_path)


def tokenizer_with(template, folder, chats):
    base = make_model(folder, tokenizer=make_tokenizer(template), weights=False)
    return model_spec(tiny_job(base, chats, folder / "run")).tokenizer


TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
REPLY = "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"


def test_ollamas_template_is_the_trained_one_or_a_warning(chats, tmp_path):
    tokenizer = tokenizer_with("{{ bos_token }}" + TURNS + REPLY, tmp_path / "plain", chats)
    system = 'Say """hi"""\n'
    messages = [{"role": "system", "content": system}, user("a"), assistant("b"), user("c")]
    wanted = tokenizer.hf.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert "<s>" + find_frame(tokenizer, "<s>", system).prompt(None, ["a", "b", "c"]) == wanted
    text, warnings = modelfile("m.gguf", tokenizer, system, adds_bos=True, uses_tools=False)
    assert (text.count('"""'), "\nSYSTEM" in text, warnings) == (6, False, [])

    numbered = tokenizer_with(
        TURNS.replace("{{ m.role }}", "{{ loop.index }}") + REPLY, tmp_path / "numbered", chats
    )
    text, warnings = modelfile("m.gguf", numbered, None, adds_bos=False, uses_tools=True)
    assert "TEMPLATE" not in text
    assert ["Ollama will guess" in warnings[0], "no tools" in warnings[1]] == [True, True]


def test_the_server_is_told_the_templates_own_defaults(chats, tmp_path):
    head = "{{ date_string | default('26 Jul 2024') }}{{ 'think' if enable_thinking }}"
    tokenizer, job = (
        tokenizer_with(head + TURNS + REPLY, tmp_path, chats),
        tiny_job(tmp_path, chats, tmp_path / "run"),
    )
    assert exporting.template_arguments(job, tokenizer) == {
        "enable_thinking": False,
        "date_string": "26 Jul 2024",
    }
