"""New tokens, new templates and adapters that go on."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardrun.trainer.model.skeleton import build_skeleton
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.util.errors import UserError
from support.combinations import slow
from support.runs import assert_same_curve, curve, final_weights, launch, tiny_job
from support.tiny import make_model, make_tokenizer, write_rows


def answer(model, tokenizer, question):
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_tensors="pt",
        return_dict=True,
    )
    generated = model.generate(input_ids=inputs["input_ids"], max_new_tokens=12, do_sample=False)
    return tokenizer.decode(generated[0, inputs["input_ids"].shape[1] :])


@pytest.fixture(scope="module")
def one_chat(tmp_path_factory):
    messages = [{"role": "user", "content": "name"}, {"role": "assistant", "content": "<new> cat"}]
    return write_rows(tmp_path_factory.mktemp("chat") / "chat.jsonl", [{"messages": messages}] * 2)


@pytest.mark.parametrize("tied", [slow(False), True])
def test_added_and_template_tokens_train_under_lora_and_the_export_stops(one_chat, tmp_path, tied):
    tokenizer = make_tokenizer(None, special_tokens=["<|im_end|>"])  # There, but never trained.
    base = make_model(tmp_path / "base", tokenizer=tokenizer, tie_word_embeddings=tied)
    keys = {"model__add_tokens": ["<new>"], "train__max_steps": 40, "train__learning_rate": 0.02}
    run = launch(tiny_job(base, one_chat, tmp_path / "run", **keys))
    tokenizer, model = (
        AutoTokenizer.from_pretrained(run.final),
        AutoPeftModelForCausalLM.from_pretrained(run.final),
    )
    assert answer(model, tokenizer, "name").startswith("<new> cat<|im_end|>")
    end, cat = tokenizer.convert_tokens_to_ids("<|im_end|>"), tokenizer.encode(" cat")[-1]
    assert end in json.loads((run.final / "generation_config.json").read_text())["eos_token_id"]
    before, after = (
        AutoModelForCausalLM.from_pretrained(base).lm_head.weight,
        model.get_output_embeddings().weight,
    )
    assert not torch.equal(before[end], after[end])
    assert torch.equal(before[cat], after[cat])

    merged = launch(tiny_job(base, one_chat, tmp_path / "run", export__merge=True, **keys)).final
    assert answer(AutoModelForCausalLM.from_pretrained(merged), tokenizer, "name") == "<new> cat<|im_end|>"

    keys["train__max_steps"] = 3
    alone = launch(tiny_job(base, one_chat, tmp_path / "alone", **keys))
    for backend in ("zero3", "fsdp"):
        assert_same_curve(launch(tiny_job(base, one_chat, tmp_path / backend, **keys), backend, 2), alone)


def test_an_embedding_matrix_larger_than_the_tokenizer_is_never_shrunk(one_chat, tmp_path):
    base = make_model(tmp_path / "base", vocab_size=600)
    run = launch(tiny_job(base, one_chat, tmp_path / "run", lora=False, model__add_tokens=["<new>"]))
    assert len(final_weights(run)["model.embed_tokens.weight"]) == 600


def test_gradients_reach_the_adapters_through_checkpointing(tiny_llama, chats, tmp_path):
    plain = launch(tiny_job(tiny_llama, chats, tmp_path / "plain"))
    run = launch(tiny_job(tiny_llama, chats, tmp_path / "run", execution__gradient_checkpointing=True))
    assert run.read_plan().checkpointed_layers == 2
    assert_same_curve(run, plain, 1e-5)
    assert all(values.any() for values in final_weights(run).values())


@pytest.mark.parametrize(("backend", "ranks"), [("single", 1), slow("zero3", 2)])
def test_an_adapters_folder_continues_that_adapter(tiny_llama, chats, tmp_path, backend, ranks):
    keys = {"data__eval": str(chats), "train__max_steps": 4}
    lora = {"r": 4, "targets": ["q_proj", "up_proj"], "modules_to_save": ["lm_head"]}
    first = launch(tiny_job(tiny_llama, chats, tmp_path / "first", lora=lora, **keys))
    second = launch(tiny_job(first.final, chats, tmp_path / "second", **keys), backend, ranks)
    scores = [event["loss"] for event in second.events("eval")]
    assert scores[0] == pytest.approx(first.events("eval")[-1]["loss"], rel=1e-5)
    assert scores[-1] < scores[0]
    config = json.loads((second.final / "adapter_config.json").read_text())
    assert (config["r"], config["base_model_name_or_path"]) == (4, str(tiny_llama))


def test_an_adapter_on_the_head_runs_padded_and_trains(tiny_llama, chats, tmp_path):
    run = launch(tiny_job(tiny_llama, chats, tmp_path / "run", lora__targets=["lm_head"]))
    assert run.read_plan().fast_path is False
    assert min(curve(run, "grad_norm")) > 0


def test_a_mistyped_target_is_refused_with_the_models_own_names(tiny_llama, chats, tmp_path):
    spec = model_spec(tiny_job(tiny_llama, chats, tmp_path / "run", lora__targets=["q_proj", "vproj"]))
    with pytest.raises(UserError, match=r"lora\.targets.*'vproj'.*v_proj"):
        build_skeleton(spec)
