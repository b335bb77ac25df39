"""Weights computed from other weights, or from a formula, as they are read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggmlc.support.errors import UnsupportedModelError, quoted
from ggmlc.weights.bits import pack
from ggmlc.weights.form import STEP, Bytes, Element, Floats, Form, Part, Rows, doubled_e2m1, half_bytes
from ggmlc.weights.kernel import Kernel
from ggmlc.weights.weight import PIECE_SIZE, BlockFormat, Plane, Rowwise, Weight


class WithoutOffsets(Rowwise):
    """Codes times scales: the symmetric half of a weight that has offsets."""

    def __init__(self, base: Weight) -> None:
        super().__init__(base, replace(base.form, has_offsets=False))

    def from_base(self, rows: Rows) -> Rows:
        return Rows(self.form, {part: rows.parts[part] for part in self.form.parts})

    def plane(self, part: Part) -> Plane:
        return self.base.plane(part)


class Offsets(Rowwise):
    """A weight's offsets as a float16 matrix, [rows, groups]."""

    def __init__(self, base: Weight) -> None:
        super().__init__(base, Form(Element.F16), base.columns // base.form.group, ".offsets")

    def from_base(self, rows: Rows) -> Rows:
        return Rows(self.form, {Part.CODES: rows.parts[Part.OFFSETS]})

    def plane(self, part: Part) -> Plane:
        return self.base.plane(Part.OFFSETS)


class Repacked(Rowwise):
    """A matrix whose codes are a tensor as a vendor lays it out."""

    def __init__(
        self, base: Weight, suffix: str, element: Element, columns: int, pack: Callable[[Rows], Bytes]
    ) -> None:
        super().__init__(base, Form(element), columns, suffix)
        self._pack = pack

    def from_base(self, rows: Rows) -> Rows:
        return Rows(self.form, {Part.CODES: self._pack(rows)})


class Stacked(Weight):
    """The rows of weights of one form and width, one after another."""

    def __init__(self, stack: Sequence[Weight], name: str = "") -> None:
        self.stack = stack
        self.name, self.rows = name or "+".join(weight.name for weight in stack), sum(weight.rows for weight in stack)
        self.columns, self.form = stack[0].columns, stack[0].form

    @property
    def file_format(self) -> BlockFormat | None:
        return self.stack[0].file_format

    @property
    def working_row_size(self) -> int:
        return max(weight.working_row_size for weight in self.stack)

    def pieces(self, start: int = 0, stop: int | None = None, size: int = PIECE_SIZE) -> Iterator[tuple[int, int]]:
        """No piece straddles two weights, so none is copied."""
        for weight, own_start, own_stop in self._overlaps(start, self.rows if stop is None else stop):
            for first, end in weight.pieces(own_start, own_stop, size):
                yield start, start + end - first
                start += end - first

    def read(self, start: int, stop: int) -> Rows:
        read = [weight.read(first, end) for weight, first, end in self._overlaps(start, stop)]
        if len(read) == 1:
            return read[0]
        return Rows(self.form, {part: np.concatenate([rows.parts[part] for rows in read]) for part in self.form.parts})

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Weight, int, int]]:
        """The weights that a range of rows touches, each with the range of its own rows."""
        for weight in self.stack:
            if start < weight.rows and stop > 0:
                yield weight, max(start, 0), min(stop, weight.rows)
            start, stop = start - weight.rows, stop - weight.rows


@dataclass(unsafe_hash=True)
class RowRange(Weight):
    """Some of a weight's rows. Equal ranges are one weight, and so are stored once."""

    base: Weight
    start: int
    stop: int

    def __post_init__(self) -> None:
        self.name, self.rows = f"{self.base.name}.{self.start}", self.stop - self.start
        self.columns, self.form = self.base.columns, self.base.form

    @classmethod
    def equal_parts(cls, base: Weight, count: int) -> list[RowRange]:
        rows = base.rows // count
        return [cls(base, start, start + rows) for start in range(0, base.rows, rows)]

    @property
    def working_row_size(self) -> int:
        return self.base.working_row_size

    def read(self, start: int, stop: int) -> Rows:
        return self.base.read(self.start + start, self.start + stop)


class Dense(Weight):
    """Plain floats, float32 or float16, from a function of the row range."""

    auxiliary = True

    def __init__(
        self, name: str, rows: int, columns: int, compute: Callable[[int, int], Floats], element: Element = Element.F32
    ) -> None:
        self.name, self.rows, self.columns = name, rows, columns
        self.form = Form(element)
        self._compute = compute

    @classmethod
    def holding(cls, name: str, matrix: NDArray[Any]) -> Dense:
        return cls(name, len(matrix), matrix.shape[1], lambda start, stop: matrix[start:stop])

    def read(self, start: int, stop: int) -> Rows:
        return float_rows(self, self._compute(start, stop))


def as_floats(weight: Weight, element: Element) -> Weight:
    return weight if weight.form == Form(element) else _Expanded(weight, Form(element))


class _Expanded(Rowwise):
    auxiliary = True

    @property
    def working_row_size(self) -> int:
        return max(self.base.working_row_size, Element.F32.size(self.columns))

    def from_base(self, rows: Rows) -> Rows:
        return float_rows(self, rows.floats())


class Derived(Weight):
    """A function of another weight's values. `change` takes some rows and the number of the first, and keeps the shape.

    It may mix the rows within each run of `rows_together`, and is only given whole runs.
    """

    form = Form(Element.F32)

    def __init__(self, base: Weight, change: Callable[[Floats, int], Floats], rows_together: int = 1) -> None:
        self.base, self._change = base, change
        self.name, self.rows, self.columns, self.auxiliary = base.name, base.rows, base.columns, base.auxiliary
        self.rows_together = math.lcm(rows_together, base.rows_together)

    @property
    def file_format(self) -> BlockFormat | None:
        return self.base.file_format

    def floats(self, start: int, stop: int) -> Floats:
        first, end = start - start % self.rows_together, stop + -stop % self.rows_together
        return self._change(self.base.floats(first, end), first)[start - first : stop - first]

    def read(self, start: int, stop: int) -> Rows:
        return float_rows(self, self.floats(start, stop))


class InMemory(Weight):
    """A weight as float32, read once for many uses."""

    form = Form(Element.F32)

    def __init__(self, base: Weight) -> None:
        self.name, self.rows, self.columns, self.rows_together = base.name, base.rows, base.columns, base.rows
        self._values = np.empty((base.rows, base.columns), np.float32)
        for start, stop in base.pieces():
            self._values[start:stop] = base.floats(start, stop)

    def floats(self, start: int, stop: int) -> Floats:
        return self._values[start:stop]

    def read(self, start: int, stop: int) -> Rows:
        return float_rows(self, self.floats(start, stop))


def float_rows(weight: Weight, values: NDArray[Any]) -> Rows:
    """Some rows of a weight of plain floats. Values that its form cannot hold are refused."""
    with np.errstate(over="ignore"):
        stored = np.ascontiguousarray(values, np.float32)
    rows = Rows(
        weight.form, {Part.CODES: half_bytes(stored) if weight.form.code is Element.F16 else stored.view(np.uint8)}
    )
    if not rows.all_finite():
        raise UnsupportedModelError(
            f"The tensor {quoted(weight.name)} has values beyond {weight.form}, which this target stores.",
            "Compile it for the cpu target.",
        )
    return rows


def with_half_scales(weight: Weight, rows: Rows, scales: Floats) -> Rows:
    """Some rows of a weight with these scales, as float16. A scale beyond that is refused."""
    if not Element.F16.all_finite(stored := half_bytes(scales)):
        raise UnsupportedModelError(
            f"The tensor {quoted(weight.name)} has a scale beyond float16, which this target stores.",
            "Compile it for the cpu target.",
        )
    return Rows(replace(weight.form, scale=Element.F16), rows.parts | {Part.SCALES: stored})


def in_half_scales(weight: Weight) -> Weight:
    """With E8M0 scales as float16. Those below 2 ** -24 round to zero."""
    return weight if weight.form.scale is Element.F16 else _HalfScales(weight, replace(weight.form, scale=Element.F16))


class _HalfScales(Rowwise):
    def from_base(self, rows: Rows) -> Rows:
        return with_half_scales(self, rows, rows.values(Part.SCALES))


class Widened(Rowwise):
    """The same values in wider integer codes, for a runtime that lacks the narrow ones."""

    def __init__(self, base: Weight, code: Element) -> None:
        super().__init__(base, replace(base.form, code=code))

    def from_base(self, rows: Rows) -> Rows:
        (codes,) = _widening(rows.form.code, self.form.code)(rows.parts[Part.CODES])
        scales = {Part.SCALES: _halved(rows)} if rows.form.code is Element.E2M1 else {}
        return Rows(self.form, rows.parts | {Part.CODES: codes} | scales)


@cache
def _widening(narrow: Element, wide: Element) -> Kernel:
    """Float codes are doubled, which makes them whole."""
    integers = doubled_e2m1 if narrow is Element.E2M1 else narrow.numbers
    return Kernel(lambda stored: [pack(integers(stored), wide.bits)], narrow.size(4 * STEP))


def in_plain_integers(weight: Weight) -> Weight:
    """With 2-bit codes widened to 4 bits, and float codes to 8: few runtimes take either everywhere."""
    wider = {Element.U2: Element.I4, Element.E2M1: Element.I8}.get(weight.form.code)
    return Widened(weight, wider) if wider else weight


def _halved(rows: Rows) -> Bytes:
    if rows.form.scale is Element.E8M0:
        return np.maximum(rows.parts[Part.SCALES], 1) - np.uint8(1)
    return half_bytes(rows.values(Part.SCALES) / 2)
