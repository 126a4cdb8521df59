"""Multimodal checkpoints: the class that loads one as it was published, and the parts that text never reaches.

A *tower* here is any such part: a vision or audio encoder, or the projector that feeds it to the language model.
Towers are frozen, are taken out of the model that trains, and are exported as they came.
"""

from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import nn

_TEXT_CLASS = "AutoModelForCausalLM"
MULTIMODAL_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
}


def is_multimodal(config: Any) -> bool:
    return not config.is_encoder_decoder and config.get_text_config() is not config


def _is_for_text_class(adapter: Path, config: Any) -> bool:
    """Whether an adapter was made on the text-only class that `AutoModelForCausalLM` gives for some checkpoints."""
    file = adapter / "adapter_model.safetensors"
    if not file.exists() or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    with safe_open(file, "pt") as tensors:
        return any(name.startswith("base_model.model.model.layers.") for name in tensors.keys())  # noqa: SIM118


def published_class(auto_class: str, config: Any, adapter: Path | None) -> str:
    """The name of the class that loads the whole checkpoint, given the one that the task asks for.

    For a multimodal checkpoint, `AutoModelForCausalLM` either fails or loads the language model under other names.
    """
    if (
        auto_class != _TEXT_CLASS
        or not is_multimodal(config)
        or (adapter and _is_for_text_class(adapter, config))
    ):
        return auto_class
    fitting = (
        name for name, table in MULTIMODAL_CLASSES.items() if type(config) in getattr(transformers, table)
    )
    return next(fitting, auto_class)


def _holders(model: nn.Module, part: nn.Module) -> list[tuple[str, nn.Module]]:
    """The path and module of everything that contains `part`, from `model` inwards."""
    path = next(name for name, module in model.named_modules() if module is part).split(".")
    return [(name := ".".join(path[:depth]), model.get_submodule(name)) for depth in range(len(path))]


def _contains(module: nn.Module, part: nn.Module | None) -> bool:
    return any(inner is part for inner in module.modules())


def body_of(model: Any) -> Any:
    """The part of a language or reward model that turns token ids into the hidden states that its head reads."""
    head = model.get_output_embeddings() or getattr(model, "score", None)
    holders = (module for _, module in _holders(model, model.get_input_embeddings()))
    bodies = (m for m in holders if isinstance(m, transformers.PreTrainedModel) and not _contains(m, head))
    return next(bodies, model.base_model)


def _wrappers(model: Any) -> list[tuple[str, nn.Module]]:
    """The path and module of everything around the language model's own stack of layers. Empty for a text model."""
    if not is_multimodal(model.config):
        return []
    holders, text = _holders(model, model.get_input_embeddings()), type(model.config.get_text_config())
    inner = [at for at, (_, module) in enumerate(holders) if type(getattr(module, "config", None)) is text]
    return holders[: inner[-1]] if inner else []


def _outside_parts(model: Any) -> dict[str, nn.Module]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return {
        f"{path}.{name}".lstrip("."): child
        for path, wrapper in _wrappers(model)
        for name, child in wrapper.named_children()
        if not _contains(child, embedding)
        and not _contains(child, head)
        # A classifier's head stands beside the model's body.
        and (path or head is not None or isinstance(child, transformers.PreTrainedModel))
    }


def tower_paths(model: Any) -> tuple[str, ...]:
    """The path of each tower of a Transformers model, with a dot at its end, for `str.startswith`."""
    return tuple(f"{path}." for path in _outside_parts(model))


def encoder_tower_paths(model: Any) -> tuple[str, ...]:
    """The paths of the towers in an encoder-decoder's encoder, each ending in a dot. These towers stay in the model."""
    encoder = model.get_encoder() if model.config.is_encoder_decoder else None
    if not (config := getattr(encoder, "config", None)) or not hasattr(config, "text_config"):
        return ()
    assert encoder
    path = next(path for path, module in model.named_modules() if module is encoder)
    embedding = encoder.get_input_embeddings()
    return tuple(
        f"{path}.{name}." for name, child in encoder.named_children() if not _contains(child, embedding)
    )


def freeze_towers(model: Any) -> None:
    """Freezes the towers, including any adapters in them."""
    for part in _outside_parts(model).values():
        part.requires_grad_(False)
    for _, wrapper in _wrappers(model):
        for parameter in wrapper.parameters(recurse=False):
            parameter.requires_grad_(False)


def remove_towers(model: Any) -> int:
    """Takes the towers out of a model that will see only text. Returns how many parameters they had."""
    count = 0
    for path, part in _outside_parts(model).items():
        # Gemma 3n looks every token id up in its projectors' small tables too.
        reads_ids = any(isinstance(child, nn.Embedding) for child in part.children())
        if isinstance(part, transformers.PreTrainedModel) or not reads_ids:
            count += sum(parameter.numel() for parameter in part.parameters())
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, None)
    return count


def set_attention(model: Any, name: str) -> None:
    """Sets the language model's attention implementation, and leaves the towers' configs alone."""
    config = model.config
    keys = [key for key in config.sub_configs if getattr(config, key) is config.get_text_config()]
    model.set_attn_implementation(dict.fromkeys(["", *keys], name) if is_multimodal(config) else name)
