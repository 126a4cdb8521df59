"""A run owns or identifies all that its result depends on, in every command."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from shardrun import launcher
from shardrun.trainer.util.user_code import code_checksums
from support.combinations import slow
from support.commands import contents, refusal, succeeds
from support.preferences import token_rows
from support.runs import assert_same_curve, curve, failure, launch, tiny_job
from support.tiny import CHAT_TEMPLATE, make_model, write_chats, write_rows

DPO = {"objective": "dpo", "train__max_steps": 4, "data__eval_size": 3, "eval__every": 4}


@pytest.fixture
def pairs(tmp_path):
    return write_rows(tmp_path / "pairs.jsonl", token_rows())


@pytest.fixture
def sft(tiny_llama, chats, tmp_path):
    return launch(tiny_job(tiny_llama, chats, tmp_path / "sft", train__max_steps=2))


@pytest.mark.slow
def test_a_run_outlives_the_adapter_that_it_began_from(sft, pairs, tmp_path, monkeypatch):
    unbroken = launch(tiny_job(sft.final, pairs, tmp_path / "unbroken", **DPO))
    run = launch(job := tiny_job(sft.final, pairs, tmp_path / "dpo", **DPO), stop_at=2)
    launch(sft.read_job().updated({"train.max_steps": 6}))
    monkeypatch.setenv("SHARDRUN_CACHE", str(tmp_path / "empty"))
    assert "goes on from its own copy" in succeeds("train", run.job_file, "--stop-at-step", 3)
    sft.path.rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    succeeds("plan", run.job_file)
    succeeds("train", run.job_file, "--model", "sft/final")
    assert_same_curve(run, unbroken, 1e-6)
    assert launcher.evaluate(run.path) == pytest.approx(unbroken.evaluations()[4], abs=1e-5)
    assert launcher.evaluate(run.path, base=True)["reward_margin"] == pytest.approx(0, abs=1e-5)
    succeeds("export", run.path, "--merge", "--checkpoint", 4)
    succeeds("predict", run.path, "the cat", "--base", "--max-new-tokens", 2)

    branch = ["train", run.job_file, f"output={tmp_path / 'branch'}", "train.max_steps=5"]
    succeeds(*branch, "--from", run.checkpoints / "step-000004")
    assert "is not a folder" in refusal("train", run.job_file, "--restart")
    succeeds("train", run.job_file, "--restart", "--model", tmp_path / "moved/final", "--stop-at-step", 1)
    weights = "adapter_model.safetensors"
    assert contents(run.starting_model)[weights] == contents(tmp_path / "moved/final")[weights]
    assert job.model.name == str(sft.final)


def test_a_damaged_copy_is_refused(sft, pairs, tmp_path):
    run = launch(tiny_job(sft.final, pairs, tmp_path / "dpo", **DPO))
    file = run.starting_model / "adapter_model.safetensors"
    save_file({name: 2 * values for name, values in load_file(file).items()}, file)
    for words in (["eval", run.path], ["train", run.job_file]):
        assert f"{file} has changed" in refusal(*words)


def test_a_finished_run_is_not_rewritten_and_its_sets_are_sorted(sft):
    before = {file: file.stat().st_mtime_ns for file in sft.final.iterdir()}
    succeeds("train", sft.job_file)
    assert {file: file.stat().st_mtime_ns for file in sft.final.iterdir()} == before
    targets = json.loads((sft.final / "adapter_config.json").read_text())["target_modules"]
    assert targets == sorted(targets) != []
    succeeds("train", sft.job_file, "export.merge=true")
    assert (sft.final / "model.safetensors").exists()


@pytest.mark.parametrize("replaced", ["reference", slow("teacher"), slow("start")])
def test_eval_refuses_a_replaced_second_model(tiny_llama, pairs, chats, tmp_path, replaced):
    other = make_model(tmp_path / "other", seed=1)
    objective = {"reference": {"name": "dpo", "reference": str(other)}, "start": "dpo"}.get(
        replaced, {"name": "distill", "teacher": str(other)}
    )
    keys = DPO | {"objective": objective, "lora": False, "train__max_steps": 1}
    model, data = other if replaced == "start" else tiny_llama, chats if replaced == "teacher" else pairs
    run = launch(tiny_job(model, data, tmp_path / "run", **keys))
    succeeds("eval", run.path)
    make_model(other, seed=2)
    assert "model.safetensors has changed" in refusal("eval", run.path)
    shutil.rmtree(run.checkpoints)
    assert "model.safetensors has changed" in refusal("eval", run.path)
    succeeds("predict", run.path, "the cat", "--max-new-tokens", 2)


def test_eval_refuses_a_hold_out_from_other_rows(tiny_llama, tmp_path):
    data = write_chats(tmp_path / "chats.jsonl", rows=11)
    run = launch(tiny_job(tiny_llama, data, tmp_path / "run", train__max_steps=1, data__eval_size=3))
    write_chats(data, rows=12)
    assert "or pass --data FILE" in refusal("eval", run.path)
    succeeds("eval", run.path, "--data", data)


def test_an_edited_template_is_not_exported_or_scored_with(tiny_llama, chats, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{{ '' }}" + CHAT_TEMPLATE)
    run = launch(
        tiny_job(tiny_llama, chats, tmp_path / "run", train__max_steps=1, model__chat_template=str(template))
    )
    template.write_text("the " + CHAT_TEMPLATE)
    for words in (["export", run.path, "--checkpoint", 1], ["eval", run.path, "--data", chats]):
        assert "model.chat_template has changed" in refusal(*words)
    assert "final/ is used instead" in succeeds("export", run.path, "--merge", "--out", tmp_path / "merged")
    assert (tmp_path / "merged/chat_template.jinja").read_text() == "{{ '' }}" + CHAT_TEMPLATE


def test_columns_may_be_renamed_while_the_examples_stay(tiny_llama, tmp_path):
    rows = [{"a": f"the cat {number}", "b": "a dog", "c": "the bird"} for number in range(10)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    job = tiny_job(tiny_llama, data, tmp_path / "run", data__columns={"prompt": "a", "response": "b"})
    run = launch(job, stop_at=1)
    assert "other examples" in refusal("train", run.job_file, "data.columns.response=c")
    write_rows(data, [{"a": row["a"], "c": row["b"]} for row in rows])
    assert (
        "Resuming" in succeeds("train", run.job_file, "data.columns.response=c") + run.rank_log(0).read_text()
    )


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
from .scale import SCALE

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.variance_epsilon = SCALE
"""


def test_remote_code_identifies_the_model_for_the_cache_and_for_a_resume(pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    base = make_model(tmp_path / "own")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((base / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (base / "config.json").write_text(json.dumps(config))
    (base / "own.py").write_text(REMOTE_CODE)
    for name, scale in (("first", 1e-6), ("second", 0.01)):
        (base / "scale.py").write_text(f"SCALE = {scale}\n")
        job = tiny_job(base, pairs, tmp_path / name, model__trust_remote_code=True, **DPO)
        assert curve(launch(job, stop_at=1)) == [pytest.approx(0.693147, abs=1e-5)]
    assert "scale.py has changed" in failure(job.updated({"output": str(tmp_path / "first")}))


def test_the_modules_that_an_objective_imports_are_identified(tmp_path, monkeypatch):
    files = {
        "losses/__init__.py": "",
        "losses/main.py": "import json, torch\nfrom . import terms\n\ndef loss(group):\n    import late_helper\n",
        "losses/terms.py": "from .deep.weights import W\n",
        "losses/deep/weights.py": "W = 1\n",
        "losses/unused.py": "",
        "late_helper.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    before = code_checksums("losses.main:loss")
    assert set(before[1]) == {"losses", "losses.terms", "losses.deep.weights", "late_helper"}
    (tmp_path / "losses/deep/weights.py").write_text("W = 1  # A comment.\n")
    assert code_checksums("losses.main:loss") == before


def test_a_resume_refuses_an_edited_module_that_the_objective_imports(
    tiny_llama, chats, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("weights_of_mine.py").write_text("W = 1.0\n")
    Path("loss.py").write_text(
        "from weights_of_mine import W\n\ndef loss(log_probs):\n    return -W * sum(x.sum() for x in log_probs)\n"
    )
    words = ["train", "--model", tiny_llama, "--data", chats, "output=run", "objective=loss.py:loss"]
    succeeds(*words, "train.max_steps=2", "--stop-at-step", 1)
    Path("weights_of_mine.py").write_text("W = 2.25\n")
    assert "imported module weights_of_mine has changed" in refusal(*words, "train.max_steps=2")


@pytest.mark.parametrize("role", ["model", "teacher", "reference"])
def test_a_folder_without_a_head_is_refused(tiny_llama, chats, pairs, tmp_path, role):
    headless = make_model(tmp_path / "headless", tie_word_embeddings=False)
    weights = load_file(headless / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, headless / "model.safetensors", {"format": "pt"})
    objective = (
        {"name": {"teacher": "distill", "reference": "dpo"}[role], role: str(headless)}
        if role != "model"
        else "sft"
    )
    model, data = headless if role == "model" else tiny_llama, pairs if role == "reference" else chats
    assert "have no lm_head.weight" in failure(tiny_job(model, data, tmp_path / "run", objective=objective))


def test_a_hook_may_be_edited_unless_it_picks_the_best_step(tiny_llama, chats, tmp_path):
    code = "def score(predictions, references):\n    return {'mine': 1.0}\n"
    (file := tmp_path / "hooks.py").write_text(code)
    keys = {
        "eval__hooks": [f"{file}:score"],
        "eval__max_new_tokens": 1,
        "eval__every": 1,
        "data__eval_size": 2,
    }
    jobs = [
        tiny_job(tiny_llama, chats, tmp_path / best, eval__best=best, **keys) for best in ("loss", "mine")
    ]
    for job in jobs:
        launch(job, stop_at=1)
    file.write_text(code.replace("1.0", "20.0"))
    launch(jobs[0])
    assert "The hook hooks.py:score has changed" in failure(jobs[1])
