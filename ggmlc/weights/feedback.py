"""Rounding with error feedback (GPTQ, Frantar et al. 2022).

The inputs of a matrix's columns are correlated. So the columns that are still to be rounded can cancel much of the
error that an earlier one has put into the output.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, cholesky

from ggmlc.weights.form import Element, Floats
from ggmlc.weights.quantizer import Requantized, best_scales, code_range

# Added to the second moments' diagonal, as a share of it. The fewer tokens there are for each column, the more of what
# looks like correlation is chance.
_DAMPING, _DAMPING_PER_COLUMNS_PER_TOKEN = 0.08, 0.5
# Each row is rounded with each of these multiples of its scales, and keeps the best. The codes reach one step further
# below zero than above it, so the sign matters.
_TRIED_SCALES = np.array([1.0, -1.08], np.float32)
_COLUMNS_ONE_BY_ONE = 16
_ELEMENTS_IN_CACHE = 1 << 17


@dataclass(frozen=True)
class Moments:
    """The mean products of pairs of inputs, with the weakest input first."""

    order: NDArray[np.intp]
    lower: Floats  # only its lower triangle is set
    tokens: int

    @classmethod
    def of(cls, batches: Sequence[Floats], order: NDArray[np.intp] | None = None) -> Moments:
        """Each batch is [tokens, columns]."""
        tokens, columns = sum(map(len, batches)), batches[0].shape[1]
        if order is None:
            order = np.argsort(np.sum([np.einsum("ij,ij->j", x, x) for x in batches], axis=0), kind="stable")
        lower = np.zeros((columns, columns), np.float32, order="F")
        for x in filter(len, batches):
            blas.ssyrk(1 / tokens, x.take(order, axis=1).T, beta=1.0, c=lower, lower=True, overwrite_c=True)
        return cls(order, lower, tokens)

    def leaning_to(self, subset: Sequence[Floats]) -> Moments:
        """The moments of some of the tokens. The fewer they are, the more the moments of all stand in for them."""
        own = Moments.of(subset, self.order)
        trust = np.float32(own.tokens / (own.tokens + len(self.order)))
        return Moments(self.order, trust * own.lower + (1 - trust) * self.lower, self.tokens)


class Feedback:
    """The moments H as U D Uᵀ, in which U is lower triangular with a unit diagonal."""

    def __init__(self, moments: Moments) -> None:
        """Overwrites the moments."""
        self._order, self._tokens, lower = moments.order, max(moments.tokens, 1), moments.lower
        powers = lower.diagonal().copy()
        typical = np.median(powers) or powers.mean() or 1
        share = _DAMPING + _DAMPING_PER_COLUMNS_PER_TOKEN * len(powers) / self._tokens
        np.fill_diagonal(lower, powers + share * (powers + typical) / 2)
        self._unit = cholesky(lower, lower=True, overwrite_a=True, check_finite=False)
        roots = self._unit.diagonal().copy()
        self._unit /= roots
        self._pivots = np.square(roots)

    def regression(self, samples: Iterable[tuple[Floats, Floats]]) -> Floats:
        """The matrix, [outputs, columns], that best predicts outputs from the inputs whose moments these are."""
        products = None
        for x, y in samples:
            products = blas.sgemm(
                1 / self._tokens,
                x.take(self._order, axis=1).T,
                y.T,
                beta=1.0,
                c=products,
                trans_b=True,
                overwrite_c=True,
            )
        assert products is not None
        products = blas.strsm(1.0, self._unit, products, lower=True, diag=True, overwrite_b=True)
        products /= self._pivots[:, None]
        products = blas.strsm(1.0, self._unit, products, lower=True, trans_a=True, diag=True, overwrite_b=True)
        return np.asarray(products.T.take(np.argsort(self._order), axis=1), np.float32)

    def rounded(self, weight: Requantized, matrix: Floats) -> tuple[Floats, Floats]:
        """Codes and scales in the weight's form, whose outputs are near those of `matrix`."""
        rows, own_order = len(matrix), np.argsort(self._order)
        importance = np.asarray(self._pivots / self._pivots.mean(), np.float32)[own_order]
        pieces = np.array_split(matrix, min(rows, matrix.size // _ELEMENTS_IN_CACHE + 1))
        scales = np.concatenate([best_scales(piece, weight.form, importance) for piece in pieces])
        tried = weight.storable(np.concatenate([scales * factor for factor in _TRIED_SCALES]))
        columns = np.tile(matrix.T[self._order], len(_TRIED_SCALES))
        groups = (self._order // weight.form.group).tolist()
        sweep = _Sweep(columns, np.ascontiguousarray(tried.T), groups, weight.form.code, self._unit)
        losses = self._pivots @ np.square(sweep.misses, out=sweep.misses)
        best = losses.reshape(-1, rows).argmin(0) * rows + np.arange(rows)
        return np.ascontiguousarray(sweep.codes.take(best, axis=1)[own_order].T), tried[best]


class _Sweep:
    """Rounds the columns of a matrix from the last to the first. Its arrays are [columns, rows]."""

    def __init__(self, columns: Floats, scales: Floats, groups: list[int], code: Element, unit: Floats) -> None:
        self._errors, self._unit, self._groups = columns, unit, groups
        self._scales, self._inverses = scales, 1 / scales
        self._low, self._high = map(np.float32, code_range(code))
        self.codes = np.empty_like(columns)
        self.misses = columns.copy()  # what each column should be to cancel the errors so far, less its rounded value
        self._run(0, len(columns))

    def _run(self, start: int, stop: int) -> None:
        unit, errors = self._unit, self._errors
        if stop - start > _COLUMNS_ONE_BY_ONE:  # halving leaves nearly all the work to large matrix products
            middle = (start + stop) // 2
            self._run(middle, stop)
            self.misses[start:middle] += unit[middle:stop, start:middle].T @ errors[middle:stop]
            self._run(start, middle)
            return
        for i in reversed(range(start, stop)):
            wanted, code, group = self.misses[i], self.codes[i], self._groups[i]
            wanted += unit[i + 1 : stop, i] @ errors[i + 1 : stop]
            np.rint(wanted * self._inverses[group], out=code)
            np.minimum(np.maximum(code, self._low, out=code), self._high, out=code)
            value = code * self._scales[group]
            errors[i] -= value
            wanted -= value
