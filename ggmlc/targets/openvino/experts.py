"""Finds the mixtures of experts in a graph."""

from ggmlc.ir import ops
from ggmlc.ir.node import Op


def outputs_and_shares(node: Op) -> tuple[Op, Op] | None:
    """For the sum that ends a mixture: [batch, tokens, choices, width], and [batch, tokens, choices, 1]."""
    match node:
        case ops.Sum(x=ops.Multiply(left=outputs, right=shares), axis=2) if _is_of_experts(outputs):
            return outputs, shares
    return None


def _is_of_experts(node: Op) -> bool:
    return isinstance(node, ops.ExpertLinear) or (isinstance(node, ops.Binary) and _is_of_experts(node.left))
