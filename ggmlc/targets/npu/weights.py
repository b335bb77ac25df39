"""The forms of weights that Intel's NPU compiler takes. Each change keeps the values."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.passes.layout import Layout, Use
from ggmlc.targets.npu.costs import PLATFORMS, product_ms
from ggmlc.targets.openvino.weights import for_float16
from ggmlc.weights.form import Element, Part
from ggmlc.weights.views import Widened, as_floats
from ggmlc.weights.weight import Plane, Rowwise, Weight

NO_4_BIT_LOOKUP = "3720"  # the platform whose compiler cannot look rows of 4-bit codes up
HOST_GATHER_WIDTH = 2048  # from this width on, the pipeline looks embeddings up on the host


def npu_layouts(weight: Weight, use: Use, platforms: Sequence[str]) -> list[Layout]:
    """The layouts that all of `platforms` can run."""
    stored, on_host = compact(weight), Use.LOOKUP in use and weight.columns >= HOST_GATHER_WIDTH
    tied_on_device = use == Use.LOOKUP | Use.PRODUCT and not on_host
    if tied_on_device and stored.form.code is Element.I4 and NO_4_BIT_LOOKUP in platforms:
        stored = Widened(stored, Element.I8)
    # The NPU dequantises to float16, so these are the numbers that it would multiply by anyway.
    halves = as_floats(weight, Element.F16)

    def layout(each: Weight) -> Layout:
        cost = fmean(product_ms(each, platform) for platform in PLATFORMS) if Use.PRODUCT in use else 0.0
        # The pipeline may keep a float16 copy of the codes that it looks up on the host.
        return Layout(each, each.label, each.size, cost, scratch=halves.size if on_host and each.form.group else 0)

    return [layout(stored), *([layout(halves)] if Use.PRODUCT in use and _is_off_the_fast_paths(stored) else [])]


def compact(weight: Weight) -> Weight:
    """The smallest form that Intel's compiler takes."""
    if weight.auxiliary and weight.form.group:  # the compiler fails on codes of only a few rows, as a gate has
        return as_floats(weight, Element.F32)
    return for_float16(weight)  # only some platforms have 2-bit codes, and none has float ones


def _is_off_the_fast_paths(weight: Weight) -> bool:
    """Whether the NPU has no fast kernel for this form: grouped 8-bit codes, and groups of 16.

    By the estimate, float16 also beats 4-bit groups of 32. But published timings of 4-bit models are nearly twice as
    fast as the estimate, so those stay as they are.
    """
    form = weight.form
    return 0 < form.group < weight.columns and (form.code is Element.I8 or form.group < 32)


def look_up_bytes(graph: Graph, host_gathers: bool) -> Graph:
    """A pass. A table that is also the output layer stays as it is, because each constant needs its own offset."""
    paired = set(four_bit_lookups(graph, host_gathers)) - _multiplied(graph)

    def rule(node: Op) -> Op:
        if isinstance(node, ops.Embedding) and node.weight in paired:
            return replace(node, weight=PairedCodes(node.weight, node.weight.form))
        return node

    return graph.rewritten(rule)


def four_bit_lookups(graph: Graph, host_gathers: bool) -> list[Weight]:
    """The tables in which the NPU itself would look 4-bit codes up."""
    tables = (node.weight for node in graph.nodes if isinstance(node, ops.Embedding))
    return [
        table
        for table in tables
        if table.form.code is Element.I4 and not isinstance(table, PairedCodes)
        if not (host_gathers and graph.states and table.columns >= HOST_GATHER_WIDTH)
    ]


def _multiplied(graph: Graph) -> set[Weight]:
    return {node.weight for node in graph.nodes if isinstance(node, ops.Linear)}


class PairedCodes(Rowwise):
    """A table of 4-bit codes whose rows are looked up as bytes, which every platform can do."""

    def plane(self, part: Part) -> Plane:
        return self.base.plane(part)
