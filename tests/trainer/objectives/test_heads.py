"""The chunked heads at a real vocabulary's size, and the objectives on models that cannot run packed."""

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from shardrun.trainer.model.forward.divergence import Distillation
from shardrun.trainer.model.forward.label_logits import LabelLogits
from shardrun.trainer.model.kernels.head import LogitRule, head_log_probs
from support import preferences
from support.preferences import PLAIN_SGD, token_rows
from support.runs import assert_same_curve, tiny_job, train_only
from support.tiny import write_rows

VOCABULARY, RULE = 128_256, LogitRule(scale=0.5, softcap=4.0)


def random_head(labels, width, vocabulary, seed):
    draw = torch.Generator().manual_seed(seed)
    shapes = (labels, width), (vocabulary, width), (vocabulary,)
    return [torch.randn(shape, generator=draw).requires_grad_() for shape in shapes]


def whole_logits(hidden, weight, bias):
    return torch.tanh((hidden @ weight.T + bias).double() * RULE.scale / RULE.softcap) * RULE.softcap


def assert_same(found, expected, tensors):
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    for ours, plain in zip(
        *(torch.autograd.grad(0.3 * each, tensors) for each in (found, expected)), strict=True
    ):
        assert (ours - plain).norm() <= 1e-4 * plain.norm()


def test_log_probabilities_from_a_frozen_head():
    hidden, weight, bias = random_head(140, 8, VOCABULARY, seed=0)
    frozen, targets, factors = (
        (weight.detach(), bias.detach()),
        torch.arange(140) * 900,
        torch.linspace(-1, 3, 140),
    )
    expected = -cross_entropy(whole_logits(hidden, *frozen), targets, reduction="none") @ factors.double()
    assert_same(head_log_probs(hidden, *frozen, targets, RULE) @ factors, expected, [hidden])


@pytest.mark.parametrize("reverse", [False, True])
def test_the_divergence_from_a_teacher_that_packs_in_another_order_and_has_a_longer_head(reverse):
    own, taught = random_head(40, 8, VOCABULARY, seed=0), random_head(40, 12, VOCABULARY + 64, seed=1)
    targets, owners = torch.arange(40) * 3000, torch.tensor([1] * 15 + [0] * 25)
    student = LabelLogits(own[0], targets, owners, *own[1:], RULE)
    teacher = LabelLogits(taught[0].roll(25, 0), targets.roll(25), owners.roll(25), *taught[1:], RULE)
    found = Distillation(2.0, reverse, 0.5, torch.float32).run(student, teacher, training=True).total(student)

    logits = whole_logits(*own), whole_logits(*taught).detach()[:, :VOCABULARY]
    sides = [(each / 2).log_softmax(dim=1) for each in (logits[::-1] if reverse else logits)]
    expected = kl_div(*sides, reduction="sum", log_target=True) + 0.5 * cross_entropy(
        logits[0], targets, reduction="sum"
    )
    assert_same(found, expected, own)


@pytest.mark.parametrize("kind", ["distill", "reward"])
def test_padded_batches_give_what_packed_ones_do(models, tmp_path, kind):
    rows, keys = token_rows(), PLAIN_SGD | {"task": "reward-model"}
    if kind == "distill":
        rows = preferences.supervised(rows)
        keys = PLAIN_SGD | {"objective": {"name": "distill", "teacher": str(models["other"])}}
    data = write_rows(tmp_path / "rows.jsonl", rows)
    packed = train_only(tiny_job(models["full"], data, tmp_path / "packed", **keys))
    padded = train_only(
        tiny_job(models["full"], data, tmp_path / "padded", **keys), before=preferences.forbid_packing
    )
    assert (packed.read_plan().fast_path, padded.read_plan().fast_path) == (True, False)
    assert_same_curve(padded, packed)
