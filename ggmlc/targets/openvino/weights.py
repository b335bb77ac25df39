"""The forms of weights that devices which compute in float16 take. Each change keeps the values."""

from dataclasses import replace

from ggmlc.passes.layout import Use
from ggmlc.weights.form import Element, Part, Rows
from ggmlc.weights.views import Widened, in_plain_integers, with_half_scales
from ggmlc.weights.weight import Rowwise, Weight

_LEAST_4_BIT_GROUP = 32  # with less, the GPU plugin fails to build its kernel for one token, and ends the process


def for_float16(weight: Weight) -> Weight:
    """With codes of 4 or 8 bits and float16 scales, or as plain floats."""
    wide = in_plain_integers(weight)
    return _HalfScales(wide, replace(wide.form, scale=Element.F16)) if wide.form.scale is Element.E8M0 else wide


def for_gpu(weight: Weight, use: Use) -> Weight:
    """The GPU plugin expands float codes as it loads them, and has only a reference kernel for 2-bit ones."""
    stored = for_float16(weight)
    if Use.PRODUCT in use and stored.form.code is Element.I4 and stored.form.group < _LEAST_4_BIT_GROUP:
        return Widened(stored, Element.I8)
    return stored


class _HalfScales(Rowwise):
    """Converts E8M0 scales to float16. Those below 2 ** -24 round to zero."""

    def from_base(self, rows: Rows) -> Rows:
        return with_half_scales(self, rows, rows.values(Part.SCALES))
