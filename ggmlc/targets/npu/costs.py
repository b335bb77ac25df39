"""What a token costs on each NPU, from Intel's estimates. With this table, choosing layouts needs no compiler.

`python -m benchmarks npu_costs` prints it, from models of one layer.
"""

from collections.abc import Iterator

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.targets.npu.mixtures import Mixture
from ggmlc.weights.form import Element
from ggmlc.weights.weight import Weight

PLATFORMS = ("3720", "4000", "5010")

# Microseconds to multiply one token by a million weights, on each platform.
_PRODUCTS = {
    "f16": (45.4, 35.8, 17.1),
    "i8/row": (24.9, 20.0, 9.9),
    "i8/32": (131.5, 96.8, 37.8),
    "i8/16": (158.9, 130.8, 49.7),
    "i4/row": (41.7, 33.5, 5.2),
    "i4/128": (48.8, 38.3, 6.8),
    "i4/32": (83.9, 66.2, 19.8),
    "i4/16": (377.4, 223.7, 70.1),
}
# Microseconds for one layer's attention, for each million of its query width times the slots of the KV cache.
_ATTENTION = (79.4, 53.1, 28.0)


def product_ms(weight: Weight, platform: str) -> float:
    form, column = weight.form, PLATFORMS.index(platform)
    offsets = _PRODUCTS["f16"][column] / form.group if form.has_offsets else 0
    return (_PRODUCTS[_nearest_form(weight)][column] + offsets) * weight.rows * weight.columns / 1e9


def token_ms(graph: Graph, slots: int, platform: str) -> float:
    """For a graph whose layouts are chosen. Every expert counts, except in a `Mixture`."""
    widths = sum(node.size(1) * node.width for node in graph.nodes if isinstance(node, ops.Attention))
    attention = _ATTENTION[PLATFORMS.index(platform)] * widths * slots / 1e9
    return attention + sum(share * product_ms(weight, platform) for weight, share in _products(graph))


def _products(graph: Graph) -> Iterator[tuple[Weight, float]]:
    """Each matrix, and how much of it a token is multiplied by."""
    for node in graph.nodes:
        if isinstance(node, ops.Linear | ops.ExpertLinear):
            yield node.weight, 1
        elif isinstance(node, Mixture):
            yield from ((stack.weight, node.chosen.width / node.experts) for stack in node.stacks)


def _nearest_form(weight: Weight) -> str:
    form = weight.form
    if not form.group or form.code is Element.F16:
        return "f16"  # the pipeline rounds other floats to it
    if form.group == weight.columns:
        return f"{form.code.label}/row"
    group = 128 if form.group >= 128 and form.code is Element.I4 else 32 if form.group >= 32 else 16
    return f"{form.code.label}/{group}"
