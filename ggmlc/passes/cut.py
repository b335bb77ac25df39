"""Cuts a language model after its embedding, so that the host can give it the vectors of pictures too."""

from ggmlc.ir import ops
from ggmlc.ir.graph import IDS, Graph
from ggmlc.ir.node import Op
from ggmlc.ir.vision import LANGUAGE, TEXT_EMBEDDINGS, VECTORS


def cut_at_embedding(graph: Graph) -> dict[str, Graph]:
    (supplied,) = (node for node in graph.nodes if isinstance(node, ops.Supplied))
    vectors = ops.Input(VECTORS, supplied.type)

    def rule(node: Op) -> Op:
        if isinstance(node, ops.Supplied):
            return vectors
        return ops.Slots(vectors) if node is graph.inputs[IDS] else node

    return {LANGUAGE: graph.rewritten(rule), TEXT_EMBEDDINGS: Graph({VECTORS: supplied.x})}
