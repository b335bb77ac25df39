"""Orthogonal matrices that spread a vector's largest elements over all of them."""

import math

import numpy as np

from ggmlc.weights.form import Floats


class Rotation:
    """A fixed random matrix Q. It is the Kronecker product of two small ones, so applying it costs almost nothing."""

    def __init__(self, size: int) -> None:
        self.size = size
        outer = next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)
        random = np.random.RandomState(size)  # its stream is the same in every version of numpy
        self._outer, self._inner = (_orthogonal(length, random) for length in (outer, size // outer))

    def of_rows(self, matrix: Floats) -> Floats:
        """Multiplies each run of `size` elements of a row by Q."""
        outer, inner = len(self._outer), len(self._inner)
        halfway = (matrix.reshape(-1, inner) @ self._inner).reshape(-1, outer, inner)
        return (self._outer.T @ halfway).reshape(matrix.shape)

    def of_columns(self, matrix: Floats) -> Floats:
        """`of_rows` of the transposed matrix, transposed."""
        outer, inner, columns = len(self._outer), len(self._inner), matrix.shape[1]
        halfway = (self._inner.T @ matrix.reshape(-1, inner, columns)).reshape(-1, outer, inner * columns)
        return (self._outer.T @ halfway).reshape(matrix.shape)


def _orthogonal(size: int, random: np.random.RandomState) -> Floats:
    q, r = np.linalg.qr(random.standard_normal((size, size)))
    return np.asarray(q * np.sign(r.diagonal()), np.float32)  # the signs are LAPACK's choice
