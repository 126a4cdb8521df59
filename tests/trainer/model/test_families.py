"""Each of today's families against its published class, and the manual's table of them."""

from pathlib import Path

import pytest
import torch

from shardrun import launcher
from shardrun.trainer.model.forward.chunked import ChunkedForward
from shardrun.trainer.model.forward.packed import PackedForward
from shardrun.trainer.model.forward.separate_states import SeparateStates
from shardrun.trainer.model.skeleton import build_skeleton
from shardrun.trainer.resolving.spec import model_spec
from shardrun.trainer.util.errors import UserError
from support import loading
from support.combinations import slow
from support.models.families import FAMILIES, load_published, make_family
from support.oracles.examples import MIXED, compare, examples_of
from support.runs import tiny_job

MANUAL = Path(__file__).parents[3] / "docs/models.md"
# A multimodal model, a MoE model, a hybrid, and one that is both.
QUICK = ("gemma3", "qwen3_moe", "lfm2", "qwen3_5_moe")
FULL = {"lora": False, "execution__share_prefix": True}


def trained_names(job):
    return [
        name
        for name, parameter in build_skeleton(model_spec(job)).named_parameters()
        if parameter.requires_grad
    ]


@pytest.mark.parametrize("model_type", [name if name in QUICK else slow(name) for name in FAMILIES])
def test_loss_and_gradients_are_the_published_models_and_the_manual_says_how_it_runs(
    family, chats, tmp_path, model_type
):
    folder = family(model_type)
    objective, plan = loading.loaded(tiny_job(folder, chats, tmp_path, **FULL))
    assert not plan.failed_checks and not [text for text in plan.warnings if "rough estimate" in text]
    assert type(objective.forward) is (PackedForward if plan.fast_path else ChunkedForward)
    own = load_published(folder, model_type)
    compare(objective, own, examples_of(MIXED), 1e-4)
    held = [name for name, _ in objective.backend.model.named_parameters()]
    assert held == [
        name for name, _ in own.named_parameters() if not any(w in name for w in ("vis", "modal_"))
    ]

    names = trained_names(tiny_job(folder, chats, tmp_path))
    assert all("lora_" in name for name in names)
    assert not [
        name for name in names if any(word in name for word in ("vis", "router", ".gate.", "expert_gate"))
    ]
    assert any(".experts." in name for name in names) == ("experts" in plan.reasons)
    kinds = {"MoE": "experts", "hybrid": "state_kernels", "multimodal": "towers"}
    cells = [
        FAMILIES[model_type].title,
        f"`{model_type}`",
        ", ".join(kind for kind, key in kinds.items() if key in plan.reasons) or "dense",
        "packed" if plan.fast_path else "padded",
        "yes" if plan.share_prefix else "no",
    ]
    assert f"| {' | '.join(cells)} |" in MANUAL.read_text()


def test_a_checkpointed_hybrid_keeps_its_examples_apart_in_the_backward_pass(family, chats, tmp_path):
    job = tiny_job(family("lfm2"), chats, tmp_path, execution__gradient_checkpointing=True, **FULL)
    compare(loading.loaded(job)[0], load_published(family("lfm2"), "lfm2"), examples_of(MIXED))


def test_the_check_finds_state_that_passes_between_examples(family, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(SeparateStates, "install", lambda *_: None)
    objective, plan = loading.loaded(tiny_job(family("lfm2"), chats, tmp_path, **FULL))
    assert "state passes" in plan.failed_checks["packing"]
    assert type(objective.forward) is ChunkedForward
    compare(objective, load_published(family("lfm2"), "lfm2"), examples_of(MIXED))


@pytest.mark.parametrize("kernel_works", [True, False])
def test_a_gpus_state_kernel_is_used_only_if_it_keeps_examples_apart(
    family, chats, tmp_path, monkeypatch, kernel_works
):
    from transformers.models.lfm2 import modeling_lfm2

    from shardrun.trainer.planning import choices

    plain, rows = modeling_lfm2.causal_conv1d_fn, []

    def kernel(states, *arguments, seq_idx=None, **options):
        """As causal-conv1d documents `seq_idx`."""
        rows.append(len(states))
        lengths = (
            seq_idx[0].bincount().tolist() if seq_idx is not None and kernel_works else [states.shape[-1]]
        )
        return torch.cat([plain(part, *arguments, **options) for part in states.split(lengths, -1)], -1)

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", kernel)
    monkeypatch.setattr(choices, "choose_state_kernels", lambda *_: choices.Choice(True, "As on a GPU."))
    objective, plan = loading.loaded(tiny_job(family("lfm2"), chats, tmp_path, **FULL))
    assert (plan.fast_path, plan.state_kernels, "state" in plan.failed_checks) == (
        True,
        kernel_works,
        not kernel_works,
    )
    compare(objective, load_published(family("lfm2"), "lfm2"), examples_of(MIXED))
    assert rows[-1] == (1 if kernel_works else len(MIXED))


def test_llama_4s_rows_end_before_its_queries_are_scaled_by_their_place(chats, tmp_path):
    folder = make_family(tmp_path / "model", "llama4", floor_scale=128, attn_scale=5.0)
    job = tiny_job(folder, chats, tmp_path / "run", data__max_length=100, **FULL)
    objective, _ = loading.loaded(job, longest=100)
    groups = [type(objective.batcher.dummy_group)((example,)) for example in examples_of(MIXED)]
    batches = objective.batcher.micro_batches(groups, 10_000)
    assert len(batches) > 1
    for batch in batches:
        compare(objective, load_published(folder, "llama4"), [group.examples[0] for group in batch.groups])
    assert (
        "chunks" in launcher.plan(None, {"data.max_length": 200}, model=str(folder))["reasons"]["fast_path"]
    )


def test_named_targets_stay_out_of_the_towers_and_off_what_mambas_kernels_read(family, chats, tmp_path):
    names = trained_names(tiny_job(family("gemma3"), chats, tmp_path, lora__targets=["q_proj"]))
    assert len(names) == 4 and all("language_model" in name for name in names)
    with pytest.raises(UserError, match="out_proj themselves"):
        trained_names(tiny_job(family("nemotron_h"), chats, tmp_path, lora__targets=["out_proj"]))


@pytest.mark.parametrize(
    ("model", "hardware", "keys"),
    [
        ("qwen3-30b-a3b", "rtx4090", {"model.quantization": "4bit"}),
        ("mixtral-8x7b", "a100-40gb", {"model.quantization": "4bit"}),
        ("gpt-oss-20b", "8xh100-80gb", {}),
    ],
)
def test_published_mixtures_fit_without_offload(test_data, model, hardware, keys):
    plan = launcher.plan(None, keys, model=str(test_data / "models" / model), hardware=hardware)
    assert (plan["fits"], plan["offload"], plan["fast_path"], plan["attention"]) == (
        True,
        "none",
        True,
        "flash",
    )
    assert "mlp.experts.down_proj" in plan["adapted"]
