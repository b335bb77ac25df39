"""Makes recurrent layers skip padding, which a graph of fixed shapes has in the middle of a text."""

from dataclasses import replace

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op


def skip_padding(graph: Graph) -> Graph:
    """Padding must neither decay a state nor write to it. In each step, it has to come before the real tokens."""
    real = next((node for node in graph.nodes if isinstance(node, ops.RealTokens)), None)
    if real is None:
        return graph

    def rule(op: Op) -> Op:
        match op:
            case ops.DeltaRule():
                return replace(op, log_decay=ops.Multiply(op.log_decay, real), rate=ops.Multiply(op.rate, real))
            case ops.CausalConvolution():
                return replace(op, real=real)
        return op

    return graph.rewritten(rule)
