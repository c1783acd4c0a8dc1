"""Arithmetic that gives the same bits on every shard.

BLAS, LAPACK and numpy's `exp` round differently on each kind of processor, and workers on any mix of them
must agree. The functions for matrices also take a stack of them.
"""

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np

from stream_rita.core.arrays import Floats, Ints


def total(table: Iterable[Floats]) -> Floats:
    """Adds the rows up in a fixed order. numpy's order, and so its rounding, depends on the table's shape."""
    return reduce(np.add, table)


def each(function: Callable[[float], float], values: Floats) -> Floats:
    """Applies a function of Python's floats, such as `math.exp`, to every value."""
    return np.fromiter(map(function, values.ravel().tolist()), float, values.size).reshape(values.shape)


def cells_of(arms: Ints) -> Ints:
    """Where each individual, on their arm, is in a flattened table that has a row for each arm."""
    return arms.astype(np.intp) * arms.size + np.arange(arms.size).reshape(arms.shape)


def dots(matrix: Floats, vector: Floats) -> Floats:
    """`matrix @ vector`"""
    summed: Floats = (matrix * vector[..., None, :]).sum(axis=-1)
    return summed


def products(left: Floats, right: Floats) -> Floats:
    """`left @ right.T`"""
    return np.array([dots(right, left[..., at, :]) for at in range(left.shape[-2])]).swapaxes(0, -2).copy()


def matmul(left: Floats, right: Floats) -> Floats:
    """`left @ right`, added up in order."""
    return total(left[..., at, None] * right[..., at, None, :] for at in range(left.shape[-1]))


def inverses(matrices: Floats) -> Floats:
    """Inverts each matrix of a stack, by Gauss-Jordan elimination."""
    stack, size = np.arange(len(matrices)), matrices.shape[-1]
    table = np.zeros((len(matrices), size, 2 * size))
    table[..., :size], table[..., size:] = matrices, np.eye(size)
    for at in range(size):
        largest = at + np.abs(table[:, at:, at]).argmax(axis=1)
        pivot, table[stack, largest] = table[stack, largest], table[:, at]
        pivot = pivot / pivot[:, at, None]
        table -= table[:, :, at, None] * pivot[:, None]
        table[:, at] = pivot
    return table[..., size:]
