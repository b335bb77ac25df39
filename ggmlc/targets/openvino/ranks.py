"""The GPU plugin folds a transpose into the product after it, and computes that wrongly if the ranks differ."""

from dataclasses import replace

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op


def match_ranks(graph: Graph) -> Graph:
    """A pass. A constant stack of matrices gets as many axes as what it multiplies."""

    def rule(node: Op) -> Op:
        match node:
            case ops.MatMul(left=left, right=ops.Constant() as matrices) if matrices.rank < left.rank:
                dimensions = (1,) * (left.rank - matrices.rank) + matrices.dimensions
                return replace(node, right=replace(matrices, dimensions=dimensions))
        return node

    return graph.rewritten(rule)
