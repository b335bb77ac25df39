"""A pass that gives a graph's large weights symmetric 4-bit or 8-bit codes."""

import math
from collections.abc import Mapping

from ggmlc.artifact.options import SMALLEST_GROUP
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.passes.weights import WEIGHTED, convert_weights
from ggmlc.weights.form import Element, Form
from ggmlc.weights.quantizer import Requantized
from ggmlc.weights.weight import Weight


def requantize(graph: Graph, code: Element, groups: Mapping[Element, int]) -> Graph:
    """`groups` says how many weights share a scale. A code that it lacks gets a scale for each row.

    The embedding and the output layer always get 8 bits.
    """
    ends = {
        node.weight
        for node, layer in graph.layer_of.items()
        if isinstance(node, WEIGHTED) and (isinstance(node, ops.Embedding) or 0 < len(graph.layers) == layer)
    }

    def convert(weight: Weight) -> Weight:
        if weight.auxiliary:
            return weight
        own = Element.I8 if weight in ends or weight.columns % 2 else code
        group = math.gcd(groups.get(own, 0), weight.columns)
        return Requantized(weight, Form(own, group if group % SMALLEST_GROUP == 0 else weight.columns))

    return convert_weights(graph, convert)
