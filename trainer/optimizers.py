"""The optimizers and the learning-rate schedules."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from shardrun.trainer.config.job import Job


def learning_rate_at(job: Job, step: int, total_steps: int) -> float:
    """Steps count from 1. The rate is above zero at each of them, so that none is wasted."""
    train = job.train
    warmup = train.warmup_steps
    if warmup is None:
        warmup = math.ceil(round(train.warmup_ratio * total_steps, 6))
    if step <= warmup:
        return job.learning_rate * step / warmup
    done = (step - 1 - warmup) / (total_steps - warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return job.learning_rate * shares[train.schedule]


def build_optimizer(
    job: Job, parameters: Mapping[str, nn.Parameter], shapes: Mapping[str, Sequence[int]], fused: bool
) -> torch.optim.Optimizer:
    """`shapes` are those before sharding: under ZeRO-3 every parameter looks like a bias."""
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
    return torch.optim.AdamW(groups, lr=rate, betas=train.betas, fused=fused or None)
