"""Lossy conversion to symmetric int8 or int4, with scales chosen to minimise the error."""

import numpy as np

from ggmlc.support.errors import UnsupportedModelError, quoted
from ggmlc.weights.bits import pack
from ggmlc.weights.form import FLOAT16_MAX, STEP, Element, Floats, Form, Part, Rows
from ggmlc.weights.kernel import Kernel
from ggmlc.weights.loss import LossyWeight, dot
from ggmlc.weights.weight import Weight

# The codes to try for a group's largest weight. Above 8 it is clipped, which gives the others finer steps.
# Large weights matter more than their squares suggest, so much clipping pays only with calibration.
_REACHES = np.linspace(7.5, 8.5, 4, dtype=np.float32)
_REACHES_IN_GROUPS, _REACHES_IN_ROWS = (np.geomspace(7, most, 8, dtype=np.float32) for most in (11, 18))
_WIDEST_GROUP = 128  # a wider one has a row's long tail of large weights
_SMALLEST_HALF = np.float32(2.0**-24)
_pack_nibbles = Kernel(lambda codes: [pack(codes, 4)], 2 * STEP)


class Requantized(LossyWeight):
    """Rounds each weight to the nearest code as it is read."""

    def __init__(self, base: Weight, form: Form) -> None:
        super().__init__(base)
        self.form = form

    @property
    def label(self) -> str:
        return f"{self.form.code.label}/row" if self.form.group == self.columns else super().label

    def read(self, start: int, stop: int) -> Rows:
        exact = self.base.floats(start, stop)
        groups = exact.reshape(len(exact), -1, self.form.group)
        scales = self.storable(best_scales(exact, self.form))
        codes = _rounded(groups, scales[..., None], self.form.code, np.empty_like(groups))
        return self.encoded(start, exact, codes.reshape(exact.shape), scales)

    def storable(self, scales: Floats) -> Floats:
        """The nearest float16 values, none of which is zero."""
        if not abs(scales).max() <= FLOAT16_MAX:
            raise UnsupportedModelError(
                f"The tensor {quoted(self.name)} is too large for float16 scales.", "Keep it exact."
            )
        return np.copysign(np.maximum(abs(scales), _SMALLEST_HALF), scales).astype(np.float16).astype(np.float32)

    def encoded(self, start: int, exact: Floats, codes: Floats, scales: Floats) -> Rows:
        """The rows from `start` on as they are stored. Notes their error, and overwrites `codes`."""
        stored = codes.astype(np.int8, order="C").view(np.uint8)
        errors = codes.reshape(*scales.shape, -1)
        errors *= scales[..., None]
        errors -= exact.reshape(errors.shape)
        self.note_error(start, errors.reshape(exact.shape), exact)
        if self.form.code is Element.I4:
            (stored,) = _pack_nibbles(stored)
        return Rows(self.form, {Part.CODES: stored, Part.SCALES: scales.astype(np.float16, order="C").view(np.uint8)})


def code_range(code: Element) -> tuple[int, int]:
    return -(1 << code.bits - 1), (1 << code.bits - 1) - 1


def best_scales(matrix: Floats, form: Form, importance: Floats | None = None) -> Floats:
    """[rows, groups]. `importance` is what a squared error costs in each column."""
    reaches = _REACHES_IN_ROWS if form.group > _WIDEST_GROUP else _REACHES_IN_GROUPS
    if importance is None:
        reaches, importance = _REACHES, np.ones(matrix.shape[1], np.float32)
    groups, importance = matrix.reshape(len(matrix), -1, form.group), importance.reshape(-1, form.group)
    extreme = np.take_along_axis(groups, abs(groups).argmax(-1, keepdims=True), -1)
    if form.code is Element.I8:
        return np.asarray(abs(extreme[..., 0]) / np.float32(code_range(form.code)[1]))
    extreme = np.where(abs(extreme) < _SMALLEST_HALF, _SMALLEST_HALF, extreme)
    weighted, codes = groups * importance, np.empty_like(groups)
    best, best_gain = extreme[..., 0] / -8, np.zeros(groups.shape[:2], np.float32)
    # For each trial rounding, least squares gives the scale, and the error that it removes.
    for reach in reaches:
        _rounded(groups, extreme / -reach, form.code, codes)
        agreement = dot(weighted, codes)
        scales = agreement / dot(np.square(codes, out=codes), importance).clip(min=1e-20)
        better = scales * agreement > best_gain
        best, best_gain = np.where(better, scales, best), np.where(better, scales * agreement, best_gain)
    return best.astype(np.float32)


def _rounded(groups: Floats, scales: Floats, code: Element, out: Floats) -> Floats:
    np.multiply(groups, 1 / scales, out=out)
    return np.rint(out, out=out).clip(*code_range(code), out=out)
