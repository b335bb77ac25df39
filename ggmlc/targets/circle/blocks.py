"""Weights as onert takes them: ggml's Q4_0 or Q8_0 blocks, or float32."""

from functools import cache

import numpy as np

from ggmlc.weights.form import Bytes, Element, Form, Part, Rows
from ggmlc.weights.kernel import Kernel
from ggmlc.weights.lanes import Lanes, concatenate
from ggmlc.weights.linear_formats import q4_0, q8_0
from ggmlc.weights.views import Dense, RowRange, with_half_scales
from ggmlc.weights.weight import BlockFormat, StoredWeight, Weight

BLOCK = 32  # codes, which follow their float16 scale
SCALE_SIZE = 2
_FORMATS = {Element.U2: q4_0, Element.I4: q4_0, Element.I8: q8_0}


def block_format(weight: Weight) -> BlockFormat | None:
    """The blocks that hold the weight's codes and scales as they are, if any do."""
    return _FORMATS.get(weight.form.code) if weight.form.group % BLOCK == 0 else None


def as_stored(weight: Weight) -> Weight:
    """A view of a weight without offsets, whose codes are the bytes of its Circle tensor."""
    if isinstance(weight, RowRange):  # blocks are then copied as they are
        return RowRange(as_stored(weight.base), weight.start, weight.stop)
    format = block_format(weight)
    return Blocks(weight, format) if format else Dense.of(weight, Element.F32)


def stored_size(weight: Weight) -> int:
    return as_stored(weight).plane(Part.CODES).size


class Blocks(Weight):
    """A matrix of bytes: the rows of a symmetric weight as ggml's blocks."""

    form = Form(Element.I8)

    def __init__(self, base: Weight, format: BlockFormat) -> None:
        self.base, self.format = base, format
        self.name, self.rows, self.columns = base.name, base.rows, format.row_size(base.columns)

    def read(self, start: int, stop: int) -> Rows:
        if isinstance(self.base, StoredWeight) and self.base.format is self.format:
            blocks = self.base.blocks(start, stop)
            # Otherwise the base is decoded below, and reports its bad scale.
            if Element.F16.all_finite(blocks.reshape(-1, self.format.block_size)[:, :SCALE_SIZE]):
                return Rows(self.form, {Part.CODES: blocks})
        return Rows(self.form, {Part.CODES: self._encoded(self.base.read(start, stop))})

    def _encoded(self, rows: Rows) -> Bytes:
        if rows.form.scale is not Element.F16:
            rows = with_half_scales(self.base, rows, rows.values(Part.SCALES))
        return _encoder(rows.form.code)(*rows.in_steps(BLOCK))[0]


@cache
def _encoder(code: Element) -> Kernel:
    def encode(stored: Lanes, scale: Lanes) -> list[Lanes]:
        codes = code.numbers(stored).view(np.uint8)
        if _FORMATS[code] is q4_0:
            codes = (codes + 8)[: BLOCK // 2] | (codes + 8)[BLOCK // 2 :] << 4
        return [concatenate([scale, codes])]

    return Kernel(encode, code.size(BLOCK), SCALE_SIZE)
