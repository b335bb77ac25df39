"""What a token costs on each NPU, from Intel's estimates. With this table, choosing layouts needs no compiler.

`python -m benchmarks npu_costs` prints it, from models of one layer.
"""

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph, weight_of
from ggmlc.weights.form import Element
from ggmlc.weights.weight import Weight

PLATFORMS = ("3720", "4000", "5010")

# Microseconds to multiply one token by a million weights, on each platform.
_PRODUCTS = {
    "f16": (45.9, 35.9, 17.2),
    "i8/row": (24.8, 19.5, 8.5),
    "i8/32": (128.9, 92.2, 37.9),
    "i8/16": (154.0, 122.7, 47.4),
    "i4/128": (46.8, 37.8, 7.2),
    "i4/32": (80.5, 65.1, 20.2),
    "i4/16": (405.5, 214.1, 71.0),
}
# Microseconds for one layer's attention, for each million of its query width times the slots of the KV cache.
_ATTENTION = (70.1, 53.4, 26.6)


def product_ms(weight: Weight, platform: str) -> float:
    form, column = weight.form, PLATFORMS.index(platform)
    offsets = _PRODUCTS["f16"][column] / form.group if form.has_offsets else 0
    return (_PRODUCTS[_nearest_form(weight)][column] + offsets) * weight.rows * weight.columns / 1e9


def token_ms(graph: Graph, slots: int, platform: str) -> float:
    """For a graph whose layouts are chosen. Every expert of a mixture counts, since every expert runs."""
    products = (weight_of(node) for node in graph.nodes if isinstance(node, ops.Linear | ops.ExpertLinear))
    widths = sum(node.size(1) * node.width for node in graph.nodes if isinstance(node, ops.Attention))
    attention = _ATTENTION[PLATFORMS.index(platform)] * widths * slots / 1e9
    return attention + sum(product_ms(weight, platform) for weight in products if weight)


def _nearest_form(weight: Weight) -> str:
    form = weight.form
    if not form.group:
        return "f16"  # the pipeline rounds other floats to it
    if form.code is Element.I8 and form.group == weight.columns:
        return "i8/row"
    group = 128 if form.group >= 128 and form.code is Element.I4 else 32 if form.group >= 32 else 16
    return f"{form.code.label}/{group}"
