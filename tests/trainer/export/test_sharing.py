"""What leaves the run folder: the overrides and the lineage, and nothing private."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from shardrun import launcher
from shardrun.trainer.config.job_file import load_job
from support.combinations import slow
from support.commands import contents, succeeds
from support.preferences import token_rows
from support.runs import curve, launch, tiny_job
from support.tiny import write_rows

ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 8.0, "rope_theta": 10.0}}
SLURM = {"setup": ["export WANDB_API_KEY=hunter2"], "sbatch": {"mail-user": "someone@example.org"}}


@pytest.fixture(scope="module")
def sft(tiny_llama, chats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    (folder / "hooks.py").write_text(
        "def one(predictions, references, **options):\n    return {'one': 1.0}\n"
    )
    hook = {"name": f"{folder}/hooks.py:one", "token": "hunter2", "weight": 2}
    keys = {"model__config": ROPE, "slurm": SLURM, "data__eval": str(chats), "eval__hooks": [hook]}
    return launch(
        tiny_job(
            tiny_llama,
            chats,
            folder / "sft",
            train__max_steps=6,
            eval__max_new_tokens=1,
            eval__every=6,
            **keys,
        )
    )


def by_its_card(folder):
    code, names = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], {}
    exec(code.replace("path/to/this/folder", str(folder)), names)
    return names["model"]


def test_no_secret_and_no_local_path_is_exported(sft, tmp_path, tmp_path_factory):
    succeeds("export", sft.path, "--merge", "--out", tmp_path / "merged")
    for folder in (sft.final, tmp_path / "merged"):
        for name, text in contents(folder).items():
            assert not re.search(b"hunter2|someone@", text), name
            # PEFT finds a local base model by this path. A push takes it out.
            assert name == "adapter_config.json" or bytes(tmp_path_factory.getbasetemp()) not in text, name
    job = load_job(sft.final / "training_config.json")
    assert (job.train.max_steps, job.eval.hooks[0].weight, job.slurm.setup) == (6, 2, [])


def test_the_cards_code_loads_the_model_that_was_trained(sft, tmp_path):
    succeeds("export", sft.path, "--merge", "--out", tmp_path / "merged")
    tokens, merged = torch.arange(20, 90)[None], AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.config.rope_parameters["factor"] == 8
    torch.testing.assert_close(by_its_card(sft.final)(tokens).logits, merged(tokens).logits)


@pytest.mark.parametrize("model_type", ["gemma3", slow("qwen3_5")])
def test_the_cards_code_loads_a_multimodal_adapter_with_nested_overrides(family, chats, tmp_path, model_type):
    keys = {"model__config": {"text_config": {"rms_norm_eps": 0.1}}, "train__max_steps": 1}
    added = [f"<{number}>" for number in range(60)]  # More than the embeddings have spare rows for.
    run = launch(tiny_job(family(model_type), chats, tmp_path / "run", model__add_tokens=added, **keys))
    adapted, merged = by_its_card(run.final).float(), by_its_card(launcher.export(run.path, merge=True))
    assert adapted.config.text_config.rms_norm_eps == 0.1
    tokens = torch.arange(450, 520)[None]
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, rtol=0, atol=0.02)


def test_an_adapter_brings_its_overrides_to_the_next_run_and_passes_them_on(sft, chats, tmp_path):
    keys = {"train__max_steps": 1, "data__eval": str(chats)}
    run = launch(tiny_job(sft.final, chats, tmp_path / "next", **keys))
    assert run.evaluations()[0]["loss"] == pytest.approx(sft.evaluations()[6]["loss"], rel=1e-6)
    assert json.loads((run.final / "training_config.json").read_text())["model"]["config"] == ROPE
    alone = launcher.evaluate(run.final, data=chats)["loss"]
    assert alone == pytest.approx(run.evaluations()[1]["loss"], rel=1e-6)


def test_an_adapter_brings_its_overrides_as_a_reference_too(sft, tmp_path):
    pairs, objective = write_rows(tmp_path / "pairs.jsonl", token_rows()), {"name": "dpo", "beta": 10}
    objective |= {"reference": str(sft.final)}
    run = launch(
        tiny_job(sft.final, pairs, tmp_path / "dpo", objective=objective, model__config=ROPE), stop_at=1
    )
    assert curve(run) == [pytest.approx(0.693147, abs=1e-4)]


@pytest.mark.parametrize("through", ["adapter", slow("merged"), slow("fresh")])
def test_the_card_has_the_whole_chain(sft, chats, tmp_path, through):
    pairs, start = write_rows(tmp_path / "pairs.jsonl", token_rows()), sft.final
    if through == "merged":
        start = launcher.export(sft.path, merge=True, out=tmp_path / "merged")
    keys = {"objective": "dpo", "train__max_steps": 2, "lora__fresh": through == "fresh"}
    dpo = launch(tiny_job(start, pairs, tmp_path / "dpo", **keys))
    last = launch(tiny_job(dpo.final, chats, tmp_path / "last", train__max_steps=1))
    last.checkpoints.rename(tmp_path / "gone")
    for folder in (last.final, launcher.export(last.path, merge=True)):
        runs = json.loads((folder / "lineage.json").read_text())["runs"]
        found = [(run["name"], run["objective"], run["data"], run["steps"]) for run in runs]
        assert found == [("sft", "sft", ["chats.jsonl"], 6), ("dpo", "dpo", ["pairs.jsonl"], 2)]
        assert re.search(r"`sft`.*`chats.jsonl` \| 6 \|\n\| `dpo`", (folder / "README.md").read_text())
