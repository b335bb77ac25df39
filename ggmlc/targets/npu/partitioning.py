"""Fits a graph to the way that NPUW, Intel's NPU pipeline, partitions it."""

from collections import Counter
from dataclasses import replace

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph, weight_of
from ggmlc.ir.node import Op
from ggmlc.passes.weights import WEIGHTED
from ggmlc.weights.views import Dense

DEFAULT_REPEATS = 5  # NPUW compiles a run of ops once if it finds this many alike
FEWEST_LAYERS = 8  # with fewer it partitions the graph anywhere, and often breaks it


def unshare_gains(graph: Graph) -> Graph:
    """NPUW compiles identical layers as one function. Either all of them must share a constant, or none may."""
    taken: set[Op] = set()

    def rule(op: Op) -> Op:
        if not isinstance(op, ops.Norm) or not isinstance(gain := op.gain, ops.Constant):
            return op
        if gain not in taken:
            taken.add(gain)
            return op
        shared = gain.weight
        return replace(op, gain=replace(gain, weight=Dense(shared.name, shared.rows, shared.columns, shared.floats)))

    return graph.rewritten(rule)


def can_be_partitioned(graph: Graph) -> bool:
    """Partitioning separates a recurrent layer's loop from its length, and loses activations that skip a layer."""
    return len(graph.layers) >= FEWEST_LAYERS and not graph.is_recurrent and not has_skipping_activations(graph)


def least_repeats(graph: Graph) -> int:
    """How often a run of ops must recur to become a program of its own.

    NPUW makes its programs as long as this allows. llama.cpp's mixtures of types repeat every three layers, and a
    program of three layers, with the layers that are left over, takes nearly three times as long to build.
    """
    layers: list[list[object]] = [[] for _ in graph.layers]
    for node, layer in graph.layer_of.items():
        if 0 < layer < len(layers):  # the first also has the ops that all layers share
            layers[layer].append((type(node), (weight := weight_of(node)) and weight.form))
    common = [count for count in Counter(map(tuple, layers)).values() if count > DEFAULT_REPEATS]
    return max(DEFAULT_REPEATS, min(len(layers) // 3 + 1, min(common) - 1)) if len(common) > 1 else DEFAULT_REPEATS


def has_skipping_activations(graph: Graph) -> bool:
    """Whether a layer reads an earlier one's activations other than through the residual stream."""
    activations, stream = set[Op](), set(graph.layers)
    for node, layer in graph.layer_of.items():
        read = activations.intersection(node.operands.values())
        if any(graph.layer_of[operand] < layer for operand in read - stream):
            return True
        if read or isinstance(node, WEIGHTED):
            activations.add(node)
    return False
