"""Lossy conversion to symmetric int8 or int4, with scales chosen to minimise the error."""

import numpy as np

from ggmlc.support.errors import UnsupportedModelError, quoted
from ggmlc.weights.bits import pack
from ggmlc.weights.form import Element, Floats, Form, Part, Rows
from ggmlc.weights.loss import LossyWeight, dot
from ggmlc.weights.weight import Weight

# The codes to try for a group's largest weight. Above 8 it is clipped, which gives the others finer steps.
_INT4_REACHES = (7.0, 7.5, 8.0, 8.5, 9.0, 9.5, 10.25, 11.0)
_SMALLEST_HALF = np.float32(2.0**-24)


class Requantized(LossyWeight):
    def __init__(self, base: Weight, code: Element, group: int, importance: Floats | None = None) -> None:
        super().__init__(base)
        self.form = Form(code, group)
        # What a squared error in each column costs.
        self.importance = np.ones(base.columns, np.float32) if importance is None else importance

    @property
    def label(self) -> str:
        return "i8/row" if self.form.code is Element.I8 else super().label

    def read(self, start: int, stop: int) -> Rows:
        groups = self.base.floats(start, stop).reshape(stop - start, -1, self.form.group)
        extreme = np.take_along_axis(groups, abs(groups).argmax(-1, keepdims=True), -1)
        limit = 1 << self.form.code.bits - 1
        if self.form.code is Element.I8:
            ideal = abs(extreme) / np.float32(limit - 1)
        else:
            ideal = _best_scales(groups, extreme, self.importance.reshape(-1, self.form.group))
        with np.errstate(over="ignore"):
            scales = np.copysign(np.maximum(abs(ideal), _SMALLEST_HALF), ideal).astype(np.float16)
        if not np.isfinite(scales).all():
            raise UnsupportedModelError(
                f"The tensor {quoted(self.name)} is too large for float16 scales.", "Keep it exact."
            )
        steps = scales.astype(np.float32)
        codes = _rounded(groups, steps, limit, np.empty_like(groups))
        stored = codes.astype(np.int8).view(np.uint8).reshape(len(groups), -1)
        codes *= steps
        codes -= groups
        self.note_error(start, codes.reshape(len(groups), -1), groups.reshape(len(groups), -1))
        if self.form.code is Element.I4:
            stored = pack(np.bitwise_and(stored, np.uint8(15)), 4)
        return Rows(self.form, {Part.CODES: stored, Part.SCALES: scales[..., 0].view(np.uint8)})


def _rounded(groups: Floats, scales: Floats, limit: int, out: Floats) -> Floats:
    np.multiply(groups, 1 / scales, out=out)
    return np.rint(out, out=out).clip(-limit, limit - 1, out=out)


def _best_scales(groups: Floats, extreme: Floats, importance: Floats) -> Floats:
    """For each trial rounding, least squares gives the scale and the error that it removes. Keep the best."""
    extreme = np.where(abs(extreme) < _SMALLEST_HALF, _SMALLEST_HALF, extreme)
    weighted, codes = groups * importance, np.empty_like(groups)
    best, best_gain = extreme[..., 0] / -8, np.zeros(groups.shape[:2], np.float32)
    for reach in _INT4_REACHES:
        _rounded(groups, extreme / np.float32(-reach), 8, codes)
        agreement = dot(weighted, codes)
        scales = agreement / dot(np.square(codes, out=codes), importance).clip(min=1e-20)
        better = scales * agreement > best_gain
        best, best_gain = np.where(better, scales, best), np.where(better, scales * agreement, best_gain)
    chosen: Floats = best[..., None].astype(np.float32)
    return chosen
