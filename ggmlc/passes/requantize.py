"""Requantises a graph's large weights to the layouts that Intel documents as fastest."""

from collections.abc import Mapping, Sequence

import numpy as np

from ggmlc.artifact.options import WeightMode
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.interpreter import first_feeds, interpret
from ggmlc.ir.node import Array, Op
from ggmlc.passes.weights import WEIGHTED, convert_weights
from ggmlc.weights.form import Element
from ggmlc.weights.quantizer import Requantized
from ggmlc.weights.weight import Weight

_INT4_GROUPS = (128, 64, 32)
_CALIBRATION_SHAPE = (4, 96)  # short texts, to keep attention's scores small
_DAMPING = 0.1  # of the median importance, so that no column that the calibration left idle is neglected


def requantize(graph: Graph, mode: WeightMode, importance: Mapping[Weight, Array] = {}) -> Graph:
    """int8 has a scale for each row. int4 has one for each group, and leaves the embedding and the output at int8."""
    inner = set(_body(graph).nodes)
    ends = {
        node.weight
        for node in graph.nodes
        if isinstance(node, WEIGHTED) and (isinstance(node, ops.Embedding) or node not in inner)
    }

    def convert(weight: Weight) -> Weight:
        if mode == "exact" or weight.auxiliary:
            return weight
        group = next((group for group in _INT4_GROUPS if weight.columns % group == 0), None)
        if mode == "int4" and group and weight not in ends:
            return Requantized(weight, Element.I4, group, importance.get(weight))
        return Requantized(weight, Element.I8, weight.columns)

    return convert_weights(graph, convert)


def calibrate(graph: Graph, tokens: Sequence[int]) -> dict[Weight, Array]:
    """For each weight, how strong the input of each of its columns is while the model reads a text."""
    body, importance = _body(graph), dict[Weight, Array]()
    readers: dict[Op, list[Weight]] = {}
    for node in body.nodes:
        if isinstance(node, ops.Linear | ops.ExpertLinear):
            readers.setdefault(node.x, []).append(node.weight)

    def observe(node: Op, result: Array) -> None:
        if node in readers:
            power = np.square(result).reshape(-1, node.width).mean(0)
            power += _DAMPING * np.median(power)
            if np.isfinite(power).all() and power.min() > 0:
                importance.update(dict.fromkeys(readers[node], power / power.mean()))

    interpret(body, first_feeds(graph, np.resize(tokens, _CALIBRATION_SHAPE)), observe=observe)
    return importance


def _body(graph: Graph) -> Graph:
    """The graph without its output layer, whose result would be the largest value by far."""
    return Graph({"hidden": graph.layers[-1]}) if graph.layers else graph
