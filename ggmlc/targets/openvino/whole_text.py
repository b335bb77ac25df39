"""Writes the graphs that read whole texts, in the form that GenAI's embedding and reranking pipelines take."""

from dataclasses import replace

import numpy as np

from ggmlc.formats.openvino_ir import Port
from ggmlc.ir import ops
from ggmlc.ir.graph import PRESENT, Graph
from ggmlc.ir.node import Array, Op, Values
from ggmlc.ir.types import TensorType
from ggmlc.targets.openvino.builder import Builder


class Repeated(Op):
    """Each text's vector, once for each of its slots."""

    x: Op
    present: Op

    def infer(self) -> TensorType:
        return TensorType((*self.present.shape, self.x.width))

    def evaluate(self, value: Values) -> Array:
        return np.broadcast_to(value(self.x), (*value(self.present).shape, self.width))


def repeat_pooled(graph: Graph) -> Graph:
    """A pass. GenAI and Model Server pool as their caller says. With one vector throughout, all ways agree."""
    if not graph.has(ops.PoolingWeights) or graph.result.rank != 3:
        return graph
    return replace(graph, results={name: Repeated(x, graph.inputs[PRESENT]) for name, x in graph.results.items()})


def repeated(net: Builder, op: Repeated) -> Port:
    return net.broadcast(net[op.x], net.concat(0, net.shape(net[op.present]), net.ints([op.width])))


def two_way_mask(net: Builder, op: ops.TwoWayMask) -> Port:
    allowed = net.convert(net.unsqueeze(net[op.present], [1, 2]), "f32")
    if op.window is not None:
        slots = net.indices(net[op.present], 1)
        distances = net.op("Abs", 1, net.binary("Subtract", slots, net.unsqueeze(slots, 1)))
        near = net.compare("LessEqual", distances, net.ints(op.window // 2))
        allowed = net.binary("Multiply", allowed, net.convert(near, "f32"))
    return net.additive_mask(allowed)


def pooling_weights(net: Builder, op: ops.PoolingWeights) -> Port:
    """The counts stay integers, because float16 cannot tell large ones apart."""
    present = net[op.present]
    count, weights = net.sum(present, 1, keep=True), net.convert(present, "f32")
    if op.pooling is ops.Pooling.MEAN:
        weights = net.binary("Divide", weights, net.convert(net.binary("Maximum", count, net.ints(1)), "f32"))
    else:
        rank = net.ints(1) if op.pooling is ops.Pooling.FIRST else count
        chosen = net.compare("Equal", net.running_sum(present, 1), rank)
        weights = net.binary("Multiply", weights, net.convert(chosen, "f32"))
    return net.unsqueeze(weights, 1)
