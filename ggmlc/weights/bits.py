"""Bit fields and float16, on `Lanes`. Not every processor converts float16, so integers do that here."""

import operator
from functools import reduce

import numpy as np

from ggmlc.weights.lanes import Lanes, concatenate

_EXPONENT, _REBIAS = 0x7F80_0000, 112 << 23  # of float32, and the difference between its bias and float16's
_SMALLEST_NORMAL, _OVERFLOW = np.array([2.0**-14, 2.0**16], np.float32).view(np.int32).tolist()


def spread(packed: Lanes, bits: int, run: int = 1, count: int | None = None) -> Lanes:
    """Give each field a lane, in ggml's order: the lowest fields of `run` lanes, then their next ones."""
    count = count or 8 * packed.dtype.itemsize // bits
    return interleaved([packed >> bits * index & (1 << bits) - 1 for index in range(count)], run)


def interleaved(parts: list[Lanes], run: int = 1) -> Lanes:
    """`run` lanes of each part in turn."""
    whole = concatenate(parts)
    return whole[np.arange(whole.size).reshape(len(parts), -1, run).swapaxes(0, 1)]


def pack(fields: Lanes, bits: int) -> Lanes:
    """Pack the lowest bits of bytes, neighbours together and the first in the lowest bits."""
    fields = fields.view(np.uint8) & (1 << bits) - 1
    while bits < 8:
        pairs = fields.view(np.uint16)
        fields, bits = (pairs | pairs >> 8 - bits).astype(np.uint8), 2 * bits
    return fields


def joined(fields: Lanes, bits: int) -> Lanes:
    """One number of all the lanes, the first in its lowest bits."""
    return reduce(operator.or_, (fields[index : index + 1] << bits * index for index in range(fields.size)))


def from_half(stored: Lanes) -> Lanes:
    words = stored.view(np.uint16).astype(np.int32)
    moved = ((words & 0x7FFF) << 13) + _REBIAS
    # A subnormal is the excess over the smallest normal number. Computing with subnormals would be slow.
    subnormal = ((moved + (1 << 23)).view(np.float32) - 2.0**-14).view(np.int32)
    magnitude = moved.above(_SMALLEST_NORMAL - 1, moved.above(_OVERFLOW - 1, moved + _REBIAS, moved), subnormal)
    return (magnitude | words >> 15 << 31).view(np.float32)


def to_half(values: Lanes) -> Lanes:
    """The bits of the nearest float16. A NaN becomes an infinity."""
    words = values.view(np.int32)
    magnitude = (words & 0x7FFF_FFFF).at_most(_OVERFLOW)
    # Adding a power of two 13 binades higher makes the processor round off the bits that float16 lacks.
    power = (magnitude.at_least(_SMALLEST_NORMAL) & _EXPONENT) + (13 << 23)
    rounded = (magnitude.view(np.float32) + power.view(np.float32)).view(np.int32)
    return (rounded + (power >> 13) - (126 << 10) | words >> 16 & 0x8000).astype(np.uint16)
