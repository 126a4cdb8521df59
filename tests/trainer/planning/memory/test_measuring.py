import copy

import pytest
import torch
import transformers

from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.model.skeleton import layers_of
from shardrun.trainer.planning.memory.measuring import measure_model, measure_modules
from shardrun.trainer.planning.memory.shape import MicroBatchShape
from shardrun.trainer.resolving.spec import model_spec
from support.models.workloads import shape_of
from support.tiny import make_model

CLASSES = {
    "llama": "CausalLM",
    "gpt2": "CausalLM",
    "mixtral": "CausalLM",
    "bert": "SequenceClassification",
    "t5": "Seq2SeqLM",
}


def build(tmp_path, architecture, **options):
    folder = make_model(tmp_path, architecture, weights=False)
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    return (
        getattr(transformers, f"AutoModelFor{CLASSES[architecture]}").from_config(config, **options).train()
    )


def measured(model):
    skeleton = copy.deepcopy(model).to("meta")
    return measure_modules(skeleton, layers_of(skeleton), [])


def really_saved_by_layers(model, **inputs):
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved, inside = {}, []
    for layer in layers_of(model):
        layer.register_forward_pre_hook(lambda *_: inside.append(True))
        layer.register_forward_hook(lambda *_: inside.clear())

    def note(tensor):
        storage = tensor.untyped_storage()
        if inside and storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**inputs)
    return sum(storage.nbytes() for storage in saved.values())


@pytest.mark.parametrize(
    ("architecture", "attention"),
    [
        ("llama", "sdpa"),
        ("llama", "eager"),
        ("gpt2", "sdpa"),
        ("mixtral", "sdpa"),
        ("bert", "eager"),
        ("t5", "eager"),
    ],
)
def test_the_trace_predicts_what_a_real_longer_pass_saves(tmp_path, architecture, attention):
    model = build(tmp_path, architecture, attn_implementation=attention)
    inputs = {"input_ids": torch.randint(5, 100, (1, 200))}
    if architecture == "t5":
        inputs["decoder_input_ids"] = torch.randint(5, 100, (1, 50))
    shape = measured(model if architecture == "t5" else build(tmp_path, architecture))
    load = MicroBatchShape(200, 200, 50 * (architecture == "t5"))
    predicted = sum(cost.at(load) for cost in shape.activations["fp32", attention == "sdpa"].saved)
    assert shape.trace_failure is None
    assert predicted == pytest.approx(really_saved_by_layers(model, **inputs), rel=0.03)


def test_counts_of_llama_8b_are_the_published_ones():
    assert shape_of("8b", False).weights.trainable == 8_030_261_248
    adapted = shape_of("8b", True).weights
    in_and_out = 2 * (4096 + 4096) + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    assert adapted.trainable == 32 * 16 * in_and_out
    assert adapted.frozen == 8_030_261_248
    assert adapted.quantizable == 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)


def test_a_token_meets_only_its_own_experts(tmp_path):
    shape = measured(build(tmp_path, "mixtral"))
    two_unused_experts = 2 * 3 * 32 * 64
    assert shape.active_parameters == sum(layer.trainable - two_unused_experts for layer in shape.layers)


def test_a_model_that_cannot_be_traced_is_estimated_and_says_so(tmp_path):
    def refuse(*_):
        raise RuntimeError("needs a GPU")

    model = build(tmp_path, "llama")
    traced = measured(model).activations["fp32", True].saved[0].per_token
    model.model.layers[0].mlp.register_forward_pre_hook(refuse)
    shape = measured(model)
    assert shape.trace_failure == "RuntimeError: needs a GPU"
    assert traced / 2 < shape.activations["fp32", True].saved[0].per_token < traced * 2


def test_measuring_draws_no_random_numbers():
    config = transformers.BertConfig(
        hidden_size=32, num_attention_heads=4, num_hidden_layers=1, vocab_size=64
    )
    model = transformers.BertForSequenceClassification(config)
    before = torch.get_rng_state()
    assert measured(model).attention_dropout
    assert torch.equal(torch.get_rng_state(), before)


def test_a_hybrid_measures_the_same_wherever_its_tensors_happen_to_lie(family):
    spec = model_spec(load_job(None, [], model=str(family("qwen3_5")), data="unread.jsonl"))
    first, *others = (measure_model(spec).activations for _ in range(4))
    assert all(other == first for other in others)
