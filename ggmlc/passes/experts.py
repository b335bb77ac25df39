"""Mixtures of experts for graphs of fixed shapes, in which the count of tokens for each expert may not vary."""

from collections.abc import Callable
from functools import cache

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.types import Symbolic
from ggmlc.passes.made_ops import ExpertMatrices, Leading
from ggmlc.weights.views import RowRange
from ggmlc.weights.weight import Weight

_IN_USE = Symbolic(("experts",))


def run_all_experts(graph: Graph, one_by_one: Callable[[Weight], bool] = lambda weight: False) -> Graph:
    """Run every expert and keep the chosen ones' results. `one_by_one` names the weights that need a `Linear`."""

    one_hot = cache(ops.one_hot)

    def rule(op: Op) -> Op:
        if not isinstance(op, ops.ExpertLinear):
            return op
        choices = one_hot(op.chosen, op.experts)  # [batch, tokens, choices, experts]
        if op.x.size(2) == 1:
            side_by_side: Op = ops.Linear(ops.Reshape(op.x, 2, (-1,)), op.weight)
        elif one_by_one(op.weight):
            inputs, width = ops.Reshape(dealt(op.x, choices), 2, (-1,)), op.weight.columns
            products = (
                ops.Linear(ops.Slice(inputs, index * width, (index + 1) * width), matrix)
                for index, matrix in enumerate(RowRange.equal_parts(op.weight, op.experts))
            )
            side_by_side = ops.Concat(tuple(products), 2)
        else:
            matrices = ops.Constant(op.weight, (op.experts, op.width, op.weight.columns))
            batch = ops.MatMul(ops.swapped(dealt(op.x, choices), 1, 2), matrices, transposed=True)
            return ops.MatMul(choices, ops.swapped(batch, 1, 2))
        return ops.MatMul(choices, ops.Reshape(side_by_side, 2, (op.experts, op.width)))

    return graph.rewritten(rule)


def gather_experts(graph: Graph) -> Graph:
    """Gather as many experts as a step's tokens can choose, for a batch of one. A fixed chunk is left alone."""

    @cache
    def in_use(chosen: Op, experts: int) -> tuple[Op, Op]:
        """The experts to gather, and [batch, tokens, choices, those experts] with a one for each choice."""
        choices = ops.one_hot(chosen, experts)
        demand = ops.Sum(ops.Sum(ops.Sum(choices, 2), 1), 0)
        gathered = Leading(ops.TopK(demand, experts), chosen, _IN_USE)
        return gathered, ops.MatMul(choices, ops.one_hot(gathered, experts), transposed=True)

    def rule(op: Op) -> Op:
        if not isinstance(op, ops.ExpertLinear):
            return op
        # The matrices are the left operand, so that only the tokens' vectors are transposed.
        if (tokens := op.shape[1]) == 1:
            matrices = ExpertMatrices(ops.Reshape(op.chosen, 0, (-1,)), op.weight, op.experts)
            products = ops.MatMul(matrices, ops.Reshape(op.x, 0, (-1, op.x.width, 1)))
            return ops.Reshape(products, 0, (1, 1, -1, op.width))
        if isinstance(tokens, int):
            return op
        gathered, choices = in_use(op.chosen, op.experts)
        inputs = op.x if op.x.size(2) == 1 else dealt(op.x, choices)
        products = ops.MatMul(ExpertMatrices(gathered, op.weight, op.experts), ops.Transpose(inputs, (0, 2, 3, 1)))
        return ops.MatMul(choices, ops.Transpose(products, (0, 3, 1, 2)))

    return graph.rewritten(rule)


def dealt(x: Op, choices: Op) -> Op:
    """[batch, tokens, experts, width], with zeros for an expert that a token has not chosen."""
    return ops.MatMul(ops.swapped(choices, 2, 3), x)
