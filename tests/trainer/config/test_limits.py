"""Jobs that would exhaust the machine or end in a traceback are refused at once, with the cause."""

import json

import pytest

from shardrun import launcher
from shardrun.launcher.commands.arguments import split_words
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.evaluation.hooks import check_hooks
from shardrun.trainer.util.errors import UserError
from support.runs import shardrun

START = "data: {train: rows.jsonl}\nmodel:\n  name: a/b\n  template_args:\n"


def doubling(use):
    """Forty levels, each of which holds the one before twice."""
    levels = [f"    k{level + 1}: &k{level + 1} {use.format(f'*k{level}')}\n" for level in range(40)]
    return START + "    k0: &k0 {a: 1}\n" + "".join(levels)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (doubling("[{0}, {0}]"), "aliases written out"),
        (doubling("{{<<: [{0}, {0}]}}"), "aliases written out"),
        (START + "    loop: &loop [*loop]\n", "inside its own anchor"),
        (START + "    deep: " + "[" * 300 + "]" * 300, "more than 100 levels"),
        (START + "    deep: " + "[" * 5000 + "]" * 5000, "more than 100 levels"),
        ('{"model": {"config": ' + '{"a": ' * 300 + "1" + "}" * 302, "more than 100 levels"),
        (json.dumps({"rows": "x" * 2**22}), "give it with --data"),
    ],
    ids=["aliases", "merges", "recursive", "deep", "deeper", "deep-json", "large"],
)
def test_a_job_file_beyond_the_limits(tmp_path, text, cause):
    (file := tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UserError, match=cause):
        load_job(file)


def test_ordinary_aliases_still_work(tmp_path):
    (file := tmp_path / "job.yaml").write_text(START + "    a: &a {b: 1}\n    c: {<<: *a, d: *a}\n")
    assert load_job(file).model.template_args["c"] == {"b": 1, "d": {"b": 1}}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.config.hidden_size=abc", "model.config.hidden_size should be like the model's own 32"),
        ("model.config.hidden_size=1.5", "model.config.hidden_size cannot be 1.5"),
        ("model.config.hidden_size=-4", "Check model.config"),
        ("model.config.num_key_value_heads=0", "Check model.config"),
        ("model.config.hidden_act=nonsense", "Check model.config"),
        ("model.config.num_hidden_layers=0", "has no layers"),
        ("data.train.weight=1e12", "Scale all the weights down"),
        ("train.epochs=1e308", "train.epochs should be less than"),
        ("model.config." + "a." * 300 + "b=1", "more than 100 levels"),
    ],
    ids=lambda value: value[:40],
)
def test_values_that_cannot_work(tiny_llama, chats, override, cause):
    with pytest.raises(UserError, match=cause):
        launcher.plan(None, [override], model=str(tiny_llama), data=str(chats))


def test_a_first_override_may_be_longer_than_a_file_name():
    override = "data.system=" + "x" * 290
    assert split_words([override]) == (None, [override])


def test_a_path_that_the_system_refuses_exits_2_and_escapes_stay_text():
    done = shardrun("status", "\x1b[2J" + "x" * 300)
    assert done.returncode == 2
    assert "\x1b" not in done.stderr
    assert "Traceback" not in done.stderr


def test_an_option_that_a_hook_does_not_use_is_named(capsys):
    check_hooks(load_job(None, ["eval.hooks=[{name: exact_match, samples: 4}]"], model="a/b", data="c/d"))
    assert "exact_match does not use its option 'samples', which is for pass@k" in capsys.readouterr().err
