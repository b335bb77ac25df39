"""Keeps OpenVINO GenAI from converting a graph to paged attention, where that would change its answers.

GenAI pages every graph that it can, and turns its prefix cache on. That cache restores a recurrent state which has
already seen later tokens, even those of another request. Paging removes the `attention_mask` input, so a graph that
still needs that input cannot be paged, and GenAI falls back to running it as it is written.
"""

from dataclasses import replace

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.ir.graph import PRESENT, Graph
from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.types import TensorType
from ggmlc.targets.openvino.builder import Builder


class Unpaged(Op):
    """`x` unchanged, but with its batch size read from the mask. It fails if the mask has over `slots` slots."""

    x: Op
    present: Op
    slots: int | None

    def infer(self) -> TensorType:
        return self.x.type

    def evaluate(self, value: Values) -> Array:
        return value(self.x)


def forbid_paging(graph: Graph, slots: int | None = None) -> Graph:
    """A pass. With `slots`, the graph also refuses a longer KV cache, for which its tables would be too short."""
    if not graph.states:
        return graph
    # It goes after the last layer, so that the layers stay identical. NPUW fails to partition some that are not.
    last = next(node for node in reversed(graph.nodes) if isinstance(node, ops.Norm))
    unpaged = replace(last, x=Unpaged(last.x, graph.inputs[PRESENT], slots))
    return graph.rewritten(lambda node: unpaged if node is last else node)


def forbid_paging_where_wrong(graph: Graph) -> Graph:
    """Paging also throws away the mask and the shape of the positions, on which a picture's tokens depend."""
    sees = graph.has(ops.Supplied)
    return forbid_paging(graph) if graph.is_recurrent or sees else graph


def lower_unpaged(net: Builder, op: Unpaged) -> Port:
    mask, width = net[op.present], net.ints([op.width])
    if op.slots:  # any excess makes the shape wrong
        width = net.binary("Maximum", width, net.binary("Add", net.length(mask, [1]), net.ints([op.width - op.slots])))
    return net.reshape(net[op.x], net.concat(0, net.length(mask, [0]), net.ints([0] * (op.rank - 2)), width))
