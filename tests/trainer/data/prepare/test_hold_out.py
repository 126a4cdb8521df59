"""A classifier's hold-out has its share of every class."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardrun.trainer.data.prepare.hold_out import shuffled, stratified
from support.preparing import prepared
from support.tiny import make_model, write_rows


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rare")
    model = make_model(folder / "model", "bert", weights=False)
    rows = [{"text": f"row {n}", "label": "rare" if n % 25 == 0 else "usual"} for n in range(200)]
    file = write_rows(folder / "rows.jsonl", rows)
    return lambda **keys: prepared(
        model, file, task="text-classification", **{"data__eval_size": "auto"} | keys
    )[1]


@pytest.mark.parametrize("seed", range(4))
def test_a_rare_class_is_held_out_whatever_the_seed(prepare, seed):
    data = prepare(data__seed=seed)
    assert data.eval.class_counts(2).tolist() == [1, 9]
    assert not data.notices


def test_the_hold_out_does_not_depend_on_max_samples(prepare):
    assert prepare().eval.rows.tolist() == prepare(data__max_samples=20).eval.rows.tolist()


def test_a_class_without_eval_rows_is_named(prepare):
    data = prepare(data__stratify=False, data__eval_size=1)
    assert data.eval.class_counts(2).tolist() == [0, 1]
    assert "eval: no row has 'rare'" in " ".join(data.notices)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.floats(0, 0.5), st.integers(0, 9))
def test_each_class_keeps_a_row_and_gives_about_its_share(sizes, share, seed):
    classes = np.repeat(np.arange(len(sizes)), sizes)
    held = min(round(share * len(classes)), len(classes) - len(sizes))
    order = stratified(shuffled(np.arange(len(classes)), seed), classes, held)
    assert sorted(order) == list(range(len(classes)))
    taken, able = Counter(classes[order[:held]]), sum(size > 1 for size in sizes)
    for index, size in enumerate(sizes):
        assert (size > 1 and held >= able) <= taken[index] < size
        assert abs(taken[index] - held * size / len(classes)) <= len(sizes)
