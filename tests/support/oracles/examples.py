"""Examples of random tokens, and a comparison of their loss and gradients with a plain model's."""

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from shardrun.trainer.data.examples import IGNORED, Example
from support import loading

MIXED = [
    (0, 40, 10, 5, 42),
    (0, 40, 11, 9, 44),
    (0, 40, 12, 30, 50),
    (1, 9, 13, 90, 20),
    (1, 9, 14, 3, 0),
    (2, 0, 15, 2, 0),
]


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


def compare(objective, own, examples, tolerance=1e-5):
    """`own` takes one example at a time. Returns how many tokens `objective` computed."""
    own.zero_grad()
    backend = objective.backend
    backend.discard_gradients()
    logits = (
        own(input_ids=torch.tensor(e.input_ids)[None], use_cache=False).logits[0, :-1] for e in examples
    )
    targets = (torch.tensor(e.labels[1:]) for e in examples)
    expected = torch.stack(
        [cross_entropy(*pair, reduction="sum") for pair in zip(logits, targets, strict=True)]
    )
    labels = sum(objective.forward.label_count(e) for e in examples)
    (expected.sum() / labels).backward()
    losses, computed = loading.mean_gradient(objective, examples)
    torch.testing.assert_close(losses, expected.detach(), rtol=tolerance, atol=tolerance)
    for name, parameter in backend.model.named_parameters():
        if parameter.requires_grad and (wanted := own.get_parameter(name).grad) is not None:
            torch.testing.assert_close(parameter.grad.cpu(), wanted, rtol=tolerance, atol=tolerance, msg=name)
    return computed
