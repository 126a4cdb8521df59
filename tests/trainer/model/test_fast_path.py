"""The flat path against each model's own forward pass."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AutoModelForCausalLM

from shardrun.trainer.config.plan import Layout
from shardrun.trainer.data.examples import IGNORED, Example
from shardrun.trainer.fit.local import plan_for_rank
from shardrun.trainer.loading import load_backend
from shardrun.trainer.model import attention, head
from shardrun.trainer.model.kernels import fuse
from shardrun.trainer.model.packing import Family, Packing
from shardrun.trainer.ranks import Ranks
from shardrun.trainer.tasks import load_task
from support.runs import tiny_job
from support.tiny import make_model

WINDOW = {"sliding_window": 7}
FLAT = {
    "llama": {},
    "qwen2": {**WINDOW, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {},
    "mistral": WINDOW,
    "gemma2": {**WINDOW, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mixtral": {},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.5},
    "phi": {},
}
PADDED = {
    "bloom": {},
    "mamba": {},
    "gpt_oss": WINDOW,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, chats):
    @cache
    def load(architecture, kernel="auto"):
        folder = make_model(
            tmp_path_factory.mktemp(architecture), architecture, **(FLAT | PADDED)[architecture]
        )
        keys = {"lora": False, "execution__share_prefix": True, "execution__attention": kernel}
        task = load_task(tiny_job(folder, chats, folder / "run", **keys))
        backend, plan = load_backend(
            task, plan_for_rank(task, Layout(backend="single"), None), Ranks(), longest=200
        )
        return task, backend, plan, AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")

    return load


def compare(task, backend, own, examples):
    """Returns how many tokens were computed."""
    own.zero_grad()
    backend.discard_gradients()
    expected = torch.stack([
        cross_entropy(own(torch.tensor(e.input_ids)[None]).logits[0, :-1], torch.tensor(e.labels[1:]), reduction="sum")
        for e in examples
    ])  # fmt: skip
    labels = sum(task.label_count(e) for e in examples)
    (expected.sum() / labels).backward()
    batch = task.collate(examples)
    losses = backend.accumulate(task.loss, batch.inputs, 1 / labels, last=True)
    torch.testing.assert_close(losses.cpu(), expected.detach(), rtol=1e-5, atol=1e-5)
    for name, parameter in backend.model.named_parameters():
        torch.testing.assert_close(
            parameter.grad.cpu(), own.get_parameter(name).grad, rtol=1e-5, atol=1e-5, msg=name
        )
    return batch.computed_tokens


def examples_of(shapes):
    """Each shape is (which prefix, its length, the tail's seed, its length, the first label)."""
    examples = []
    for prefix_seed, prefix, tail_seed, tail, first_label in shapes:
        draw = [
            np.random.RandomState(seed).randint(400, size=n)
            for seed, n in [(prefix_seed, prefix), (tail_seed, tail)]
        ]
        ids = np.concatenate(draw)
        examples.append(
            Example(ids, np.where(np.arange(len(ids)) < min(first_label, len(ids) - 1), IGNORED, ids))
        )
    return examples


MIXED = [
    (0, 40, 10, 5, 42),
    (0, 40, 11, 9, 44),
    (0, 40, 12, 30, 50),
    (1, 9, 13, 90, 20),
    (1, 9, 14, 3, 0),
    (2, 0, 15, 2, 0),
]


@pytest.mark.parametrize("architecture", [*FLAT, *PADDED])
def test_loss_and_gradients_are_the_models_own(loaded, architecture):
    task, backend, plan, own = loaded(architecture)
    assert plan.fast_path == (architecture in FLAT), plan.reasons["fast_path"]
    computed = compare(task, backend, own, examples_of(MIXED))
    if architecture in FLAT:
        assert computed == (40 + 4 + 8 + 29) + (9 + 89 + 2) + 1
    else:
        assert "padded" in plan.reasons["fast_path"]


shape = st.tuples(
    st.integers(0, 1), st.sampled_from([0, 8, 30]), st.integers(5, 7), st.integers(2, 20), st.integers(0, 40)
)


@pytest.mark.parametrize(
    ("architecture", "kernel"), [("llama", "sdpa"), ("mistral", "sdpa"), ("llama", "eager")]
)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(shapes=st.lists(shape, min_size=1, max_size=6))
@example(shapes=[(0, 0, 5, 12, 3), (0, 0, 6, 12, 3)]).via("no common prefix")
@example(shapes=[(0, 30, 5, 6, 32)] * 3).via("identical examples")
@example(shapes=[(0, 30, 5, 6, 0), (0, 30, 6, 4, 10)]).via("a labelled prefix")
def test_sharing_a_prefix_changes_nothing(loaded, architecture, kernel, shapes):
    task, backend, _, own = loaded(architecture, kernel)
    compare(task, backend, own, examples_of(shapes))


def test_more_threads_than_key_heads_change_nothing(loaded):
    task, backend, _, own = loaded("mistral")
    threads = torch.get_num_threads()
    torch.set_num_threads(own.config.num_key_value_heads + 1)
    try:
        compare(task, backend, own, examples_of(MIXED))
    finally:
        torch.set_num_threads(threads)


def test_the_head_gives_one_result_in_many_chunks(loaded, monkeypatch):
    monkeypatch.setattr(head, "loss_chunk_labels", lambda *_: 7)
    for architecture in ("gemma2", "phi"):
        task, backend, _, own = loaded(architecture)
        compare(task, backend, own, examples_of(MIXED))


def test_the_check_catches_a_logit_rule_that_it_does_not_know(chats, tmp_path, monkeypatch):
    monkeypatch.setattr(head.LogitRule, "of", lambda config: head.LogitRule())
    task = load_task(tiny_job(make_model(tmp_path, "granite", logits_scaling=1.5), chats, tmp_path / "run"))
    _, plan = load_backend(task, plan_for_rank(task, Layout(backend="single"), None), Ranks(), longest=200)
    assert plan.fast_path is False
    assert "other losses" in plan.reasons["fast_path"]


def flash_by_hand(q, k, v, query_ends, key_ends, longest_query, longest_key, options):
    """What the flash kernels document: each sequence alone, its mask aligned at the last key."""
    assert (longest_query, longest_key) == (query_ends.diff().max(), key_ends.diff().max())
    results = []
    for parts in zip(
        q.split(query_ends.diff().tolist()), *(t.split(key_ends.diff().tolist()) for t in (k, v)), strict=True
    ):
        distance = torch.arange(len(parts[1]))[-len(parts[0]) :, None] - torch.arange(len(parts[1]))
        mask = (distance >= 0) & (distance < (options.window or 10**6))
        heads_first = (part.transpose(0, 1) for part in parts)
        results.append(
            scaled_dot_product_attention(*heads_first, mask, scale=options.scale, enable_gqa=True).transpose(
                0, 1
            )
        )
    return torch.cat(results)


def attention_case(device, dtype, window):
    packing = Packing([Family(20, (3, 5, 30)), Family(0, (6,)), Family(9, (80, 1))], "sdpa")
    packing.device = torch.device(device)
    tensors = [torch.randn(154, heads, 64, device=device, dtype=dtype) for heads in (4, 2, 2)]
    return packing, *tensors, attention.Options(0.1, 0.0, window, None)


@pytest.mark.parametrize("window", [None, 7])
def test_the_layout_for_flash_kernels_means_the_same_as_the_piecewise_one(window):
    case = attention_case("cpu", torch.float32, window)
    torch.testing.assert_close(attention.in_one_call(flash_by_hand, *case), attention._piecewise(*case))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 7])
def test_the_flash_kernel_on_a_gpu(window):
    case = attention_case("cuda", torch.bfloat16, window)
    kernel = attention.varlen_kernel(case[-1], attention._flash_attn_works())
    torch.testing.assert_close(
        attention.in_one_call(kernel, *case), attention._piecewise(*case), atol=0.03, rtol=0.03
    )


def test_torchs_flash_kernel_is_not_asked_for_what_it_lacks():
    plain = attention.Options(1.0, 0.0, None, None)
    assert attention.varlen_kernel(plain, flash_attn_works=False)
    for options in (plain._replace(dropout=0.1), plain._replace(softcap=50.0)):
        assert attention.varlen_kernel(options, flash_attn_works=False) is None
        assert attention.varlen_kernel(options, flash_attn_works=True)


@pytest.mark.parametrize(("architecture", "swapped"), [("llama", 7), ("gemma2", 0), ("gpt2", 0)])
def test_only_modules_with_the_usual_formula_get_fused_kernels(tmp_path, architecture, swapped):
    model, ids = (
        AutoModelForCausalLM.from_pretrained(make_model(tmp_path, architecture)),
        torch.arange(9)[None],
    )
    before, names = model(ids).logits, list(model.state_dict())
    norm = lambda x, weight, epsilon: torch.rms_norm(x, weight.shape, weight, epsilon)  # noqa: E731
    assert fuse(model, norm, lambda gate, up: torch.nn.functional.silu(gate) * up) == swapped
    assert list(model.state_dict()) == names
    torch.testing.assert_close(model(ids).logits, before)
