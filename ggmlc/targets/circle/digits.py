"""Fits groups of 16 codes into Q4_0's blocks of 32, exactly, at nine bits a weight.

Each code is written as two signed digits, radix * high + low. A block holds a group's high digits and then its low
ones, under the group's own scale. It is multiplied by [radix * x, x] in place of x.
"""

from dataclasses import replace
from functools import cache

import numpy as np

from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.ir.node import Op
from ggmlc.ir.types import require
from ggmlc.passes.weights import WEIGHTED
from ggmlc.targets.circle.blocks import BLOCK
from ggmlc.weights.bits import interleaved, pack
from ggmlc.weights.form import Element, Form, Part, Rows
from ggmlc.weights.kernel import Kernel
from ggmlc.weights.lanes import Lanes
from ggmlc.weights.weight import Rowwise, Weight

GROUP = BLOCK // 2
# onert rounds [radix * x, x] to eight bits, so the least radix is the most precise.
# Six reaches from -56 to 49. Of the formats with groups of 16, IQ2_S and IQ2_XS have the widest codes: -43 to 43.
_WIDE_RADIX = 6
_REACH = _WIDE_RADIX + 1
_UNIT = 512  # of the fixed-point numbers that divide a code by the radix


class Digits(Rowwise):
    def __init__(self, base: Weight) -> None:
        super().__init__(base, Form(Element.I4, BLOCK), 2 * base.columns)
        self.radix = _WIDE_RADIX if base.form.code is Element.I8 else 1

    def from_base(self, rows: Rows) -> Rows:
        if rows.form.code is Element.I8:
            codes = rows.values(Part.CODES)
            require(
                codes.min() >= -8 * _REACH and codes.max() <= 7 * _REACH,
                f"{self.name} has codes too wide for two digits",
            )
        (digits,) = _splitter(rows.form.code, self.radix)(rows.parts[Part.CODES])
        return Rows(self.form, {Part.CODES: digits, Part.SCALES: rows.parts[Part.SCALES]})


@cache
def _splitter(code: Element, radix: int) -> Kernel:
    def split(stored: Lanes) -> list[Lanes]:
        codes = code.numbers(stored).astype(np.int16)
        high = ((codes * round(_UNIT / radix) + _UNIT // 2) >> _UNIT.bit_length() - 1).at_least(-8).at_most(7)
        return [pack(interleaved([high.astype(np.int8), (codes - high * radix).astype(np.int8)], GROUP), 4)]

    return Kernel(split, code.size(4 * GROUP))


def needs_digits(weight: Weight) -> bool:
    """A row that is a single group comes from requantising, and its codes are too wide for two digits."""
    return weight.form.group == GROUP < weight.columns


def split_digits(graph: Graph) -> Graph:
    """A pass, for weights of integer codes without offsets."""
    digits_of = cache(Digits)

    @cache
    def doubled(x: Op, radix: int) -> Op:
        groups = tuple(ops.Reshape(each, x.rank - 1, (-1, GROUP)) for each in (ops.scaled(x, radix), x))
        return ops.Reshape(ops.Concat(groups, x.rank), x.rank - 1, (-1,))

    def rule(node: Op) -> Op:
        if not isinstance(node, WEIGHTED) or not needs_digits(node.weight):
            return node
        digits = digits_of(node.weight)
        if not isinstance(node, ops.Embedding):
            return replace(node, x=doubled(node.x, digits.radix), weight=digits)
        blocks = ops.Reshape(replace(node, weight=digits), node.rank - 1, (-1, BLOCK))
        high, low = ops.Slice(blocks, 0, GROUP), ops.Slice(blocks, GROUP, BLOCK)
        return ops.Reshape(ops.Add(ops.Multiply(high, ops.Scalar(digits.radix)), low), node.rank - 1, (-1,))

    return graph.rewritten(rule)
