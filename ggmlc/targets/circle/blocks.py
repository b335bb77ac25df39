"""Weights as onert takes them: ggml's Q4_0 or Q8_0 blocks, or float32."""

import numpy as np

from ggmlc.support.errors import UnsupportedModelError, quoted
from ggmlc.weights.form import Bytes, Element, Form, Part, Rows
from ggmlc.weights.linear_formats import q4_0, q8_0
from ggmlc.weights.views import Dense, RowRange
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
        return Rows(self.form, {Part.CODES: self._encoded(self.base.read(start, stop)).reshape(stop - start, -1)})

    def _encoded(self, rows: Rows) -> Bytes:
        codes = rows.values(Part.CODES).view(np.uint8).reshape(-1, BLOCK)
        if self.format is q4_0:
            low, high = np.hsplit(codes + np.uint8(8), 2)
            codes = low | high << np.uint8(4)
        with np.errstate(over="ignore"):
            halves = rows.values(Part.SCALES).astype(np.float16)
        if not np.isfinite(halves).all():
            raise UnsupportedModelError(
                f"The tensor {quoted(self.name)} has a scale beyond float16, which this target stores.",
                "Compile it for the cpu target.",
            )
        scales = halves.repeat(rows.form.group // BLOCK).view(np.uint8).reshape(-1, SCALE_SIZE)
        return np.concatenate([scales, codes], axis=1)
