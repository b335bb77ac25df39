"""The canonical form of a weight: value = code * scale + offset, with a scale and an offset per group of a row."""

import math
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggmlc.weights.bits import from_half, spread, to_half
from ggmlc.weights.kernel import Kernel, kernel
from ggmlc.weights.lanes import Lanes

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

FLOAT16_MAX = float(np.finfo(np.float16).max)
STEP = 32  # numbers that a kernel takes at a time, where no block decides that


class Element(Enum):
    """How one number is stored. Elements under a byte are packed, the first in the lowest bits."""

    F32 = "f32", 32
    F16 = "f16", 16
    BF16 = "bf16", 16
    I8 = "i8", 8
    I4 = "i4", 4
    U2 = "u2", 2  # stands for its value minus one, so that ternary weights need no offset
    E2M1 = "f4e2m1", 4
    E8M0 = "f8e8m0", 8  # a bare exponent: 2 ** (value - 127)

    def __init__(self, label: str, bits: int) -> None:
        self.label = label
        self.bits = bits

    def size(self, count: int) -> int:
        return count * self.bits // 8

    def numbers(self, stored: Lanes) -> Lanes:
        """What stored bytes stand for: int8 for integer codes, float32 for the rest."""
        match self:
            case Element.F32:
                return stored.view(np.float32)
            case Element.F16:
                return from_half(stored)
            case Element.BF16:
                return (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
            case Element.I8:
                return stored.view(np.int8)
            case Element.I4:
                return ((spread(stored, 4) ^ 8) - 8).view(np.int8)
            case Element.U2:
                return (spread(stored, 2) - 1).view(np.int8)
            case Element.E2M1:
                return doubled_e2m1(stored).astype(np.float32) * 0.5
            case Element.E8M0:
                return (stored.astype(np.int32) << 23).at_least(1 << 22).view(np.float32)

    def values(self, stored: Bytes) -> NDArray[Any]:
        """`numbers` for rows of bytes."""
        numbers = stored if self in (Element.F32, Element.I8) else _numbers_kernel(self)(stored)[0]
        return numbers.view(np.int8 if self in (Element.I8, Element.I4, Element.U2) else np.float32)

    def all_finite(self, stored: Bytes) -> bool:
        if self not in _INFINITIES:
            return True
        infinity = _INFINITIES[self]
        return bool((stored.view(infinity.dtype) & infinity).max() != infinity)


# A number that has all these bits set is infinite or NaN.
_INFINITIES: dict[Element, np.unsignedinteger[Any]] = {
    Element.F32: np.uint32(0x7F80_0000),
    Element.F16: np.uint16(0x7C00),
    Element.BF16: np.uint16(0x7F80),
    Element.E8M0: np.uint8(0xFF),
}


def doubled_e2m1(stored: Lanes) -> Lanes:
    """As int8. The magnitudes count from 0 to 4, and go on with 6, 8 and 12."""
    nibbles = spread(stored, 4)
    low = nibbles & 7
    magnitudes = low + low.above(4) + low.above(5) + low.above(6, 3)
    return nibbles.above(7, magnitudes * -1, magnitudes).view(np.int8)


@cache
def _numbers_kernel(element: Element) -> Kernel:
    return Kernel(lambda stored: [element.numbers(stored)], element.size(STEP))


@kernel(Element.F32.size(STEP))
def _to_half(values: Lanes) -> list[Lanes]:
    return [to_half(values.view(np.float32))]


def half_bytes(values: NDArray[Any]) -> Bytes:
    """Rows of numbers as float16. What is beyond it, or NaN, becomes an infinity."""
    with np.errstate(over="ignore"):
        return _to_half(values.astype(np.float32, copy=False))[0]


class Part(Enum):
    CODES = "codes"
    SCALES = "scales"
    OFFSETS = "offsets"


@dataclass(frozen=True)
class Form:
    """Plain floats have codes alone, and `group` 0. Offsets are always float16."""

    code: Element
    group: int = 0
    scale: Element = Element.F16
    has_offsets: bool = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(Part)[: 1 + bool(self.group) + self.has_offsets]

    def element(self, part: Part) -> Element:
        return {Part.CODES: self.code, Part.SCALES: self.scale, Part.OFFSETS: Element.F16}[part]

    def row_size(self, part: Part, columns: int) -> int:
        return self.element(part).size(columns if part is Part.CODES else columns // self.group)

    def size(self, rows: int, columns: int) -> int:
        return rows * sum(self.row_size(part, columns) for part in self.parts)

    def __str__(self) -> str:
        return self.code.label + (f"/{self.group}" if self.group else "") + ("+offset" if self.has_offsets else "")


@dataclass(frozen=True)
class Rows:
    """Some rows of a weight. Each part is a C-contiguous byte array, [rows, row size], as it would lie on disk."""

    form: Form
    parts: dict[Part, Bytes]

    def values(self, part: Part) -> NDArray[Any]:
        return self.form.element(part).values(self.parts[part])

    def all_finite(self) -> bool:
        return all(self.form.element(part).all_finite(stored) for part, stored in self.parts.items())

    def floats(self) -> Floats:
        if not self.form.group:
            return self.values(Part.CODES).astype(np.float32, copy=False)
        step = math.gcd(self.form.group, STEP)
        return _floats_kernel(self.form, step)(*self.in_steps(step))[0].view(np.float32)

    def in_steps(self, step: int) -> list[Bytes]:
        """The parts for a kernel whose step is a group or a share of one. Each step gets its group's scale."""
        codes, *factors = (self.parts[part] for part in self.form.parts)
        if (times := self.form.group // step) > 1:
            sizes = (self.form.element(part).size(1) for part in self.form.parts[1:])
            factors = [each.view(f"u{size}").repeat(times, 1) for each, size in zip(factors, sizes, strict=True)]
        return [codes, *factors]


@cache
def _floats_kernel(form: Form, step: int) -> Kernel:
    def dequantise(codes: Lanes, scale: Lanes, *offsets: Lanes) -> list[Lanes]:
        numbers, is_float = form.code.numbers(codes), form.code in (Element.E2M1, Element.F16)
        values = (numbers if is_float else numbers.astype(np.float32)) * form.scale.numbers(scale)
        return [sum(map(from_half, offsets), values)]

    return Kernel(dequantise, form.code.size(step), *(form.element(part).size(1) for part in form.parts[1:]))
