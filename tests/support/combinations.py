"""Keeps large grids of parameters from filling the default run of the suite."""

import pytest


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def grid(rows, columns):
    """Each row with each column, both being tuples of parameters.

    The default run takes each row once, with the columns in turn. The other cells are marked `exhaustive`.
    """
    return [
        (pytest.param if j == i % len(columns) else exhaustive)(*row, *column)
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    ]
