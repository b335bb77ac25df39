"""Ops on large weights. They evaluate a piece of the weight at a time."""

import numpy as np

from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.types import Kind, TensorType, require
from ggmlc.weights.views import Dense
from ggmlc.weights.weight import Weight


def _product(x: Array, weight: Weight, start: int, stop: int) -> Array:
    """x times the transpose of a range of the weight's rows."""
    vectors = x.reshape(-1, weight.columns)
    pieces = [vectors @ weight.floats(*piece).T for piece in weight.pieces(start, stop)]
    return np.concatenate(pieces, axis=1).reshape(*x.shape[:-1], stop - start)


class Embedding(Op):
    ids: Op
    weight: Weight

    def infer(self) -> TensorType:
        require(self.ids.type.kind is Kind.INT, "needs whole numbers")
        return TensorType((*self.ids.shape, self.weight.columns))

    def evaluate(self, value: Values) -> Array:
        ids = value(self.ids)
        distinct, places = np.unique(ids.ravel(), return_inverse=True)
        rows = np.concatenate([self.weight.floats(row, row + 1) for row in distinct.tolist()])
        return rows[places].reshape(*ids.shape, -1)


def one_hot(indices: Op, count: int) -> Op:
    return Embedding(indices, Dense.holding("one_hot", np.eye(count, dtype=np.float32)))


class Linear(Op):
    """x times the transposed weight."""

    x: Op
    weight: Weight

    def infer(self) -> TensorType:
        require(self.x.is_float and self.x.width == self.weight.columns, f"needs {self.weight.columns} floats")
        return TensorType((*self.x.shape[:-1], self.weight.rows))

    def evaluate(self, value: Values) -> Array:
        return _product(value(self.x), self.weight, 0, self.weight.rows)


class ExpertLinear(Op):
    """A `Linear` by each token's chosen experts, whose matrices lie one after another in the weight.

    `chosen` is [batch, tokens, choices]; `x` is [batch, tokens, choices or 1, columns].
    """

    x: Op
    chosen: Op
    weight: Weight
    experts: int

    def infer(self) -> TensorType:
        require(self.chosen.type.kind is Kind.INT and self.chosen.rank == 3, "needs a list of experts for each token")
        fitting = [(*self.chosen.shape[:2], choices, self.weight.columns) for choices in (1, self.chosen.width)]
        require(self.x.is_float and self.x.shape in fitting and self.weight.rows % self.experts == 0, "sizes differ")
        return TensorType((*self.chosen.shape, self.weight.rows // self.experts))

    def evaluate(self, value: Values) -> Array:
        chosen, rows = value(self.chosen), self.width
        x = np.broadcast_to(value(self.x), (*chosen.shape, self.weight.columns))
        result = np.empty((*chosen.shape, rows), np.float32)
        for expert in np.unique(chosen).tolist():
            result[chosen == expert] = _product(x[chosen == expert], self.weight, expert * rows, (expert + 1) * rows)
        return result
