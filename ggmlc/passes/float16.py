"""Keeps the residual stream within float16, in which GPUs and NPUs compute.

The stream holds a model's largest values by far: 22,000 in SmolLM2, and past float16's 65,504 in Gemma 3. Norms read
it, and a norm gives the same result for any multiple of its input. So the graph can carry a fraction of the stream.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.weights.views import Dense

# A power of two, so that dividing by it changes no digit. A larger one would push small activations into subnormals.
STREAM_DIVISOR = 8


def is_pre_norm(graph: Graph) -> bool:
    """Whether the layers read the stream through norms. Post-norm layers add only normed values, so it stays small."""
    stream = _stream(graph) if graph.layers else set()
    readers = (node for node in graph.nodes if isinstance(node, ops.Norm) and node.x in stream)
    return any(graph.layer_of[norm] < len(graph.layers) for norm in readers)


def shrink_stream(graph: Graph, divisor: int) -> Graph:
    """Divide the residual stream by `divisor`. The graph's outputs stay as they are."""
    if not graph.layers:
        return graph
    stream, shrunk_of = _stream(graph), dict[Op, Op]()

    @cache
    def shrunk(node: Op) -> Op:
        """The node's value over the divisor. The division comes early, so that the whole value is never computed."""
        if node in shrunk_of:
            return shrunk_of[node]
        match node:
            case ops.Add():
                return node.with_operands(shrunk)
            case ops.Multiply(right=ops.Scalar(number=number)) if number > 1:
                return replace(node, right=ops.Scalar(number / divisor))
            case ops.Multiply():
                return replace(node, left=shrunk(node.left))
            case ops.Sum() | ops.Reshape():
                return replace(node, x=shrunk(node.x))
            case ops.Norm():
                return replace(node, gain=shrunk(node.gain))
            case ops.Linear() | ops.ExpertLinear():
                return replace(node, x=shrunk_input(node.x))
            case ops.Constant(weight=whole):
                part = Dense(
                    whole.name, whole.rows, whole.columns, lambda *rows: whole.floats(*rows) / np.float32(divisor)
                )
                return replace(node, weight=part)
        return ops.scaled(node, 1 / divisor)

    def shrunk_input(x: Op) -> Op:
        """In a gated block, the product that feeds the last projection can overflow too."""
        if isinstance(x, ops.Multiply):
            return replace(x, right=ops.scaled(x.right, 1 / divisor))
        return ops.scaled(x, 1 / divisor)

    new: dict[Op, Op] = {}
    for node in graph.nodes:
        if isinstance(node, ops.Norm) and node.x in stream:
            new[node] = replace(node, x=shrunk(new[node.x]), gain=new[node.gain], epsilon=node.epsilon / divisor**2)
        elif isinstance(node, ops.Linear) and node.x in stream:
            new[node] = ops.scaled(replace(node, x=shrunk(new[node.x])), divisor)
        else:
            new[node] = node.with_operands(new.__getitem__)
        if node in stream:  # whatever else reads the stream gets its whole value back
            part = shrunk(new[node])
            new[node] = ops.scaled(part, divisor)
            shrunk_of[new[node]] = part
    return replace(graph.mapped(new.__getitem__), layers=tuple(shrunk(new[node]) for node in graph.layers))


def _stream(graph: Graph) -> set[Op]:
    """Each value that the stream takes, from the last layer's output back to the embedding."""
    node = graph.layers[-1]
    stream = {node}
    while isinstance(node, ops.Add | ops.Multiply) and not isinstance(node.left, ops.Embedding):
        stream.add(node := node.left)
    return stream
