"""Each objective gives TRL's loss, gradient norm and metrics, on any plan and across a resume."""

from dataclasses import dataclass, field

import pytest

from support import preferences
from support.preferences import PLAIN_SGD, token_rows
from support.runs import curve, tiny_job
from support.tiny import write_rows

pytest.importorskip("trl")
from support.combinations import slow
from support.oracles import trl_oracle as oracle
from support.runs import train_only

RATE = 0.01
PAIR_METRICS = {
    "reward_margin": "rewards/margins",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
}
LOG_PROBS = {"chosen_log_prob": "logps/chosen", "rejected_log_prob": "logps/rejected"}


@dataclass
class Case:
    """A value of `objective` or `settings` that is a name in `models` stands for that model."""

    model: str
    objective: dict
    oracle: object
    settings: dict = field(default_factory=dict)
    rows: object = list
    metrics: dict = field(default_factory=dict)
    """shardrun's name for each of TRL's that is compared."""


CASES = {
    "dpo": Case("adapter", {"name": "dpo"}, oracle.dpo, metrics=PAIR_METRICS | LOG_PROBS),
    "ipo": Case(
        "full", {"name": "dpo", "loss": "ipo", "beta": 0.5}, oracle.dpo, {"loss_type": "ipo", "beta": 0.5}
    ),
    "hinge, another reference": Case(
        "full",
        {"name": "dpo", "loss": "hinge", "reference": "other"},
        oracle.dpo,
        {"loss_type": "hinge", "reference": "other"},
    ),
    # TRL has no label-smoothed loss, but 1.8 times `sigmoid` less 0.8 times `robust` is that.
    "smoothed, with cross-entropy": Case(
        "full",
        {"name": "dpo", "label_smoothing": 0.1, "sft_weight": 0.3},
        oracle.dpo,
        {"loss_type": ["sigmoid", "robust", "sft"], "loss_weights": [1.8, -0.8, 0.3], "label_smoothing": 0.1},
    ),
    "kto": Case(
        "full",
        {"name": "kto", "desirable_weight": 1.5},
        oracle.kto,
        {"desirable_weight": 1.5},
        preferences.unpaired,
        {"kl": "kl"},
    ),
    "orpo": Case(
        "full", {"name": "orpo", "beta": 0.5}, oracle.odds_ratio, {"beta": 0.5}, metrics=PAIR_METRICS
    ),
    "simpo": Case(
        "adapter",
        {"name": "simpo"},
        oracle.simpo,
        {"beta": 2.0, "simpo_gamma": 0.5},
        metrics=PAIR_METRICS | {"reward_accuracy": "rewards/accuracies"},
    ),
    "distill": Case(
        "full",
        {"name": "distill", "teacher": "other", "temperature": 2, "sft_weight": 0.5},
        oracle.distill,
        {"teacher": "other", "beta": 0, "temperature": 2, "sft_weight": 0.5},
        preferences.supervised,
    ),
    "reverse distill": Case(
        "full",
        {"name": "distill", "teacher": "other", "divergence": "reverse"},
        oracle.distill,
        {"teacher": "other", "beta": 1},
        preferences.supervised,
    ),
    "reward": Case(
        "scorer",
        {"name": "bradley-terry"},
        oracle.reward,
        rows=preferences.with_margins,
        metrics={"reward_accuracy": "accuracy", "reward_margin": "margin"},
    ),
}
SMALL = {"execution__micro_batch_tokens": 48}
PLANS = {
    "single": ("single", 1, {}),
    "one group at a time": (
        "single",
        1,
        {"execution__micro_batch_tokens": 8, "execution__share_prefix": False},
    ),
    "ddp": ("ddp", 3, {}),
    "zero2": ("zero2", 2, SMALL),
    "zero3": ("zero3", 2, SMALL),
    "fsdp": ("fsdp", 2, SMALL | {"execution__gradient_checkpointing": True}),
    "fsdp on 3": ("fsdp", 3, SMALL),
}


@pytest.mark.parametrize(
    ("name", "first", "then"),
    [
        ("dpo", "zero3", "single"),
        ("ipo", "single", "one group at a time"),
        slow("hinge, another reference", "fsdp", "single"),
        slow("smoothed, with cross-entropy", "single", "zero2"),
        ("kto", "single", "fsdp on 3"),
        ("orpo", "one group at a time", "ddp"),
        ("simpo", "single", "one group at a time"),
        ("distill", "single", "zero3"),
        slow("reverse distill", "one group at a time", "fsdp"),
        ("reward", "single", "zero3"),
    ],
)
def test_an_objective_equals_trl_across_a_resume_on_another_plan(
    models, tmp_path, monkeypatch, name, first, then
):
    case, rows = CASES[name], CASES[name].rows(token_rows())
    settings = {key: models.get(str(value), value) for key, value in case.settings.items()}
    expected = oracle.train(*case.oracle(models[case.model], tmp_path / "trl", **settings), rows, RATE)

    keys = PLAIN_SGD | {
        "task": "reward-model" if case.model == "scorer" else "causal-lm",
        "objective": {key: models.get(value, value) for key, value in case.objective.items()},
        "lora": case.model == "adapter",
        "train__learning_rate": RATE,
        "model__config": {"attention_dropout": 0.3},
    }
    data = write_rows(tmp_path / "rows.jsonl", rows)
    for plan, stop_at in ((first, 1), (then, None)):
        # With an empty cache, the resume too must find the reference in the starting weights.
        monkeypatch.setenv("SHARDRUN_CACHE", str(tmp_path / f"cache-{stop_at}"))
        backend, ranks, execution = PLANS[plan]
        job = tiny_job(models[case.model], data, tmp_path / "run", **keys | execution)
        run = train_only(job, backend, ranks, stop_at=stop_at)
        assert run.read_plan().fast_path
    for ours, theirs in ({"loss": "loss", "grad_norm": "grad_norm"} | case.metrics).items():
        assert curve(run, ours) == pytest.approx(expected[theirs], rel=1e-4, abs=2e-5), ours
    assert len(set(curve(run))) == preferences.STEPS
