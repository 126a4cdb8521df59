"""Decides which weights a new adapter is put on, by what they are in the model."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardrun.trainer.config.job import Lora
from shardrun.trainer.config.job_values import listed as listed_values
from shardrun.trainer.config.patterns import is_name, matches
from shardrun.trainer.model.moe import layout
from shardrun.trainer.model.projections import (
    has_own_matmul,
    is_read_directly,
    left_alone,
    linear_layers,
    projections,
)
from shardrun.trainer.model.towers import tower_paths
from shardrun.trainer.util.errors import UserError

ALL_LINEAR = "all-linear"
# A list of targets that has one of these means the experts too, as it does in other tools.
_EXPERT_NAMES = ("experts", "gate_proj", "up_proj", "gate_up_proj", "down_proj", "w1", "w2", "w3")


def within_layer(path: str) -> str:
    """A path without the number of its layer and what comes before, such as `self_attn.q_proj`."""
    return re.split(r"\.\d+\.", path)[-1]


def _shortened(paths: Collection[str], everything: Iterable[str]) -> list[str]:
    """Returns short names that match exactly these paths. PEFT matches a name against the end of a path.

    Each name keeps its parent's, since on some MoE models PEFT takes a bare `gate_proj` to mean the experts.
    """
    ends = {within_layer(path) for path in paths}
    others = [path for path in everything if path not in paths]
    ends = {end for end in ends if "." in end and not any(matches(path, end) for path in others)}
    return sorted({end if (end := within_layer(path)) in ends else path for path in paths})


def check_names(model: nn.Module, key: str, targets: Iterable[str]) -> None:
    """Raises `UserError` if one of the job's module names matches nothing."""
    names = [name for name, _ in model.named_modules()]
    for target in targets:
        if not any(matches(name, target) for name in names):
            weighted = (name for name, module in model.named_modules() if hasattr(module, "weight"))
            known = ", ".join(sorted({name.rpartition(".")[2] for name in weighted}))
            raise UserError(f"{key}: this model has no module {target!r}. It has: {known}.")


def named_targets(settings: Lora) -> list[str]:
    """The names and patterns in `lora.targets`, other than `all-linear`."""
    return [target for target in listed_values(settings.targets) if target != ALL_LINEAR]


def why_no_experts(settings: Lora) -> str | None:
    """Returns the job's LoRA setting that PEFT does not support on experts, if it has one."""
    return "dropout" if settings.dropout else "DoRA" if settings.variant == "dora" else None


def _expert_rank(model: Any, settings: Lora, wanted: bool) -> int:
    """The rank of each expert's adapters, or 0 to leave the experts alone. `wanted` is whether they are targets."""
    obstacle = why_no_experts(settings)
    if settings.expert_rank != "auto":
        if settings.expert_rank and obstacle:
            key, remedy = ("dropout", "one of them") if settings.dropout else ("variant", "lora.expert_rank")
            raise UserError(
                f"PEFT has no {obstacle} for experts, so lora.expert_rank cannot go with lora.{key}. "
                f"Set {remedy} to 0."
            )
        return settings.expert_rank
    # With `auto`, a token passes through about as much adapter as it would in a dense model.
    return max(1, settings.r // layout.experts_per_token(model.config)) if wanted and not obstacle else 0


def _matched(model: Any, patterns: Iterable[str], stacks: Collection[str]) -> set[str]:
    """The paths of the linear layers, embeddings and `stacks` of experts that globs or regular expressions match."""
    kinds = nn.Linear | nn.Embedding | Conv1D
    paths, found = [*(path for path, m in model.named_modules() if isinstance(m, kinds)), *stacks], set[str]()
    for pattern in patterns:
        if not (own := {path for path in paths if matches(path, pattern)}):
            raise UserError(
                f"lora.targets: {pattern!r} matches no layer. They are named like {paths[len(paths) // 2]}, "
                "and a regular expression must match all of that."
            )
        found |= own
    return found


def _named_modules(model: Any, named: list[str], matched: Collection[str], has_experts: bool) -> list[str]:
    check_names(model, "lora.targets", (n for n in named if not (has_experts and n in _EXPERT_NAMES)))
    paths = [
        path
        for path, _ in model.named_modules()
        if path in matched
        or (any(matches(path, name) for name in named) and path.rpartition(".")[2] != "experts")
    ]
    if direct := next((path for path in paths if is_read_directly(model, path)), None):
        raise UserError(
            f"lora.targets: Mamba's kernels read the weight of {within_layer(direct)} themselves, and would skip "
            "its adapter. Remove it from the list."
        )
    return paths


def _spared(model: Any, named: list[str], adapted_layers: Callable[[], Collection[str]]) -> set[str]:
    """Returns the `left_alone` layers, except those that already have adapters in this run's checkpoints."""
    if not (layers := left_alone(model)):
        return set()
    spared = layers.keys() - adapted_layers()
    for path in sorted(spared):
        if has_own_matmul(layers[path]) and any(is_name(name) and matches(path, name) for name in named):
            raise UserError(
                f"lora.targets: {within_layer(path)} is a {type(layers[path]).__name__}, which is no plain matmul, "
                "so an adapter does not fit it. Move it to lora.modules_to_save, or leave it out."
            )
    return spared


def target_options(
    model: Any,
    settings: Lora,
    heads: Collection[str],
    adapted_layers: Callable[[], Collection[str]] = frozenset,
) -> dict[str, Any]:
    """The arguments of PEFT's `LoraConfig` that say what is adapted. `heads` are trained in full instead.

    `adapted_layers` gives the paths of the layers that the run already has adapters on, which it keeps.
    """
    named, towers = named_targets(settings), tower_paths(model)
    spared = _spared(model, named, adapted_layers)
    stacks = [
        f"{path}.{name}"
        for path, module in layout.stacked_experts(model).items()
        for name in layout.stacks_of(module)
        if not path.startswith(towers)
    ]
    listed, default = layout.listed_expert_paths(model), projections(model)
    matched = _matched(model, (name for name in named if not is_name(name)), stacks)
    every_linear = not named or ALL_LINEAR in listed_values(settings.targets)
    is_plain = not (stacks or listed or towers or spared) and default == linear_layers(model)
    if is_plain and not matched and not (named and every_linear):
        check_names(model, "lora.targets", named)
        return {"target_modules": named or ALL_LINEAR}
    names = [name for name in named if is_name(name)]
    every_expert = every_linear or any(name.rpartition(".")[2] in _EXPERT_NAMES for name in names)
    some_experts = any(path in stacks or f"{path}.".startswith(listed) for path in matched)
    rank = _expert_rank(model, settings, every_expert or some_experts) if stacks or listed else 0
    chosen = [*default, *matched] if every_linear else matched
    paths = [path for path in chosen if not any(f".{h}." in f".{path}." for h in heads)]
    if named:
        paths = _named_modules(model, names, set(paths), bool(stacks))
    stacks = [stack for stack in stacks if stack in matched] if some_experts and not every_expert else stacks
    paths = [path for path in paths if not f"{path}.".startswith(towers if rank else towers + listed)]
    paths = [path for path in paths if path not in spared]
    stacks = stacks if rank else []
    if not paths and not stacks:
        raise UserError(
            "lora.targets names nothing that text reaches and that can be adapted. Remove the key."
        )
    parameters = _shortened(set(stacks), (name for name, _ in model.named_parameters()))
    patterns = list(map(re.escape, parameters))
    if listed and rank:
        patterns.append(r"experts\..*")
    # This alpha gives the experts' adapters the scale of the others.
    alpha = settings.alpha * math.sqrt(rank / settings.r) if settings.variant == "rslora" else None
    return {
        "target_modules": _shortened(set(paths), (name for name, _ in model.named_modules())),
        "target_parameters": parameters or None,
        "rank_pattern": dict.fromkeys(patterns, rank),
        "alpha_pattern": dict.fromkeys(patterns, alpha or settings.alpha * rank / settings.r),
    }
