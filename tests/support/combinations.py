"""Puts some of a test's parameters into the slow tier, which only `scripts/test --all` runs."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def grid(rows, columns):
    """Each row with each column, both being tuples of parameters.

    The quick tier takes each row once, with the columns in turn. The other cells are marked `slow`.
    """
    return [
        (pytest.param if j == i % len(columns) else slow)(*row, *column)
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    ]
