"""The canonical form of a weight: value = code * scale + offset, with a scale and an offset per group of a row."""

from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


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

    def values(self, stored: Bytes) -> NDArray[Any]:
        """The numbers that rows of stored bytes stand for: int8 for integer codes, float32 for the rest."""
        match self:
            case Element.F32:
                return stored.view(np.float32)
            case Element.F16:
                return _half_values().take(stored.view(np.uint16))
            case Element.BF16:
                return (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
            case Element.I8:
                return stored.view(np.int8)
            case Element.I4:
                pairs = stored.astype(np.uint16)
                pairs |= pairs << 4
                pairs &= 0x0F0F
                pairs ^= 0x0808
                return np.asarray(pairs.view(np.int8) - np.int8(8))
            case Element.E8M0:
                return np.asarray(np.ldexp(np.float32(1), stored.astype(np.int32) - 127))
        return _byte_values(self).take(stored, axis=0).reshape(len(stored), -1)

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


_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_PACKED_VALUES: dict[Element, NDArray[Any]] = {
    Element.U2: np.arange(-1, 3, dtype=np.int8),
    Element.E2M1: np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES]),
}


@cache
def _half_values() -> Floats:
    """Looking a float16 up is three times faster than numpy's conversion."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@cache
def _byte_values(element: Element) -> NDArray[Any]:
    """The numbers in each of the 256 bytes of a packed element."""
    values = _PACKED_VALUES[element]
    return values.take(np.arange(256)[:, None] >> np.arange(0, 8, element.bits) & len(values) - 1)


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
        codes: Floats = self.values(Part.CODES).astype(np.float32, copy=False)
        if not self.form.group:
            return codes
        groups = codes.reshape(len(codes), -1, self.form.group)
        groups *= self.values(Part.SCALES)[..., None]
        if self.form.has_offsets:
            groups += self.values(Part.OFFSETS)[..., None]
        return codes
