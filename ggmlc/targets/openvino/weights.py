"""The forms of weights that devices which compute in float16 take. Each change keeps the values."""

from ggmlc.passes.layout import Use
from ggmlc.weights.form import Element
from ggmlc.weights.views import Widened, in_half_scales, in_plain_integers
from ggmlc.weights.weight import Weight

_LEAST_4_BIT_GROUP = 32  # with less, the GPU plugin fails to build its kernel for one token, and ends the process


def for_float16(weight: Weight) -> Weight:
    """With codes of 4 or 8 bits and float16 scales, or as plain floats."""
    return in_half_scales(in_plain_integers(weight))


def for_gpu(weight: Weight, use: Use) -> Weight:
    """The GPU plugin expands float codes as it loads them, and has only a reference kernel for 2-bit ones."""
    stored = for_float16(weight)
    if Use.PRODUCT in use and stored.form.code is Element.I4 and stored.form.group < _LEAST_4_BIT_GROUP:
        return Widened(stored, Element.I8)
    return stored
