"""Arithmetic that gives the same bits on every shard.

BLAS and LAPACK round differently on each kind of processor, and workers on any mix of them must agree.
"""

from functools import reduce

import numpy as np

from stream_rita.core.arrays import Floats, Ints


def total(table: Floats) -> Floats:
    """Adds the arms up in a fixed order. numpy's order, and so its rounding, depends on the table's shape."""
    added: Floats = reduce(np.add, table)
    return added


def cells_of(arms: Ints) -> Ints:
    """Where each individual, on their arm, is in a flattened table."""
    return arms.astype(np.intp) * len(arms) + np.arange(len(arms))


def products(rows: Floats, others: Floats) -> Floats:
    """`rows @ others.T`"""
    return np.array([(row * others).sum(axis=-1) for row in rows])


def inverse(matrix: Floats) -> Floats:
    table = np.hstack((matrix, np.eye(len(matrix))))
    for at in range(len(matrix)):
        largest = at + np.abs(table[at:, at]).argmax()
        pivot, table[largest] = table[largest] / table[largest, at], table[at]
        table -= table[:, at, None] * pivot
        table[at] = pivot
    return table[:, len(matrix) :]
