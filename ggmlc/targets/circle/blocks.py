"""Weights as onert takes them: ggml's Q4_0 or Q8_0 blocks, or float32."""

from functools import cache

import numpy as np

from ggmlc.weights.form import Bytes, Element, Form, Part, Rows
from ggmlc.weights.kernel import Kernel
from ggmlc.weights.lanes import Lanes, concatenate
from ggmlc.weights.linear_formats import q4_0, q8_0
from ggmlc.weights.views import Repacked, RowRange, as_floats, in_half_scales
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
    if not (format := block_format(weight)):
        return as_floats(weight, Element.F32)
    if isinstance(weight, StoredWeight) and weight.format is format:
        return _Copied(weight)
    return Repacked(in_half_scales(weight), "", Element.I8, format.row_size(weight.columns), _encoded)


def stored_size(weight: Weight) -> int:
    return as_stored(weight).plane(Part.CODES).size


class _Copied(Weight):
    """The file's own blocks, as a matrix of bytes."""

    form = Form(Element.I8)

    def __init__(self, base: StoredWeight) -> None:
        self.base = base
        self.name, self.rows, self.columns = base.name, base.rows, base.format.row_size(base.columns)

    @property
    def working_row_size(self) -> int:
        return self.columns

    def read(self, start: int, stop: int) -> Rows:
        blocks = self.base.blocks(start, stop)
        if not Element.F16.all_finite(blocks.reshape(-1, self.base.format.block_size)[:, :SCALE_SIZE]):
            self.base.read(start, stop)  # which reports the bad scale
        return Rows(self.form, {Part.CODES: blocks})


def _encoded(rows: Rows) -> Bytes:
    return _encoder(rows.form.code)(*rows.in_steps(BLOCK))[0]


@cache
def _encoder(code: Element) -> Kernel:
    def encode(stored: Lanes, scale: Lanes) -> list[Lanes]:
        codes = code.numbers(stored).view(np.uint8)
        if _FORMATS[code] is q4_0:
            codes = (codes + 8)[: BLOCK // 2] | (codes + 8)[BLOCK // 2 :] << 4
        return [concatenate([scale, codes])]

    return Kernel(encode, code.size(BLOCK), SCALE_SIZE)
