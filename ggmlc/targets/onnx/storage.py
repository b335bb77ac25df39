"""Weights as an ONNX graph stores them: rounded to float16 with the loss measured, or as plain bytes."""

from pathlib import Path

import numpy as np

from ggmlc.passes.layout import Layout
from ggmlc.weights.form import Element, Form, Part, Rows
from ggmlc.weights.loss import LossyWeight
from ggmlc.weights.views import float_rows
from ggmlc.weights.weight import BlockFormat, Plane, StoredWeight, Weight

HALF = Form(Element.F16)
BYTES = BlockFormat("bytes", 1, 1, Form(Element.I8), lambda rows: {Part.CODES: rows})


class Rounded(LossyWeight):
    form = HALF

    def read(self, start: int, stop: int) -> Rows:
        exact = self.base.floats(start, stop)
        rows = float_rows(self, exact)
        self.note_error(start, np.subtract(rows.floats(), exact), exact)
        return rows


def half_layout(weight: Weight) -> Layout:
    return Layout.of(weight) if weight.form == HALF else Layout.of(Rounded(weight), lossy=True)


def file_range(path: Path, offset: int, size: int) -> Plane:
    """Bytes of a file, which stream into another as any weight does."""
    return StoredWeight.in_file(path.name, size, 1, BYTES, path, offset).plane(Part.CODES)
