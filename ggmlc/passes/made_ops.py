"""Ops that only passes make. A target needs a lowering for one only if it lists such a pass."""

import numpy as np

from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.ops import Unary
from ggmlc.ir.types import Kind, Symbolic, TensorType, require
from ggmlc.weights.weight import Weight


class Exp(Unary):
    def apply(self, x: Array) -> Array:
        return np.asarray(np.exp(x))


class Leading(Op):
    """The start of every axis: as many elements as `counted` has in all, or the whole axis if that is shorter."""

    x: Op
    counted: Op
    length: Symbolic  # the name of that count

    def infer(self) -> TensorType:
        require(len(set(self.x.shape)) == 1, "needs axes of one length")
        return TensorType((self.length,) * self.x.rank, self.x.type.kind)

    def evaluate(self, value: Values) -> Array:
        return value(self.x)[(slice(value(self.counted).size),) * self.rank]


class ExpertMatrices(Op):
    """[listed experts, rows, columns], from a weight in which the experts' matrices lie one after another."""

    ids: Op
    weight: Weight
    experts: int

    def infer(self) -> TensorType:
        require(self.ids.type.kind is Kind.INT and self.ids.rank == 1, "needs a list of experts")
        require(self.weight.rows % self.experts == 0, "sizes differ")
        return TensorType((*self.ids.shape, self.weight.rows // self.experts, self.weight.columns))

    def evaluate(self, value: Values) -> Array:
        rows = self.size(1)
        return np.stack([self.weight.floats(expert * rows, (expert + 1) * rows) for expert in value(self.ids).tolist()])
