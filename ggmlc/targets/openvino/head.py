"""Shapes the output layer for GenAI and NPUW.

Both look for the last matrix product of a graph, and run it only for the last token of a prompt. They find it if
nothing follows it but a bias or a soft cap.
"""

from collections.abc import Callable
from dataclasses import replace

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op


def scale_before_head(graph: Graph) -> Graph:
    """A pass. If the output layer's result is scaled, scale its input instead."""

    def moved(node: Op) -> Op:
        match node:
            case ops.Multiply(left=ops.Linear() as product, right=ops.Scalar(number=factor)):
                return replace(product, x=ops.scaled(product.x, factor))
            case ops.SoftCap() | ops.Add(right=ops.Constant()):
                return node.with_operands(moved)
        return node

    return _with_results(graph, moved)


def hide_summed_head(graph: Graph) -> Graph:
    """A pass. GenAI and NPUW take the second term of any final sum for a bias, and leave it as it is.

    If that term comes from zero points or from an adapter, it has a row for each token, and the sum would be wrong.
    A reshape after the sum keeps them from finding the output layer.
    """

    def hidden(node: Op) -> Op:
        is_sum = isinstance(node, ops.Add) and not isinstance(node.right, ops.Constant)
        return ops.Reshape(node, node.rank - 1, (node.width,)) if is_sum else node

    return _with_results(graph, hidden)


def head_is_found(graph: Graph) -> bool:
    """If it is not, the output layer runs for every token of a prompt."""
    match graph.result:
        case ops.Linear() | ops.Add(left=ops.Linear()) | ops.SoftCap(x=ops.Linear()):
            return True
    return False


def _with_results(graph: Graph, change: Callable[[Op], Op]) -> Graph:
    results = {name: change(node) for name, node in graph.results.items()}
    return graph if results == graph.results else replace(graph, results=results)
