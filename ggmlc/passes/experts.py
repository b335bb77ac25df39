"""Mixtures of experts for a graph of fixed shapes."""

from functools import cache

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op

_EXPERTS_FIRST = (0, 2, 1, 3)


def run_all_experts(graph: Graph) -> Graph:
    """Run every expert and keep the chosen ones' results, because the count of tokens for each expert varies."""

    one_hot = cache(ops.one_hot)

    def rule(op: Op) -> Op:
        if not isinstance(op, ops.ExpertLinear):
            return op
        choices = one_hot(op.chosen, op.experts)  # [batch, tokens, choices, experts]
        if op.x.size(2) == 1:
            side_by_side = ops.Linear(ops.Reshape(op.x, 2, (-1,)), op.weight)
            return ops.MatMul(choices, ops.Reshape(side_by_side, 2, (op.experts, op.width)))
        dealt = ops.MatMul(ops.Transpose(choices, (0, 1, 3, 2)), op.x)  # zeros for an expert that was not chosen
        matrices = ops.Constant(op.weight, (op.experts, op.width, op.weight.columns))
        products = ops.MatMul(ops.Transpose(dealt, _EXPERTS_FIRST), matrices, transposed=True)
        return ops.MatMul(choices, ops.Transpose(products, _EXPERTS_FIRST))

    return graph.rewritten(rule)
