"""Writes a mixture as one wide feed-forward block, for a GPU without XMX.

There the plugin keeps only a single matrix compressed. It expands a stack of matrices to floats, and with a product for
each expert it spends more time on the host than the other experts would take on the device.
"""

import math
from functools import cache

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.passes.experts import dealt, run_all_experts
from ggmlc.targets.openvino.experts import outputs_and_shares
from ggmlc.weights.form import Rows
from ggmlc.weights.weight import Weight

_ROWS_TOGETHER = 64  # each piece reads from every expert, so it should not be short


def merge_experts(graph: Graph) -> Graph:
    """A pass. The experts' outputs are weighted before their last projection, so that one product also sums them."""
    one_hot = cache(ops.one_hot)

    def weighted_sum(outputs: Op, shares: Op) -> Op:
        match outputs:
            case ops.Add(left=left, right=right):
                return ops.Add(weighted_sum(left, shares), weighted_sum(right, shares))
            case ops.Multiply(left=left, right=factors) if factors.shape[-1:] in ((), (1,)):
                return weighted_sum(left, ops.Multiply(shares, factors))
            case ops.ExpertLinear(x=x, chosen=chosen, weight=weight, experts=experts):
                inputs = dealt(x, ops.Multiply(one_hot(chosen, experts), shares))
                return ops.Linear(ops.Reshape(inputs, 2, (-1,)), SideBySide(weight, experts))
        return ops.Sum(ops.Multiply(outputs, shares), 2)

    def rule(node: Op) -> Op:
        return weighted_sum(*found) if (found := outputs_and_shares(node)) else node

    return run_all_experts(graph.rewritten(rule))


class SideBySide(Weight):
    """The experts' matrices beside one another, instead of one after another."""

    def __init__(self, base: Weight, experts: int) -> None:
        self.base = base
        self.name, self.rows, self.columns = base.name, base.rows // experts, base.columns * experts
        self.form, self.rows_together = base.form, math.lcm(_ROWS_TOGETHER, base.rows_together)

    def read(self, start: int, stop: int) -> Rows:
        each = [self.base.read(first + start, first + stop) for first in range(0, self.base.rows, self.rows)]
        return Rows(self.form, {part: np.hstack([rows.parts[part] for rows in each]) for part in self.form.parts})
