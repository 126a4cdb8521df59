"""The optimizers and the learning-rate schedules."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from shardrun.trainer.config.job import Job


def _share_of(ratio: float, steps: int) -> int:
    return math.ceil(round(ratio * steps, 6))


def learning_rate_at(job: Job, step: int, total_steps: int) -> float:
    """The scheduled learning rate of a step, counted from 1. It is never zero, so that no step is wasted."""
    train = job.train
    warmup = train.warmup_steps
    if warmup is None:
        warmup = _share_of(train.warmup_ratio, total_steps)
    if step <= warmup:
        return job.learning_rate * step / warmup
    decay = total_steps - warmup
    if train.schedule == "wsd":
        decay = min(decay, train.decay_steps or _share_of(train.decay_ratio, total_steps) or 1)
    done = max(0, step - 1 - (total_steps - decay)) / decay
    cosine = (1 + math.cos(math.pi * done)) / 2
    share = {"constant": 1.0, "linear": 1 - done, "cosine": cosine, "wsd": cosine}[train.schedule]
    return job.learning_rate * share + train.min_learning_rate * (1 - share)


def build_optimizer(
    job: Job, parameters: Mapping[str, nn.Parameter], shapes: Mapping[str, Sequence[int]]
) -> torch.optim.Optimizer:
    """Builds the job's optimizer, with no weight decay on biases, norms and other vectors.

    `shapes` are the shapes before sharding, since under ZeRO-3 every parameter looks like a vector.
    """
    train, rate = job.train, job.learning_rate
    by_decay: dict[float, list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        decays = len(shapes[name]) > 1 and "norm" not in name.lower() and "bias" not in name.lower()
        by_decay.setdefault(train.weight_decay if decays else 0.0, []).append(parameter)
    groups = [{"params": members, "weight_decay": decay} for decay, members in by_decay.items()]
    if train.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=rate)
    if train.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        # Scaled by the weights' size, as torch's always is, LoRA's zero matrices would hardly move.
        return Adafactor(groups, lr=rate, scale_parameter=False, relative_step=False)
    if train.optimizer == "adamw-8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, lr=rate, betas=train.betas)
    return torch.optim.AdamW(groups, lr=rate, betas=train.betas, fused=True)
