"""Tiny models of today's families, saved as they are published: in bf16, and with their towers."""

import copy
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from support.tiny import make_tokenizer

VOCABULARY = 512
_TEXT = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8,
    "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_WINDOW = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED = _MIXTURE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8,
    "v_head_dim": 8, "first_k_dense_replace": 1,
}  # fmt: skip
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]},
}  # fmt: skip
_QWEN_TOWER = {
    "depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2,
    "num_position_embeddings": 4,
}  # fmt: skip
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = _TOWER | {"image_size": 4, "patch_size": 2}
_GEMMA4_TOWER = _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
_SHARED_KEYS = {
    "num_hidden_layers": 4, "sliding_window": 7, "layer_types": _WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8,
}  # fmt: skip
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_SCALED_BY_POSITION = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32,
    "llama_4_scaling_beta": 0.5,
}  # fmt: skip


class Family(NamedTuple):
    """`title` is its name in the manual. With a `tower`, the rest of `text` goes into a `text_config`."""

    title: str
    text: dict
    tower: dict | None = None
    outer: dict = {}  # noqa: RUF012


FAMILIES = {
    "qwen3_moe": Family("Qwen3 MoE", _MIXTURE | {"num_experts": 4}),
    "mixtral": Family("Mixtral", {"num_local_experts": 4}),
    "deepseek_v3": Family("DeepSeek V3", _ROUTED | _LATENT),
    "deepseek_v32": Family(
        "DeepSeek V3.2", _ROUTED | _LATENT | {"index_topk": 500, "index_head_dim": 16, "index_n_heads": 2}
    ),
    "gpt_oss": Family("gpt-oss", _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_5": Family("Qwen3.5", _DELTA, _QWEN_TOWER),
    "qwen3_5_moe": Family(
        "Qwen3.5 MoE", _DELTA | _MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 16}, _QWEN_TOWER
    ),
    "nemotron_h": Family(
        "Nemotron-H",
        _ROUTED
        | {"layers_block_type": ["linear_attention", "moe", "full_attention"], "num_hidden_layers": None}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16}
        | {"moe_shared_expert_intermediate_size": 16},
    ),
    "falcon_h1": Family("Falcon-H1", _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5}),
    "lfm2": Family("LFM2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16}),
    # The root of its width, by which it scales its embeddings, is not exact in bf16.
    "gemma3": Family("Gemma 3", _WINDOW | {"hidden_size": 40}, _PATCHES, {"mm_tokens_per_image": 1}),
    "gemma3n_text": Family("Gemma 3n", _SHARED_KEYS | {"laurel_rank": 8, "activation_sparsity_pattern": [0.0] * 4}),
    "gemma4": Family(
        "Gemma 4",
        _SHARED_KEYS
        | {"global_head_dim": 16, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 16},
        _GEMMA4_TOWER,
    ),
    "llama4": Family(
        "Llama 4",
        {"intermediate_size": 48, "intermediate_size_mlp": 64, "num_local_experts": 4, "no_rope_layer_interval": 2},
        _PATCHES
        | {"intermediate_size": 64, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "mistral3": Family(
        "Mistral 3",
        {"model_type": "ministral3", "max_position_embeddings": 512, "rope_parameters": _SCALED_BY_POSITION},
        _PATCHES | {"model_type": "pixtral", "head_dim": 8},
    ),
    "qwen3_vl": Family(
        "Qwen3-VL", {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
}  # fmt: skip


def published_class(model_type):
    tower = FAMILIES[model_type].tower
    return transformers.AutoModelForImageTextToText if tower else transformers.AutoModelForCausalLM


def make_family(folder, model_type, **changes):
    """Saves the model and a tokenizer. `changes` go into its language model's config."""
    family, folder = FAMILIES[model_type], Path(folder)
    text = {key: value for key, value in (_TEXT | family.text | changes).items() if value is not None}
    values = {"text_config": text, "vision_config": family.tower, **family.outer} if family.tower else text
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(values))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = published_class(model_type).from_config(config)
        for parameter in model.parameters():  # Else norms, biases and routers would hide faults.
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    if family.tower:
        (folder / "preprocessor_config.json").write_text('{"do_rescale": true}')
    return folder


def load_published(folder, model_type):
    return published_class(model_type).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
