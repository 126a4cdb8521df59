"""LoRA's variants and patterns, and `model.freeze`, against PEFT and Transformers used plainly."""

import json
from functools import cache

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from shardrun.trainer.model.loading.host import load_on_host
from shardrun.trainer.model.skeleton import build_skeleton
from shardrun.trainer.planning.memory.measuring import measure_model
from shardrun.trainer.planning.memory.shape import MicroBatchShape
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.util.errors import UserError
from support.combinations import slow
from support.commands import refusal, succeeds
from support.oracles.reference import plain_training
from support.runs import assert_same_weights, curve, final_weights, launch, tiny_job
from support.tiny import make_model

STEPS = 3
PLAIN = {
    "train__max_steps": STEPS, "train__schedule": "constant", "train__warmup_steps": 0, "data__shuffle": False,
    "train__optimizer": "sgd", "train__learning_rate": 0.5,
}  # fmt: skip
REGULAR = r".*\.1\.(self_attn\.[qv]|mlp\.down)_proj"
# The job's keys, and PEFT's for the same adapter.
CASES = {
    "rslora": (
        {"lora__variant": "rslora", "lora__targets": REGULAR},
        {"use_rslora": True, "target_modules": REGULAR},
    ),
    "dora": ({"lora__variant": "dora"}, {"use_dora": True, "target_modules": "all-linear"}),
    "freeze": (
        {"lora": False, "model__freeze": ["embed_tokens", "layers.0", "*norm", "!layers.0.mlp.up*"]},
        None,
    ),
}
CASES["qdora"] = (CASES["dora"][0] | {"model__quantization": "4bit"}, CASES["dora"][1])


def with_peft(job, options, **loading):
    """PEFT's own adapter, with the random matrices that the job starts from."""
    model = AutoModelForCausalLM.from_pretrained(job.model.name, attn_implementation="eager", **loading)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, **options))
    seeded = load_on_host(model_spec(job)).model.state_dict()
    model.load_state_dict({name: value for name, value in seeded.items() if "lora_A" in name}, strict=False)
    return model


@pytest.fixture(scope="module")
def expected(tiny_llama, chats, tmp_path_factory):
    @cache
    def train(case):
        keys, options = CASES[case]
        job = tiny_job(tiny_llama, chats, tmp_path_factory.mktemp(case), **PLAIN, **keys)
        bits = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        if options:
            loading = {"quantization_config": bits, "device_map": {"": "cpu"}} if case == "qdora" else {}
            model = with_peft(job, options, **loading)
        else:
            model = AutoModelForCausalLM.from_pretrained(tiny_llama, attn_implementation="eager")
            for name, value in model.named_parameters():
                frozen = any(part in name for part in ("embed", ".0.", "norm"))
                value.requires_grad = not frozen or ".0.mlp.up_proj" in name
        return *plain_training(job, STEPS, model=model)[:2], model

    return train


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        *((case, backend) for case in ("rslora", "dora", "freeze") for backend in ("single", "fsdp")),
        slow("dora", "zero3"), ("freeze", "zero3"), ("qdora", "fsdp"),
    ],
)  # fmt: skip
def test_a_setting_trains_as_the_libraries_do(tiny_llama, chats, expected, tmp_path, case, backend):
    job = tiny_job(
        tiny_llama, chats, tmp_path / "run", execution__micro_batch_tokens=128, **PLAIN, **CASES[case][0]
    )
    run = launch(job, backend, 1 if backend == "single" else 2)
    losses, norms, model = expected(case)
    assert curve(run) == pytest.approx(losses, rel=1e-4)
    assert curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert run.read_plan().parameters.trainable == sum(
        p.numel() for p in model.parameters() if p.requires_grad
    )
    if case == "freeze":
        assert_same_weights(final_weights(run), model.state_dict())
    elif backend == "single":
        ids = torch.tensor([[5, 6, 7, 8]])
        succeeds("export", run.path, "--merge", "--out", tmp_path / "merged")
        for exported in (
            AutoPeftModelForCausalLM.from_pretrained(run.final),
            AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        ):
            torch.testing.assert_close(exported(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


def test_dora_with_dropout_and_biases_is_pefts(chats, tmp_path):
    base = make_model(tmp_path / "base", attention_bias=True)
    job = tiny_job(base, chats, tmp_path / "run", lora__variant="dora", lora__dropout=0.3)
    theirs = with_peft(job, CASES["dora"][1] | {"lora_dropout": 0.3})
    for name, value in theirs.named_parameters():
        if "lora_" in name or "bias" in name:
            value.data += torch.randn_like(value) / 10
    ours = load_on_host(model_spec(job)).model
    ours.load_state_dict(theirs.state_dict())
    logits = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        logits.append(model.train()(torch.tensor([[5, 6, 7, 8]])).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_the_memory_model_sees_dora_and_frozen_layers(tiny_llama, chats, tmp_path):
    def saved(**keys):
        shape = measure_model(model_spec(tiny_job(tiny_llama, chats, tmp_path, **keys)))
        assert shape.trace_failure is None
        return [cost.at(MicroBatchShape(1000, 100)) for cost in shape.activations["fp32", True].saved]

    # DoRA keeps each adapted layer's output, in fp32.
    config = json.loads((tiny_llama / "config.json").read_text())
    more = saved(lora__variant="dora", lora__targets="up_proj")[1] - saved(lora__targets="up_proj")[1]
    assert more == pytest.approx(1000 * 4 * config["intermediate_size"], rel=0.05)
    first, second = saved(lora=False, model__freeze=["embed_tokens", "layers.0"])
    assert (first, second) == (0, pytest.approx(saved(lora=False)[1], rel=0.1))


def test_patterns_and_rslora_reach_the_experts_of_one_layer(chats, tmp_path):
    base = make_model(tmp_path / "base", "mixtral", weights=False)
    job = tiny_job(base, chats, tmp_path / "run", lora__targets="layers.1.*_proj", lora__variant="rslora")
    adapted = {name: m for name, m in build_skeleton(model_spec(job)).named_modules() if hasattr(m, "lora_A")}
    assert all(".layers.1." in name for name in adapted)
    assert sum("experts" in name for name in adapted) == 2
    assert [module.scaling["default"] for module in adapted.values()] == pytest.approx([32 / 16**0.5] * 6)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["model.freeze=[norm]"], "Set lora=false"),
        (["lora=false", "model.freeze=[layer.0]"], "'layer.0' matches no parameter"),
        (["lora=false", "model.freeze=['*']"], "nothing to train"),
        (["lora=false", "model.freeze=['!norm']"], "freezes nothing"),
        (["lora=false", "model.freeze=[embed_tokens]", "model.add_tokens=[<new>]"], "must train"),
        (["lora.targets='(q|v)_proj'"], "must match all of that"),
        (["lora.targets='(q_proj'"], "not a regular expression"),
        (["train.min_learning_rate=1"], "above the peak"),
        (["eval.patience=2", "data.eval_size=0"], "eval.patience needs rows"),
        (["early_stopping_patience=2"], "Did you mean eval.patience?"),
        (["lora.use_dora=true"], "Did you mean lora.variant?"),
        (["train.lr_scheduler_type=wsd"], "Did you mean train.schedule?"),
    ],
)
def test_what_cannot_work_is_refused(tiny_llama, chats, words, cause):
    assert cause in refusal("plan", "--model", tiny_llama, "--data", chats, "--hardware", "t4", *words)


def test_a_new_head_cannot_be_frozen(tiny_llama, chats, tmp_path):
    keys = {"task": "text-classification", "model__freeze": ["*", "!layers.1"]}
    with pytest.raises(UserError, match=r"Add '!score\.weight'"):
        load_on_host(model_spec(tiny_job(tiny_llama, chats, tmp_path, **keys)))


def test_the_plan_says_that_dora_is_served_merged(tiny_llama, chats):
    assert "DoRA's magnitudes" in succeeds(
        "plan", "--model", tiny_llama, "--data", chats, "lora.variant=dora"
    )
