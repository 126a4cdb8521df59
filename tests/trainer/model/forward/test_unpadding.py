"""Encoders that skip their padding, against the same model run on one example at a time."""

import numpy as np
import pytest
import torch
import transformers

from shardrun.trainer.data.examples import Example
from shardrun.trainer.model.forward.unpadding import FAMILIES
from shardrun.trainer.model.skeleton import layers_of
from support.loading import loaded, mean_gradient
from support.runs import tiny_job
from support.tiny import make_model

TASKS = ("text-classification", "token-classification", "question-answering")
UNEVEN = [17, 9, 9, 2]


def examples_of(task, lengths):
    draw = np.random.RandomState(0)
    return [
        Example(
            draw.randint(5, 100, size=length),
            draw.randint(2, size=dict(zip(TASKS, (1, length, 2), strict=True))[task]),
            np.arange(length) * 2 // length,
        )
        for length in lengths
    ]


def own_loss(model, task, example):
    inputs = {"input_ids": torch.tensor(example.input_ids)[None]}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.tensor(example.token_type_ids)[None]
    labels = torch.tensor(example.labels)
    if task == "question-answering":
        return model(**inputs, start_positions=labels[:1], end_positions=labels[1:]).loss
    return model(**inputs, labels=labels[None]).loss * len(labels)


def compare(folder, chats, task_name, lengths, **keys):
    """Returns the plan, and the number of tokens that were computed."""
    objective, plan = loaded(
        tiny_job(folder, chats, folder / "run", task=task_name, **keys), 20, ["no", "yes"]
    )
    backend, auto_class = objective.backend, objective.forward.spec.auto_class
    own = getattr(transformers, auto_class).from_pretrained(folder, attn_implementation="eager")
    own.load_state_dict(backend.model.state_dict())
    seen = {}
    for layer in layers_of(backend.model):
        *_, matrix = (part for part in layer.modules() if type(part) is torch.nn.Linear)
        matrix.register_forward_pre_hook(lambda part, args: seen.update({part: args[0].shape[:-1].numel()}))

    examples = examples_of(task_name, lengths)
    expected = torch.stack([own_loss(own, task_name, example) for example in examples])
    (expected.sum() / (sum(lengths) if task_name == "token-classification" else len(lengths))).backward()
    losses, computed = mean_gradient(objective, examples)
    torch.testing.assert_close(losses, expected.detach(), rtol=1e-5, atol=1e-5)
    for name, parameter in backend.model.named_parameters():
        torch.testing.assert_close(
            parameter.grad.cpu(), own.get_parameter(name).grad, rtol=1e-4, atol=1e-5, msg=name
        )
    narrowed = plan.fast_path and task_name == "text-classification"
    assert list(seen.values()) == [
        computed,
        len(examples) if narrowed else computed,
    ]
    return plan, computed


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_the_models_own_and_no_padding_is_computed(tmp_path, chats, family, task):
    plan, computed = compare(make_model(tmp_path, family), chats, task, UNEVEN)
    assert (plan.fast_path, computed) == (True, sum(UNEVEN))


@pytest.mark.parametrize("task", TASKS[:2])
@pytest.mark.parametrize("lengths", [UNEVEN, [8, 8]])
def test_with_checkpointing_and_with_nothing_to_skip(tmp_path, chats, lengths, task):
    folder = make_model(tmp_path, "bert")
    plan, computed = compare(folder, chats, task, lengths, execution__gradient_checkpointing=True)
    assert (plan.checkpointed_layers, computed) == (2, sum(lengths))


@pytest.mark.parametrize(("family", "keys"), [("llama", {}), ("bert", {"execution__attention": "eager"})])
def test_other_models_run_padded_and_the_plan_says_so(tmp_path, chats, family, keys):
    plan, computed = compare(make_model(tmp_path, family), chats, TASKS[0], [16, 9], **keys)
    assert (plan.fast_path, computed) == (False, 2 * 16)
    assert "run padded" in plan.reasons["fast_path"]
