"""Finds the experts and the routers of a mixture of experts, by the layout that Transformers gives them.

Experts are usually *stacked*: one parameter of (experts, rows, columns) holds a projection of all of a layer's
experts. Older models have a list of modules instead.
"""

from typing import Any

from torch import nn

from shardrun.trainer.model.config_values import layer_values, setting

_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


def experts_per_token(config: Any) -> int:
    keys = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_selected_experts")
    return setting(config.get_text_config(), *keys) or 1


def stacks_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """The module's own parameters that have three dimensions."""
    return {name: values for name, values in module.named_parameters(recurse=False) if values.ndim == 3}


def stacked_experts(model: Any) -> dict[str, nn.Module]:
    """The modules of a Transformers model that hold stacked experts, by path."""
    text = model.config.get_text_config()
    counts = {count for key in _COUNT_KEYS for count in layer_values(text, key)}
    return {
        path: module
        for path, module in model.named_modules()
        if not isinstance(module, nn.Conv1d)
        and (stacks := stacks_of(module))
        and ("experts" in path.split(".") or all(len(values) in counts - {1} for values in stacks.values()))
    }


def _blocks(model: Any) -> dict[str, nn.Module]:
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(getattr(module, "experts", None), nn.Module)
    }


def listed_expert_paths(model: Any) -> tuple[str, ...]:
    """The path of each list of expert modules, with a dot at its end."""
    lists = nn.ModuleList | nn.ModuleDict
    return tuple(
        f"{path}.experts." for path, block in _blocks(model).items() if isinstance(block.experts, lists)
    )


def router_paths(model: Any) -> tuple[str, ...]:
    """The path of each router, and of each gate that weighs a shared expert, with a dot at its end."""
    blocks = _blocks(model) | {
        (parent := path.rpartition(".")[0]): model.get_submodule(parent) for path in stacked_experts(model)
    }
    gates = (
        f"{path}.{name}."
        for path, block in blocks.items()
        for name, child in block.named_children()
        if name == "gate" or getattr(child, "out_features", None) == 1
    )
    return (*gates, *(f"{path}." for path, _ in model.named_modules() if path.endswith("router")))
