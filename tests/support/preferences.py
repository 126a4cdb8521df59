"""Small preference data sets as token ids, so that shardrun and an oracle train on the very same tokens."""

import random

from shardrun.trainer.model.forward.packing_check import PackingCheck
from shardrun.trainer.run.stopping import StopRequest

STEPS, SIZE, ROWS = 4, 5, 11
"""In steps of five, the first epoch ends on a step of one row, and the fourth step begins the second."""


def token_rows(rows=ROWS, seed=0):
    """Pairs with prompts of 3 to 40 tokens, and replies of 1 to 30. Each row is also an unpaired reply."""
    draw = random.Random(seed)

    def ids(*lengths):
        return [draw.randrange(5, 400) for _ in range(draw.choice(lengths))]

    return [
        {"prompt_ids": ids(3, 12, 20, 40), "chosen_ids": ids(1, 4, 9, 30), "rejected_ids": ids(2, 5, 12, 25)}
        for _ in range(rows)
    ]


def unpaired(rows):
    return [
        {"prompt_ids": row["prompt_ids"], "completion_ids": row["chosen_ids"], "label": number % 3 != 1}
        for number, row in enumerate(rows)
    ]


def supervised(rows):
    return [
        {
            "input_ids": row["prompt_ids"] + row["chosen_ids"],
            "labels": [-100] * len(row["prompt_ids"]) + row["chosen_ids"],
        }
        for row in rows
    ]


def with_margins(rows):
    return [row | {"margin": number % 3 / 2} for number, row in enumerate(rows)]


def steps_of(rows):
    batches = [rows[start : start + SIZE] for start in range(0, len(rows), SIZE)]
    return [batches[step % len(batches)] for step in range(STEPS)]


def ask_to_stop():
    """A `before` of `runs.start`: the rank finds a stop request whenever it first looks."""
    StopRequest.is_made = lambda self, look_at_file: True


def forbid_packing():
    """A `before` of `runs.start`: every model fails the packing check."""
    PackingCheck.packing_failure = lambda self, packed, carries_state: "a test says so"


PLAIN_SGD = {
    "data__shuffle": False,
    "train__max_steps": STEPS,
    "train__optimizer": "sgd",
    "train__max_grad_norm": 0,
    "train__schedule": "constant",
    "train__warmup_steps": 0,
}
"""The keys of a job that takes the steps of `steps_of` with plain gradient descent."""
